"""Search through `model.generate`, for the settings and models that the engine does not cover."""

import math
from typing import Any

from vanilla_transformer.model.decoding import batches_by_length
from vanilla_transformer.model.probing import evaluating
from vanilla_transformer.model.search import Hypothesis
from vanilla_transformer.model.steps import padded_sources

BATCH_TOKENS = 2048


def search_with_generate(
    model: Any, sources: list[list[int]], settings: dict[str, Any], batch_size: int | None, with_scores: bool
) -> list[list[Hypothesis]]:
    """What `Engine.search` returns. Scores are NaN unless they are asked for and there are beams."""
    count = settings.get("num_return_sequences") or model.generation_config.num_return_sequences or 1
    beams = settings.get("num_beams") or model.generation_config.num_beams or 1
    if with_scores and beams > 1:  # generate() then keeps a row of the vocabulary for every step
        settings, batch_size = settings | {"return_dict_in_generate": True, "output_scores": True}, 1
    end_tokens = settings.get("eos_token_id", model.generation_config.eos_token_id)
    end_tokens = [end_tokens] if isinstance(end_tokens, int) else end_tokens or []

    results: list[list[Hypothesis]] = [[] for _ in sources]
    for batch in batches_by_length(sources, lambda longest: batch_size or BATCH_TOKENS // max(1, longest)):
        with evaluating(model):
            output = model.generate(**padded_sources(model, [sources[index] for index in batch]), **settings)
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
