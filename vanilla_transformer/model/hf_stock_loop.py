"""The paper's length penalty and length limit, inside transformers' own generation loop."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from .hf_workarounds import PaperExponent
from .search import SearchOptions


def paper_decoding(
    options: SearchOptions, settings: dict[str, Any], arguments: dict[str, Any], prefix_length: int
) -> dict[str, Any]:
    """The settings to change so that the loop searches with `options`. Adds its criteria to `arguments`."""
    limits = [options.limit(length) for length in _source_lengths(arguments)]
    # One kind of limit only, or transformers warns that it has two.
    changes: dict[str, Any] = {"max_length": prefix_length + max(limits, default=1), "max_new_tokens": None}
    if options.paper_penalty and options.num_beams > 1:
        changes["length_penalty"] = PaperExponent(options.length_penalty)
    if options.max_extra_length is None:
        return changes
    lengths = torch.tensor(limits) + prefix_length
    arguments["stopping_criteria"] = StoppingCriteriaList(
        [*arguments.get("stopping_criteria", ()), SentenceLimits(lengths)]
    )
    if settings["forced_eos_token_id"] is not None:
        arguments["logits_processor"] = LogitsProcessorList(
            [ForcedEnds(lengths, settings["forced_eos_token_id"]), *arguments.get("logits_processor", ())]
        )
    return changes


def _source_lengths(arguments: dict[str, Any]) -> list[int]:
    if "attention_mask" in arguments:
        return (arguments["attention_mask"] != 0).sum(dim=-1).flatten().tolist()
    if "encoder_outputs" in arguments:
        return [arguments["encoder_outputs"][0].shape[1]]
    return [arguments["inputs_embeds"].shape[1] if "inputs_embeds" in arguments else 1]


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
