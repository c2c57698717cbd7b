"""How much of a corpus a timed run prepares. Text that it will never train on would only use up its time."""

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from vanilla_transformer.data.pairs import as_table
from vanilla_transformer.data.preparation import TOKENIZER_SAMPLE_BYTES
from vanilla_transformer.training.plan.machine import Machine

BYTES_PER_TARGET_TOKEN = 10  # of both sides together
SPEED_MARGIN = 2  # the machine may be this much faster than its nominal speed
PREPARATION_SHARE = 0.15  # of the run's time
# Bytes a second on two cores. Learning a vocabulary reads only a sample, so a long run can prepare far more.
VOCABULARY_SPEED, ENCODING_SPEED = 1e6, 2e6
LEAST_BYTES = 1_000_000
SAMPLE_SEED = 0


def affordable_bytes(minutes: float, machine: Machine, parameters: int) -> int:
    """The most text that can both be prepared in a small share of the time, and be trained on once."""
    trainable = SPEED_MARGIN * BYTES_PER_TARGET_TOKEN * machine.tokens_in(minutes, parameters)
    seconds = PREPARATION_SHARE * 60 * minutes
    preparable = max(
        seconds / (1 / VOCABULARY_SPEED + 1 / ENCODING_SPEED),
        (seconds - TOKENIZER_SAMPLE_BYTES / VOCABULARY_SPEED) * ENCODING_SPEED,
    )
    return int(max(LEAST_BYTES, min(trainable, preparable)))


def text_bytes(pairs: Dataset) -> int:
    return sum(pc.sum(pc.binary_length(column)).as_py() or 0 for column in as_table(pairs).columns)


def shares_of(most_bytes: int | None, sizes: list[int]) -> list[int | None]:
    """Equal ones, but a small corpus leaves the rest of its share to the larger ones."""
    shares: list[int | None] = [None] * len(sizes)
    for done, place in enumerate(np.argsort(sizes) if most_bytes else ()):
        shares[place] = ((most_bytes or 0) - sum(filter(None, shares))) // (len(sizes) - done)
        shares[place] = min(sizes[place], shares[place] or 0)
    return shares


def sample_rows(pairs: Dataset, most_bytes: int | None) -> np.ndarray:
    """True for pairs from all over the corpus, with about that much text. The same ones in every run."""
    share = 1 if most_bytes is None else most_bytes / max(1, text_bytes(pairs))
    return np.random.default_rng(SAMPLE_SEED).random(len(pairs)) < share
