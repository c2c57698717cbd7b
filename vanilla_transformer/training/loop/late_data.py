"""Pairs that join the batches part-way through a run: back-translations, and held-out corrections."""

import math
import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from vanilla_transformer.data.readers.containers import read_lines
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.loop.additions import Additions, Batch, Sentences
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.prepared import Prepared
from vanilla_transformer.training.plan.recipes import MAX_SENTENCE_TOKENS
from vanilla_transformer.training.processes import say
from vanilla_transformer.training.results.selection import Scores, describe
from vanilla_transformer.translation.codec import make_codec
from vanilla_transformer.translation.engine import Engine

MOST_MONOLINGUAL_LINES = 5_000_000
EXTRA_LENGTH = 10  # tokens by which a back-translation may outgrow its source; more is mostly a loop


class LateData:
    """What it finds goes into the run's notes, and so into the checkpoints."""

    def __init__(self, run: Prepared, clock: Clock, validate: Callable[[], Scores]) -> None:
        self.run, self.notes, self.clock, self.validate = run, run.state.notes, clock, validate
        self.pool: Additions | None = None

    def added_to(self, batches: Iterator[Batch], seed: list[int], step: int) -> Iterator[Batch]:
        if self.pool is None:
            pairs = self._back_translations(step) + self._held_out_pairs()
            self.pool = Additions(pairs, self.run.model.config.pad_token_id)
        for number, batch in enumerate(batches):
            yield self.pool.added_to(batch, self.run.state.plan.addition_share, [*seed, number])

    def _back_translations(self, step: int) -> list[tuple[list[int], list[int]]]:
        """Of as much text as the rest of the run will take."""
        run, saved = self.run, self.notes.get("back_translations")
        if not run.monolingual:
            return []
        pairs_left = step / run.steps_per_epoch * len(run.pairs) * (1 / run.state.schedule.progress - 1)
        count = math.ceil(pairs_left * run.state.plan.addition_share) if saved is None else len(saved[1])
        limit = min(MAX_SENTENCE_TOKENS, run.model.config.position_limit or MAX_SENTENCE_TOKENS)
        encoded = make_codec(run.tokenizer).encode(run.monolingual[:count])
        targets = [ids if len(ids) <= limit else ids[-1:] for ids in encoded]
        if saved is None:
            say(f"Back-translating {len(targets):,} sentences.")
            with self.clock.timing("back-translation"):
                saved = self.notes["back_translations"] = as_tensors(back_translate(run.model, targets))
        return [pair for pair in zip(from_tensors(*saved), targets, strict=True) if min(map(len, pair)) > 1]

    def _held_out_pairs(self) -> list[tuple[list[int], list[int]]]:
        if self.run.late_pairs and "unseen" not in self.notes:
            self.notes["unseen"] = self.validate()
            say(f"Training on the validation pairs too. Unseen, they got {describe(self.notes['unseen'])}")
        return [(pair["input_ids"], pair["labels"]) for pair in self.run.late_pairs]


def read_monolingual(path: str | os.PathLike[str], encoding: str | None) -> list[str]:
    """Its different lines, in a fixed random order."""
    try:
        lines = dict.fromkeys(
            filter(
                None,
                map(str.strip, islice(read_lines(Path(path).expanduser(), encoding), MOST_MONOLINGUAL_LINES)),
            )
        )
    except (OSError, EOFError) as error:
        raise UserError(
            f"Cannot read {path} ({getattr(error, 'strerror', None) or error}): give a text file."
        ) from error
    if not lines:
        raise UserError(f"{path} holds no text: give one sentence of the target language a line.")
    texts = list(lines)
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))]


def back_translate(model: Any, targets: Sentences) -> Sentences:
    """With the model itself, which has so far trained in both directions: see `collating.both_ways`."""
    state, end = PartialState(), model.config.eos_token_id
    settings = {"num_beams": 1, "decoder_start_token_id": end, "max_extra_length": EXTRA_LENGTH}
    with state.split_between_processes(targets) as own:
        found = Engine(model).search(own, settings) if own else []
    return gather_object([best.tokens if best.tokens[-1] == end else [] for best, *_ in found])


def as_tensors(sentences: Sentences) -> list[Tensor]:
    """For a checkpoint: all the tokens, and each sentence's length."""
    tokens = [token for sentence in sentences for token in sentence]
    return [
        torch.tensor(values, dtype=torch.int32, device="cpu")
        for values in (tokens, list(map(len, sentences)))
    ]


def from_tensors(tokens: Tensor, lengths: Tensor) -> Sentences:
    waiting = iter(tokens.tolist())
    return [list(islice(waiting, length)) for length in lengths.tolist()]
