"""Chooses the beam's length penalty by the translations' length, which is far less noisy than BLEU."""

from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from vanilla_transformer.model.search import Hypothesis, paper_length
from vanilla_transformer.training.loop.validation import Validation
from vanilla_transformer.translation.codec import make_codec
from vanilla_transformer.translation.engine import Engine
from vanilla_transformer.translation.metrics import bleu_metric, bleu_tokenizer

PENALTIES = (0.6, 1.0, 1.5, 2.0)  # the paper's comes first
SEARCHED_WITH, BEAMS = 1.0, 4
LONG_ENOUGH = 0.985  # of the references' length
FEWEST_PAIRS, MOST_PAIRS = 100, 1000


def choose_length_penalty(model: Any, validation: Validation) -> float | None:
    """The least that gives translations of full length. One search serves, with its results ranked anew."""
    pairs, state = validation.pairs[:MOST_PAIRS], PartialState()
    if len(pairs) < FEWEST_PAIRS:
        return None
    settings = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "length_penalty": SEARCHED_WITH}
    own = pairs[state.process_index :: state.num_processes]
    sources = [pair["input_ids"] for pair in own]
    results = gather_object(Engine(model).search(sources, settings, with_scores=True))
    end, codec = model.config.eos_token_id, make_codec(validation.tokenizer)
    # A loop is no gain in length.
    results = [[one for one in found if one.tokens[-1] == end] or found for found in results]
    references = gather_object([pair["target"] for pair in own])
    bleu = bleu_metric(bleu_tokenizer(references))
    for penalty in PENALTIES:
        translations = codec.decode([_best(found, penalty).tokens for found in results])
        # In BLEU's words. A model prefers common words, so it needs fewer tokens for as many of them.
        if bleu.corpus_score(translations, [references]).ratio >= LONG_ENOUGH:
            break
    return penalty


def _best(found: list[Hypothesis], penalty: float) -> Hypothesis:
    return max(found, key=lambda one: one.score * paper_length(len(one.tokens)) ** (SEARCHED_WITH - penalty))
