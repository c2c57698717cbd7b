"""generate(): our beam search where it covers the call, and transformers' own loop elsewhere."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteria, StoppingCriteriaList

from .decoding import Decoding
from .scope import padding_mask
from .search import Hypothesis, SearchOptions, paper_length
from .settings import is_covered, is_valid, merge_settings, to_search_options
from .shortcuts import decoding_kernels, is_traced, is_watched

SEARCH_INPUTS = {"input_ids", "attention_mask", "decoder_input_ids", "labels"}  # stock ignores labels too


def search_options(model: Any, **generate_arguments: Any) -> SearchOptions | None:
    """What `model.generate(**generate_arguments)` would search with; None if it needs the stock loop."""
    settings, rest = merge_settings(model, None, generate_arguments)
    options = to_search_options(settings, model.config)
    return options if not rest and _can_search(model, settings, options) else None


def _can_search(model: Any, settings: GenerationConfig, options: SearchOptions) -> bool:
    # The search calls the layers directly, which would pass by hooks and overridden forward methods.
    return (
        is_covered(settings)
        and is_valid(options, model.config.output_vocab_size)
        and not is_traced()
        and all(
            type(part).forward.__module__.rpartition(".")[0] == __package__
            for part in (model, model.model, model.model.decoder)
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
        source = rest.get("input_ids") if inputs is None else inputs
        if source is not None and "attention_mask" not in rest:
            rest["attention_mask"] = padding_mask(source, self.config.pad_token_id)
        prefixes = _prefixes(rest.get("decoder_input_ids"), settings.decoder_start_token_id)
        prefix_length = len(prefixes[0]) if prefixes else 1
        options = to_search_options(settings, self.config, prefix_length)

        if source is not None and not more and rest.keys() <= SEARCH_INPUTS:
            sources = _unpadded(source, rest["attention_mask"])
            prefixes = prefixes or [[options.start_token]] * len(source)
            if sources and len(prefixes) == len(sources) and _can_search(self, settings, options):
                results = (decoding_kernels(self) or Decoding(self)).search(sources, options, None, prefixes)
                return _padded(results, prefixes, options, settings.pad_token_id).to(source.device)

        _apply_to_stock_loop(options, settings, rest, prefix_length)
        # Positional arguments after these two are in transformers' order.
        if more:
            more = (rest.pop("logits_processor", None), rest.pop("stopping_criteria", None), *more[2:])
        return super().generate(inputs, settings, *more, **rest)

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
    if ids.dim() != 2 or mask.shape != ids.shape:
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
    width = max(map(len, rows))
    return torch.tensor([row + [pad_id] * (width - len(row)) for row in rows])


def _apply_to_stock_loop(
    options: SearchOptions, settings: GenerationConfig, arguments: dict[str, Any], prefix_length: int
) -> None:
    """Make transformers' loop decode with the paper's penalty and limits where they are in force."""
    if options.paper_penalty and options.num_beams > 1:
        settings.length_penalty = PaperExponent(options.length_penalty)
    if options.max_extra_length is None:
        return
    if "attention_mask" in arguments:
        source_lengths = (arguments["attention_mask"] != 0).sum(dim=-1).flatten().tolist()
    elif "encoder_outputs" in arguments:
        source_lengths = [arguments["encoder_outputs"][0].shape[1]]
    else:
        source_lengths = [arguments["inputs_embeds"].shape[1] if "inputs_embeds" in arguments else 1]
    limits = [options.limit(length) for length in source_lengths]
    settings.max_new_tokens = max(limits)
    criterion = SentenceLimits(torch.tensor(limits) + prefix_length)
    arguments["stopping_criteria"] = StoppingCriteriaList(
        [*arguments.get("stopping_criteria", ()), criterion]
    )


class PaperExponent(float):
    """transformers divides by `length ** length_penalty`. With this exponent, that is the paper's formula."""

    def __rpow__(self, length: Any, modulus: None = None) -> Any:  # type: ignore[override]
        return paper_length(length) ** float(self)


class SentenceLimits(StoppingCriteria):
    """A length limit for each sentence, where transformers has one for the batch."""

    def __init__(self, limits: Tensor) -> None:
        self.limits = limits

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        rows_per_sentence = len(input_ids) // len(self.limits)
        return (input_ids.shape[1] >= self.limits).repeat_interleave(rows_per_sentence).to(input_ids.device)
