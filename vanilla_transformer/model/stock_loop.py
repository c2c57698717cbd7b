"""The paper's length penalty and length limit, inside transformers' own generation loop."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from .search import SearchOptions, paper_length


def apply_paper_decoding(
    options: SearchOptions, settings: GenerationConfig, arguments: dict[str, Any], prefix_length: int
) -> None:
    """Add the penalty and the limit to one call's settings and arguments, where they are in force."""
    if options.paper_penalty and options.num_beams > 1:
        settings.length_penalty = PaperExponent(options.length_penalty)
    if options.max_extra_length is None:
        return
    limits = [options.limit(length) for length in _source_lengths(arguments)]
    settings.max_new_tokens = max(limits)
    lengths = torch.tensor(limits) + prefix_length
    arguments["stopping_criteria"] = StoppingCriteriaList(
        [*arguments.get("stopping_criteria", ()), SentenceLimits(lengths)]
    )
    if settings.forced_eos_token_id is not None:
        arguments["logits_processor"] = LogitsProcessorList(
            [ForcedEnds(lengths, settings.forced_eos_token_id), *arguments.get("logits_processor", ())]
        )


def _source_lengths(arguments: dict[str, Any]) -> list[int]:
    if "attention_mask" in arguments:
        return (arguments["attention_mask"] != 0).sum(dim=-1).flatten().tolist()
    if "encoder_outputs" in arguments:
        return [arguments["encoder_outputs"][0].shape[1]]
    return [arguments["inputs_embeds"].shape[1] if "inputs_embeds" in arguments else 1]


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


class ForcedEnds(LogitsProcessor):
    """`forced_eos_token_id` at each sentence's own limit."""

    def __init__(self, limits: Tensor, tokens: int | list[int]) -> None:
        self.is_last_step, self.tokens = SentenceLimits(limits - 1), tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        forced = torch.full_like(scores[0], -math.inf)
        forced[self.tokens] = 0
        return torch.where(self.is_last_step(input_ids, scores)[:, None], forced, scores)
