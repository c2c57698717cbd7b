"""generate(): our beam search where it covers the call, and transformers' own loop elsewhere."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from .decoding import Decoding
from .scope import padding_mask
from .search import Hypothesis, SearchOptions
from .settings import is_covered, is_valid, merge_settings, to_search_options
from .shortcuts import decoding_kernels, is_traced, is_watched
from .stock_loop import apply_paper_decoding

SEARCH_INPUTS = {"attention_mask", "decoder_input_ids", "labels"}  # stock ignores labels too
# Where subclasses and PEFT's prefix tuning change transformers' loop.
STOCK_METHODS = (
    "prepare_inputs_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_beam_search",
    "_sample",
)


def search_options(model: Any, **generate_arguments: Any) -> SearchOptions | None:
    """What `model.generate(**generate_arguments)` would search with; None if it needs the stock loop."""
    settings, rest = merge_settings(model, None, generate_arguments)
    options = to_search_options(settings, model.config)
    return options if not rest and _can_search(model, settings, options) else None


def _can_search(model: Any, settings: GenerationConfig, options: SearchOptions) -> bool:
    # The search calls the layers directly, which would pass by hooks and overridden methods.
    return (
        is_covered(settings)
        and is_valid(options, model.config.output_vocab_size)
        and not is_traced()
        and all(
            type(part).forward.__module__.rpartition(".")[0] == __package__
            for part in (model, model.model, model.model.encoder, model.model.decoder)
        )
        and all(
            getattr(getattr(model, name, None), "__func__", None) is getattr(GenerationMixin, name, None)
            for name in STOCK_METHODS
        )
        and not any(module.training or is_watched(module) for module in model.modules())
    )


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
        kwargs.update(zip(("logits_processor", "stopping_criteria"), more, strict=False))
        settings, rest = merge_settings(self, generation_config, kwargs)
        rest = {name: value for name, value in rest.items() if value is not None}
        if rest.get("synced_gpus") is False:  # Seq2SeqTrainer always passes it
            del rest["synced_gpus"]
        source = rest.pop("input_ids", None) if inputs is None else inputs
        if source is not None and "attention_mask" not in rest:
            rest["attention_mask"] = padding_mask(source, self.config.pad_token_id)
        prefixes = _prefixes(rest.get("decoder_input_ids"), settings.decoder_start_token_id)
        prefix_length = len(prefixes[0]) if prefixes else 1
        options = to_search_options(settings, self.config, prefix_length)

        if source is not None and not more and rest.keys() <= SEARCH_INPUTS:
            sources = _unpadded(source, rest["attention_mask"])
            prefixes = prefixes or [[options.start_token]] * len(source)
            if sources is not None and len(prefixes) == len(sources) and _can_search(self, settings, options):
                decoding = decoding_kernels(self, len(sources) * options.num_beams) or Decoding(self)
                results = decoding.search(sources, options, None, prefixes)
                return _padded(results, prefixes, options, settings.pad_token_id).to(source.device)

        apply_paper_decoding(options, settings, rest, prefix_length)
        # Positional arguments after these two are in transformers' order.
        if more:
            more = (rest.pop("logits_processor", None), rest.pop("stopping_criteria", None), *more[2:])
        settings._is_merged = True
        return super().generate(source, settings, *more, **rest)

    def _prepare_generation_config(
        self, generation_config: GenerationConfig | None, **arguments: Any
    ) -> tuple[GenerationConfig, dict[str, Any]]:
        # Merging again would bring back each stored setting that the caller switched off with None.
        if generation_config is not None and vars(generation_config).pop("_is_merged", False):
            return generation_config, arguments
        return super()._prepare_generation_config(generation_config, **arguments)

    def _prepare_generated_length(
        self, generation_config: GenerationConfig, **arguments: Any
    ) -> GenerationConfig:
        # The settings arrive merged, so transformers would warn that both kinds of limit were given.
        arguments["has_default_max_length"] = generation_config.max_new_tokens is not None
        arguments["has_default_min_length"] = True
        return super()._prepare_generated_length(generation_config=generation_config, **arguments)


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


def _padded(
    results: list[list[Hypothesis]], prefixes: list[list[int]], options: SearchOptions, pad_id: int | None
) -> Tensor:
    if pad_id is None:
        pad_id = options.end_tokens[0] if options.end_tokens else -1
    rows = [
        prefix + (hypotheses[rank].tokens if rank < len(hypotheses) else [])
        for prefix, hypotheses in zip(prefixes, results, strict=True)
        for rank in range(options.num_results)
    ]
    width = max(map(len, rows), default=1)
    return torch.tensor([row + [pad_id] * (width - len(row)) for row in rows]).long().view(-1, width)
