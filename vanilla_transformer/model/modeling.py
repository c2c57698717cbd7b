"""The Hugging Face classes: Marian's arguments and outputs around the model of transformer.py."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput, Seq2SeqModelOutput
from transformers.utils import TransformersKwargs, can_return_tuple

from .configuration import VanillaTransformerConfig
from .hf_base import VanillaTransformerPreTrainedModel, paper_generation_config
from .hf_caches import CACHE_NAME, given_cache
from .hf_generation import SearchGenerationMixin
from .hf_workarounds import forward_in_full_precision
from .loss import IGNORED, smoothed_loss
from .probing import has_hooks, is_compiling
from .scope import Layout, padding_mask
from .transformer import OutputLayer, Transformer


class VanillaTransformerModel(Transformer):
    """The encoder and the decoder, without the last linear."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__(config)
        # OPUS-MT starts a target with the padding token, whose embedding gets no gradient from that use.
        if config.decoder_start_token_id == config.pad_token_id:
            for stack in (self.encoder, self.decoder):
                stack.embed_tokens.padding_idx = config.pad_token_id
        if config.target_vocab_size is None:
            self._tied_weights_keys = {"decoder.embed_tokens.weight": "encoder.embed_tokens.weight"}
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.encoder.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.encoder.embed_tokens = embeddings
        if self.config.target_vocab_size is None and self.config.tie_word_embeddings:
            self.decoder.embed_tokens = embeddings

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | tuple | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: EncoderDecoderCache | None = None,
        **kwargs: Unpack[TransformersKwargs],  # type: ignore[misc]
    ) -> Seq2SeqModelOutput:
        kwargs["return_dict"] = True
        if attention_mask is None and input_ids is not None:
            attention_mask = padding_mask(input_ids, self.config.pad_token_id)
        if encoder_outputs is not None and not isinstance(encoder_outputs, BaseModelOutput):
            encoder_outputs = BaseModelOutput(*encoder_outputs)
        source = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        target = {
            "input_ids": decoder_input_ids,
            "attention_mask": decoder_attention_mask,
            "inputs_embeds": decoder_inputs_embeds,
            "encoder_attention_mask": attention_mask,
            "cache": given_cache(cache, past_key_values),
            "use_cache": use_cache,
        }
        with self.backend.standing_in(self):
            encoded, decoded = self.run_stacks({**source, **kwargs}, {**target, **kwargs}, encoder_outputs)
        return Seq2SeqModelOutput(
            last_hidden_state=decoded.last_hidden_state,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoded.last_hidden_state,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            **{CACHE_NAME: getattr(decoded, CACHE_NAME)},
        )


