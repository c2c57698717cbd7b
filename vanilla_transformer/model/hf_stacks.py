"""The encoder and the decoder as Hugging Face calls them: padded batches in, padded batches out.

transformers' two mixins give them `device`, `dtype` and `get_input_embeddings`, as Marian's have.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.modeling_utils import EmbeddingAccessMixin, ModuleUtilsMixin

from .hf_caches import CACHE_NAME, cross_attention_cache, self_attention_cache
from .probing import is_compiling, on_trial
from .scope import Layout, Side, padding_mask


class EncoderInterface(nn.Module, ModuleUtilsMixin, EmbeddingAccessMixin):
    config: Any
    encode: Any  # transformer.py has it
    main_input_name = "input_ids"

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutput | tuple:
        call = Call(self, options)
        grid = one_of(input_ids=input_ids, inputs_embeds=inputs_embeds)
        if attention_mask is None and input_ids is not None:
            attention_mask = padding_mask(input_ids, self.config.pad_token_id)
        source = call.source(real_tokens(attention_mask, grid))
        source.ids, source.embeddings, source.states = input_ids, inputs_embeds, call.states
        return call.output(BaseModelOutput, source.layout.to_grid(self.encode(source)), attentions=source)


class DecoderInterface(nn.Module, ModuleUtilsMixin, EmbeddingAccessMixin):
    config: Any
    layers: nn.ModuleList
    decode: Any  # transformer.py has it

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPastAndCrossAttentions | tuple:
        """With the option `skip_padding`, training computes no output where `attention_mask` is 0."""
        if encoder_hidden_states is None:
            raise ValueError("The decoder needs encoder_hidden_states.")
        call = Call(self, options)
        grid = one_of(decoder_input_ids=input_ids, decoder_inputs_embeds=inputs_embeds)
        cache = self._choose_cache(options.get("past_key_values") if cache is None else cache, use_cache)
        call.may_pack &= cache is None
        source = call.source(real_tokens(encoder_attention_mask, encoder_hidden_states))
        target = call.target(grid, attention_mask, cache, options.get("skip_padding", False))
        target.ids, target.embeddings, target.states = input_ids, inputs_embeds, call.states
        if cache is not None:
            target.cache = self_attention_cache(cache, target.layout, self.config.num_heads)
            source.cache = cross_attention_cache(cache, source.layout, self.config.num_heads)
        rows = self.decode(target, source, source.layout.to_rows(encoder_hidden_states))
        return call.output(
            BaseModelOutputWithPastAndCrossAttentions,
            target.layout.to_grid(rows),
            cache,
            attentions=target,
            cross_attentions=source,
        )

    def _choose_cache(
        self, given: EncoderDecoderCache | None, use_cache: bool | None
    ) -> EncoderDecoderCache | None:
        is_checkpointed = getattr(self.layers[0], "gradient_checkpointing", False)
        if self.training and is_checkpointed and torch.is_grad_enabled():
            return None  # each layer runs twice, and would add its keys twice
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if given is None and use_cache:
            return EncoderDecoderCache(DynamicCache(config=self.config), DynamicCache(config=self.config))
        return given


class Call:
    """One call of a stack: its two sides, and what the caller asked to have back."""

    def __init__(self, stack: Any, options: dict[str, Any]) -> None:
        def asked(name: str) -> bool:
            return getattr(stack.config, name) if options.get(name) is None else options[name]

        self.wants_maps = asked("output_attentions")
        self.wants_dict = asked("return_dict")
        self.states: list[Tensor] | None = [] if asked("output_hidden_states") else None
        # A trace needs the plain grid. Under a compiler, the caller knows whether shapes may vary.
        may_vary = bool(options.get("skip_padding")) if is_compiling() else not on_trial.get()
        self.may_pack = stack.training and may_vary

    def source(self, real: Tensor) -> Side:
        layout = Layout.packed(real) if self.may_pack else Layout(*real.shape)
        columns = torch.arange(real.shape[1], device=real.device)
        # A sentence's first real token has position 0, also when it is padded on the left.
        positions = (columns - real.int().argmax(dim=1, keepdim=True)).clamp(min=0)
        maps: list[Tensor] | None = [] if self.wants_maps else None
        return Side(layout, real[:, None, None, :], columns, columns, layout.to_rows(positions), maps=maps)

    def target(
        self, grid: Tensor, mask: Tensor | None, cache: EncoderDecoderCache | None, skip_padding: bool
    ) -> Side:
        batch, length = grid.shape[:2]
        layout = Layout(batch, length)
        if skip_padding and self.may_pack:
            layout = Layout.packed(real_tokens(mask, grid))
        columns = torch.arange(length, device=grid.device)
        positions, key_positions = columns, columns
        if cache is not None:
            positions = columns + cache.get_seq_length()
            key_positions = torch.arange(cache.get_mask_sizes(length, 0)[0], device=grid.device)
        visible = visible_keys(mask, key_positions)
        maps: list[Tensor] | None = [] if self.wants_maps else None
        return Side(
            layout, visible, positions, key_positions, layout.to_rows(columns.expand(batch, -1)), maps=maps
        )

    def output(self, kind: type, last: Tensor, cache: Any = None, **attended: Side) -> Any:
        fields = {name: tuple(side.maps) for name, side in attended.items() if side.maps is not None}
        if self.states is not None:
            fields["hidden_states"] = (*self.states, last)
        if cache is not None:
            fields[CACHE_NAME] = cache
        output = kind(last_hidden_state=last, **fields)
        return output if self.wants_dict else output.to_tuple()


def one_of(**alternatives: Tensor | None) -> Tensor:
    given = [tensor for tensor in alternatives.values() if tensor is not None]
    if len(given) != 1:
        raise ValueError(f"Pass exactly one of {' and '.join(alternatives)}.")
    return given[0]


def real_tokens(mask: Tensor | None, grid: Tensor) -> Tensor:
    """The caller's padding mask as booleans; with none, every token of the grid is real."""
    if mask is None:
        return torch.ones(grid.shape[:2], dtype=torch.bool, device=grid.device)
    if mask.shape != grid.shape[:2]:
        raise ValueError(f"An attention mask has shape {list(mask.shape)}; expected {list(grid.shape[:2])}.")
    return mask.to(grid.device) != 0


def visible_keys(given: Tensor | None, key_positions: Tensor) -> Tensor:
    """The caller's mask of the target, in a shape that broadcasts to [batch, heads, queries, keys]."""
    if given is None:
        return torch.ones_like(key_positions, dtype=torch.bool)[None, None, None, :]
    given = given.to(key_positions.device)
    if given.dim() == 4:  # generate() builds one for a static cache; in floats, 0 means "may attend"
        return given == 0 if given.is_floating_point() else given != 0
    real = nn.functional.pad(given != 0, (0, key_positions.shape[0] - given.shape[1]), value=True)
    return real[:, None, None, :]
