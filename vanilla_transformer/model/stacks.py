"""The encoder and the decoder as Hugging Face calls them: padded batches in, padded batches out.

The two mixins give them `device`, `dtype` and `get_input_embeddings`, as Marian's have.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.modeling_utils import EmbeddingAccessMixin, ModuleUtilsMixin

from .caches import CACHE_NAME, cross_attention_cache, self_attention_cache
from .configuration import VanillaTransformerConfig
from .scope import Layout, Scope, causal_mask, padding_mask
from .shortcuts import is_traced
from .transformer import DecoderLayer, EncoderLayer, Stack


class Encoder(Stack, ModuleUtilsMixin, EmbeddingAccessMixin):
    """The left half of Figure 1."""

    main_input_name = "input_ids"

    def __init__(self, config: VanillaTransformerConfig) -> None:
        layers: list[nn.Module] = [EncoderLayer(config, index) for index in range(config.encoder_layers)]
        super().__init__(config, config.vocab_size, layers)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutput | tuple:
        call = Call(self, options)
        embeddings = call.embed(input_ids, inputs_embeds, "input_ids", "inputs_embeds")
        if attention_mask is None and input_ids is not None:
            attention_mask = padding_mask(input_ids, self.config.pad_token_id)
        real = real_tokens(attention_mask, embeddings)  # [batch, length]
        layout = call.layout(real)

        # A sentence's first real token has position 0, also when it is padded on the left.
        columns = torch.arange(real.shape[1], device=real.device)
        positions = (columns - real.int().argmax(dim=1, keepdim=True)).clamp(min=0)
        encodings = self.embed_positions(columns).to(real.device)[layout.to_rows(positions)]
        x = self.add_positions(layout.to_rows(embeddings), encodings)

        scope = call.scope(layout, layout, real[:, None, None, :])
        memory = layout.to_grid(self.run_layers(x, layout, scope, states=call.states))
        return call.output(BaseModelOutput, memory, attentions=scope)


class Decoder(Stack, ModuleUtilsMixin, EmbeddingAccessMixin):
    """The right half of Figure 1, up to the last linear."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        layers: list[nn.Module] = [DecoderLayer(config, index) for index in range(config.decoder_layers)]
        super().__init__(config, config.output_vocab_size, layers)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        skip_padding: bool = False,
        **options: Any,
    ) -> BaseModelOutputWithPastAndCrossAttentions | tuple:
        """With `skip_padding`, training computes no output where `attention_mask` is 0."""
        if encoder_hidden_states is None:
            raise ValueError("The decoder needs encoder_hidden_states.")
        call = Call(self, options)
        embeddings = call.embed(input_ids, inputs_embeds, "decoder_input_ids", "decoder_inputs_embeds")
        cache = self._choose_cache(options.get("past_key_values") if cache is None else cache, use_cache)
        call.may_pack &= cache is None
        source_real = real_tokens(encoder_attention_mask, encoder_hidden_states)
        source = call.layout(source_real)
        batch, length = embeddings.shape[:2]
        target = Layout(batch, length)
        if skip_padding:
            target = call.layout(real_tokens(attention_mask, embeddings))

        positions = torch.arange(length, device=embeddings.device)
        if cache is not None:
            positions = positions + cache.get_seq_length()
        encodings = target.to_rows(self.embed_positions(positions).to(positions.device).expand(batch, -1, -1))
        x = self.add_positions(target.to_rows(embeddings), encodings)

        key_count = length if cache is None else cache.get_mask_sizes(length, 0)[0]
        self_scope = call.scope(
            target, target, target_mask(attention_mask, positions, key_count), causal=True
        )
        cross_scope = call.scope(target, source, source_real[:, None, None, :])
        if cache is not None:
            self_scope.cache = self_attention_cache(cache, target, self.config.num_heads)
            cross_scope.cache = cross_attention_cache(cache, source, self.config.num_heads)
        memory = source.to_rows(encoder_hidden_states)
        x = self.run_layers(x, target, memory, self_scope, cross_scope, states=call.states)
        return call.output(
            BaseModelOutputWithPastAndCrossAttentions,
            target.to_grid(x),
            cache,
            attentions=self_scope,
            cross_attentions=cross_scope,
        )

    def _choose_cache(
        self, given: EncoderDecoderCache | None, use_cache: bool | None
    ) -> EncoderDecoderCache | None:
        if self.training and self.layers[0].gradient_checkpointing and torch.is_grad_enabled():
            return None  # each layer runs twice, and would add its keys twice
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if given is None and use_cache:
            return EncoderDecoderCache(DynamicCache(config=self.config), DynamicCache(config=self.config))
        return given


class Call:
    """One call of a stack: what the caller asked to have back, and the layouts and scopes that follow."""

    def __init__(self, stack: Stack, options: dict[str, Any]) -> None:
        def asked(name: str) -> bool:
            return getattr(stack.config, name) if options.get(name) is None else options[name]

        self.stack = stack
        self.wants_maps = asked("output_attentions")
        self.wants_dict = asked("return_dict")
        self.states: list[Tensor] | None = [] if asked("output_hidden_states") else None
        self.may_pack = stack.training and not is_traced()

    def embed(self, ids: Tensor | None, embeddings: Tensor | None, *names: str) -> Tensor:
        if (ids is None) == (embeddings is None):
            raise ValueError(f"Pass exactly one of {' and '.join(names)}.")
        return self.stack.embed_tokens(ids) if embeddings is None else embeddings

    def layout(self, real: Tensor) -> Layout:
        return Layout.packed(real) if self.may_pack else Layout(real.shape[0], real.shape[1])

    def scope(self, queries: Layout, keys: Layout, mask: Tensor, causal: bool = False) -> Scope:
        use_formula = self.wants_maps or self.stack.config._attn_implementation == "eager"
        return Scope(
            queries, keys, mask, causal, use_formula=use_formula, maps=[] if self.wants_maps else None
        )

    def output(self, kind: type, last: Tensor, cache: Any = None, **scopes: Scope) -> Any:
        fields = {name: tuple(scope.maps) for name, scope in scopes.items() if scope.maps is not None}
        if self.states is not None:
            fields["hidden_states"] = (*self.states, last)
        if cache is not None:
            fields[CACHE_NAME] = cache
        output = kind(last_hidden_state=last, **fields)
        return output if self.wants_dict else output.to_tuple()


def real_tokens(mask: Tensor | None, grid: Tensor) -> Tensor:
    """The caller's padding mask as booleans; with none, every token of the grid is real."""
    if mask is None:
        return grid.new_ones(grid.shape[:2], dtype=torch.bool)
    if mask.shape != grid.shape[:2]:
        raise ValueError(f"An attention mask has shape {list(mask.shape)}; expected {list(grid.shape[:2])}.")
    return mask.to(grid.device) != 0


def target_mask(given: Tensor | None, positions: Tensor, key_count: int) -> Tensor:
    """The causal mask, narrowed by the caller's mask."""
    mask = causal_mask(positions, torch.arange(key_count, device=positions.device))
    if given is None:
        return mask
    given = given.to(mask.device)
    if given.dim() == 4:  # generate() builds one for a static cache; in floats, 0 means "may attend"
        return mask & (given == 0 if given.is_floating_point() else given != 0)
    real = torch.nn.functional.pad(given != 0, (0, key_count - given.shape[1]), value=True)
    return mask & real[:, None, None, :]  # [batch, 1, queries, keys]