class VanillaTransformerForConditionalGeneration(VanillaTransformerPreTrainedModel, SearchGenerationMixin):
    """The whole of Figure 1. One matrix serves both embeddings and the last linear (section 3.4)."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__(config)
        self.model = VanillaTransformerModel(config)
        self.lm_head = OutputLayer(config)
        owner = "encoder" if config.target_vocab_size is None else "decoder"
        self._tied_weights_keys = {"lm_head.weight": f"model.{owner}.embed_tokens.weight"}
        self.generation_config = paper_generation_config(config)
        self.post_init()

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """The outputs "shifted right": to predict a token, the decoder reads those before it."""
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.config.pad_token_id)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | tuple | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: EncoderDecoderCache | None = None,
        **kwargs: Unpack[TransformersKwargs],  # type: ignore[misc]
    ) -> Seq2SeqLMOutput:
        """Marian's arguments and outputs.

        The loss is the mean over the labels that are not -100, or their sum over `num_items_in_batch`.
        Trainer passes that count, and as its training step reads only the loss, it gets no logits.
        """
        label_count = kwargs.pop("num_items_in_batch", None)
        loss_only = labels is not None and label_count is not None and self._may_drop_logits()
        cache, needed = given_cache(cache, past_key_values), None
        if labels is not None:
            use_cache = False
            if decoder_input_ids is None and decoder_inputs_embeds is None:
                decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
            if self.training and cache is None and not self.backend.needs_fixed_shapes():
                needed = positions_that_labels_need(labels, decoder_attention_mask)
        # Before the stacks, after which a GPU would have work to finish first.
        cells = None if needed is None else Layout.packed(needed).cells

        with self.backend.standing_in(self, loss_only):
            outputs = self.model(
                input_ids,
                attention_mask=attention_mask,
                decoder_input_ids=decoder_input_ids,
                decoder_attention_mask=decoder_attention_mask if needed is None else needed,
                encoder_outputs=encoder_outputs,
                cache=cache,
                inputs_embeds=inputs_embeds,
                decoder_inputs_embeds=decoder_inputs_embeds,
                use_cache=use_cache,
                skip_padding=needed is not None,
                return_dict=True,
                **kwargs,
            )
            predict = self.backend.outside_graphs(self._predict) if loss_only else self._predict
            fields = predict(outputs.last_hidden_state, labels, label_count, cells, loss_only)
        fields |= {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return Seq2SeqLMOutput(**fields)

    def _predict(
        self, hidden: Tensor, labels: Tensor | None, label_count: Any, cells: Tensor | None, loss_only: bool
    ) -> dict[str, Tensor]:
        """The logits and the loss, from the decoder's output, [batch, length, d_model]."""
        if labels is not None and labels.shape != hidden.shape[:2]:
            raise ValueError(
                f"The labels have shape {list(labels.shape)}; expected {list(hidden.shape[:2])}."
            )
        cells = None if cells is None else cells.to(hidden.device)
        fields, layout = {}, Layout(hidden.shape[0], hidden.shape[1], cells)
        with self.backend.standing_in(self, loss_only):
            logits = self.lm_head(layout.to_rows(hidden)).to(hidden.device)  # [tokens, vocabulary]
        if not loss_only:
            fields["logits"] = layout.to_grid(logits)
            if cells is None:  # take the loss from the returned logits, so that they get its gradient
                logits = layout.to_rows(fields["logits"])
        if labels is not None:
            labels = layout.to_rows(labels.to(hidden.device))
            if label_count is None:
                label_count = (labels != IGNORED).sum()
            loss = smoothed_loss(logits, labels, self.config.label_smoothing)
            fields["loss"] = loss / torch.as_tensor(label_count, device=loss.device).clamp(min=1)
        return fields

    _unchanged_forward = forward  # to tell whether it has been overridden or patched

    def _may_drop_logits(self) -> bool:
        """Not if a hook, a subclass or a patch stands between `forward` and Trainer, as it may read them."""
        if not self.training or self.config.always_return_logits:
            return False
        if is_compiling():
            return type(self).forward is type(self)._unchanged_forward
        return forward_in_full_precision(self) == self._unchanged_forward and not has_hooks(self)

    def _resize_token_embeddings(self, *sizes: Any, **options: Any) -> nn.Embedding:
        if self.config.target_vocab_size is not None:  # as in Marian, only the source's vocabulary changes
            return self.model._resize_token_embeddings(*sizes, **options)
        if not self.config.tie_word_embeddings:
            decoder = self.model.decoder
            decoder.embed_tokens = self._get_resized_embeddings(decoder.embed_tokens, *sizes, **options)
        head_class = type(self.lm_head)
        embeddings = super()._resize_token_embeddings(*sizes, **options)
        if issubclass(head_class, nn.Linear):
            self.lm_head.__class__ = head_class  # transformers has put a plain linear in its place
        return embeddings


def positions_that_labels_need(labels: Tensor, decoder_mask: Tensor | None) -> Tensor | None:
    """Each sentence up to its last label, or None if the caller's mask hides a labelled position."""
    labelled = labels != IGNORED
    needed = labelled.flip(1).cumsum(dim=1).flip(1) > 0  # [batch, length]
    if decoder_mask is None:
        return needed
    if decoder_mask.shape != labels.shape or (labelled & (decoder_mask == 0)).any():
        return None
    return needed & (decoder_mask != 0)
