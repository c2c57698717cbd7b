"""The training and validation pairs of a run."""

import os
from typing import NamedTuple, TypeAlias

from datasets import Dataset

from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.data.preparation import hold_out
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.plan.budget import sample_to
from vanilla_transformer.training.plan.recipes import held_out_pairs

Corpus: TypeAlias = str | os.PathLike[str] | Dataset

HOLD_OUT_SEED = 0  # not the run's seed: runs that differ only in their seed are scored on the same pairs


class Splits(NamedTuple):
    training: Dataset
    validation: Dataset
    passed_over: int  # pairs of the corpus that a timed run has no time for


def read_corpora(
    corpus: Corpus,
    validation: Corpus | None,
    source: str | None,
    target: str | None,
    encoding: str | None,
    most_bytes: int | None,
) -> Splits:
    def read(origin: Corpus, split: str | None) -> Dataset:
        if isinstance(origin, Dataset) and origin.column_names == ["source", "target"] and source != "target":
            return origin  # read already, so `source` and `target` only name its languages
        path = os.fspath(origin) if isinstance(origin, os.PathLike) else origin
        return read_corpus(path, source, target, encoding=encoding, split=split)

    whole = read(corpus, None)
    pairs = sample_to(whole, most_bytes)
    passed_over = len(whole) - len(pairs)
    if validation is None:
        return Splits(*hold_out(pairs, held_out_pairs(len(pairs)), HOLD_OUT_SEED), passed_over)
    try:
        return Splits(pairs, read(validation, "validation"), passed_over)
    except UserError:
        if validation == corpus:
            raise
        # A dataset that is only for validation need not have a split of that name.
        return Splits(pairs, read(validation, None), passed_over)
