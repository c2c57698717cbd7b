"""Chooses the beam's length penalty by the translations' length, which is far less noisy than BLEU."""

from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from vanilla_transformer.model.search import paper_length
from vanilla_transformer.training.loop.validation import Validation
from vanilla_transformer.translation.engine import Engine

PENALTIES = (0.6, 1.0, 1.5, 2.0)  # the paper's comes first
SEARCHED_WITH, BEAMS = 1.0, 4
LONG_ENOUGH = 0.985  # of the references' tokens
FEWEST_PAIRS, MOST_PAIRS = 100, 1000


def choose_length_penalty(model: Any, validation: Validation) -> float | None:
    """The least that gives translations of full length. One search serves, with its results ranked anew."""
    pairs, state = validation.pairs[:MOST_PAIRS], PartialState()
    if len(pairs) < FEWEST_PAIRS:
        return None
    settings = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "length_penalty": SEARCHED_WITH}
    sources = [pair["input_ids"] for pair in pairs[state.process_index :: state.num_processes]]
    results, end = (
        gather_object(Engine(model).search(sources, settings, with_scores=True)),
        model.config.eos_token_id,
    )
    for penalty in PENALTIES:
        length = 0
        for found in results:
            ended = [one for one in found if one.tokens[-1] == end] or found  # a loop is no gain in length
            length += len(
                max(
                    ended,
                    key=lambda one: one.score * paper_length(len(one.tokens)) ** (SEARCHED_WITH - penalty),
                ).tokens
            )  # noqa: B023
        if length >= LONG_ENOUGH * sum(len(pair["labels"]) for pair in pairs):
            break
    return penalty
