"""Search through `model.generate`, for the settings and models that the engine does not cover."""

import math
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vanilla_transformer.model.search import Hypothesis
from vanilla_transformer.model.shortcuts import input_device

BATCH_TOKENS = 2048


def search_with_generate(
    model: Any, sources: list[list[int]], batch_size: int | None, settings: dict[str, Any], with_scores: bool
) -> list[list[Hypothesis]]:
    """What `Engine.search` returns. Scores are NaN unless they are asked for and there are beams."""
    count = settings["num_return_sequences"]
    if with_scores:  # generate() then keeps a row of the vocabulary for every step
        settings, batch_size = settings | {"return_dict_in_generate": True, "output_scores": True}, 1
    end_tokens = settings.get("eos_token_id", model.generation_config.eos_token_id)
    end_tokens = [end_tokens] if isinstance(end_tokens, int) else end_tokens or []

    results: list[list[Hypothesis]] = [[] for _ in sources]
    waiting = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    start = 0
    while start < len(waiting):
        batch = waiting[start : start + (batch_size or max(1, BATCH_TOKENS // len(sources[waiting[start]])))]
        start += len(batch)
        rows = [torch.tensor(sources[index], device=input_device(model)) for index in batch]
        output = model.generate(
            input_ids=pad_sequence(rows, batch_first=True),
            attention_mask=pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            **settings,
        )
        scores = getattr(output, "sequences_scores", None)
        for row, tokens in enumerate(getattr(output, "sequences", output)[:, 1:].tolist()):
            score = math.nan if scores is None else scores[row].item()
            tokens = _unpadded(tokens, end_tokens, model.config.pad_token_id)
            results[batch[row // count]].append(Hypothesis(tokens, score))
    return results


def _unpadded(tokens: list[int], end_tokens: list[int], pad_token: int) -> list[int]:
    for length, token in enumerate(tokens, start=1):
        if token in end_tokens:
            return tokens[:length]
    while tokens and tokens[-1] == pad_token:  # it stopped at its length limit
        tokens.pop()
    return tokens
