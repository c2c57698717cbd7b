"""generate(): our beam search where it covers the call, and transformers' own loop elsewhere."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import Seq2SeqLMOutput

from .decoding import ModelFacts
from .hf_outputs import OUTPUT_SETTINGS, Outputs
from .hf_settings import covered_options, merge_settings, to_search_options, without_unset
from .hf_stock_loop import paper_decoding
from .hf_workarounds import STOCK_DEFAULTS
from .probing import has_hooks, is_compiling
from .scope import padding_mask
from .steps import plain_logits, works_with_a_cache

SEARCH_INPUTS = {
    "attention_mask",
    "decoder_input_ids",
    "labels",
}  # Trainer passes labels; no search reads them
# Where subclasses and PEFT's prefix tuning change transformers' loop.
STOCK_METHODS = (
    "prepare_inputs_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_beam_search",
    "_sample",
)
LATER_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[3:-1]


class SearchGenerationMixin(GenerationMixin):
    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *more: Any,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate`, with the same arguments and results."""
        kwargs = without_unset(dict(zip(LATER_ARGUMENTS, more, strict=False)) | kwargs)
        given = {} if generation_config is None else vars(generation_config)
        settings, rest = merge_settings(vars(self.generation_config), given, kwargs)
        chosen = {name: value for name, value in kwargs.items() if name not in rest}
        rest = {name: value for name, value in rest.items() if value is not None}
        if rest.get("synced_gpus") is False:  # Seq2SeqTrainer always passes it
            del rest["synced_gpus"]
        source = rest.pop("input_ids", None) if inputs is None else inputs
        if source is not None and "attention_mask" not in rest:
            rest["attention_mask"] = padding_mask(source, self.config.pad_token_id)
        prefixes = _prefixes(rest.get("decoder_input_ids"), settings["decoder_start_token_id"])
        prefix_length = len(prefixes[0]) if prefixes else 1
        facts = ModelFacts.of(self.config)

        outputs = Outputs.of(
            settings, wants_the_cache=kwargs.get("use_cache", given.get("use_cache")) is True
        )
        options = outputs and covered_options(settings | dict.fromkeys(OUTPUT_SETTINGS), facts, prefix_length)
        if options and source is not None and rest.keys() <= SEARCH_INPUTS and not needs_the_stock_loop(self):
            sources = _unpadded(source, rest["attention_mask"])
            prefixes = prefixes or [[options.start_token]] * len(source)
            if sources is not None and len(prefixes) == len(sources):
                assert outputs
                decoding, pad_id = self.backend.decoding(self), settings["pad_token_id"]
                return outputs.search(decoding, sources, prefixes, options, pad_id, source.device)

        changes = paper_decoding(
            to_search_options(settings, facts, prefix_length), settings, rest, prefix_length
        )
        model = self
        if not is_compiling() and not works_with_a_cache(self):
            changes["use_cache"] = False
            if source is not None:
                model, rest["source_ids"] = with_the_source_at_each_step(self), source
        if generation_config is not None and not chosen and self.generation_config.max_new_tokens is None:
            generation_config = copy.deepcopy(generation_config)  # keywords beside it would draw a warning
            vars(generation_config).update(changes)
            changes = {}
        with self.backend.standing_in(self):  # once, not at every step
            return super(SearchGenerationMixin, model).generate(
                source, generation_config, **chosen | changes | rest
            )

    _unchanged_generate = generate


def with_the_source_at_each_step(model: Any) -> Any:
    """The same model for transformers' loop, which would otherwise run the encoder outside `forward`."""

    def forward(source_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor, **kwargs: Any) -> Any:
        inputs = {
            "input_ids": source_ids,
            "attention_mask": attention_mask,
            "decoder_input_ids": decoder_input_ids,
        }
        if wanted := {
            name: True for name in ("output_attentions", "output_hidden_states") if kwargs.get(name)
        }:
            return model.forward(**inputs, **wanted, use_cache=False)
        return Seq2SeqLMOutput(logits=plain_logits(model.forward, **inputs))

    twin = copy.copy(model)
    twin.forward = forward
    return twin


def changes_generate(model: Any) -> bool:
    """Whoever searches without calling `generate` would pass by a change to it."""
    return model.generate != model._unchanged_generate or changes_the_stock_loop(model)


def changes_the_stock_loop(model: Any) -> bool:
    """A subclass, a patch or PEFT has replaced a part of transformers' loop, which our search would skip."""
    return any(
        getattr(getattr(model, name, None), "__func__", None)
        is not getattr(SearchGenerationMixin, name, None)
        for name in STOCK_METHODS
    )


def needs_the_stock_loop(model: Any) -> bool:
    # Hooks expect the batches of transformers' loop, and FSDP's expect all processes to step together.
    # Generation settings in the model's config are a mistake, for which that loop has the error message.
    misplaced_settings = vars(model.config).keys() & STOCK_DEFAULTS.keys() - {"use_cache"}
    return (
        is_compiling()
        or bool(misplaced_settings)
        or changes_the_stock_loop(model)
        or model.findings.get(
            model, "observed", lambda: any(part.training or has_hooks(part) for part in model.modules())
        )
    )


def _prefixes(decoder_input_ids: Tensor | None, start_token: Any) -> list[list[int]]:
    """Forced prefixes, with the start token put in front where transformers would."""
    prefixes = [] if decoder_input_ids is None else decoder_input_ids.tolist()
    if all(prefix[:1] != [start_token] for prefix in prefixes):
        return [[start_token, *prefix] for prefix in prefixes]
    return prefixes


def _unpadded(ids: Tensor, mask: Tensor) -> list[list[int]] | None:
    """Each row's real tokens; None if a mask has a gap, as the tokens after it keep their positions."""
    if ids.dim() != 2 or ids.is_floating_point() or mask.shape != ids.shape:
        return None
    sources = []
    for row, real in zip(ids.tolist(), (mask != 0).tolist(), strict=True):
        start = real.index(True) if any(real) else 0
        stop = start + sum(real)
        if any(real[stop:]):
            return None
        sources.append(row[start:stop])
    return sources
