"""The training and validation pairs of a run."""

import os
from typing import TypeAlias

from datasets import Dataset

from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.data.preparation import hold_out
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.plan.recipes import held_out_pairs

Corpus: TypeAlias = str | os.PathLike[str] | Dataset

HOLD_OUT_SEED = 0  # not the run's seed: runs that differ only in their seed are scored on the same pairs


def read_corpora(
    corpus: Corpus, validation: Corpus | None, source: str | None, target: str | None, encoding: str | None
) -> tuple[Dataset, Dataset]:
    def read(origin: Corpus, split: str | None) -> Dataset:
        if isinstance(origin, Dataset) and origin.column_names == ["source", "target"] and source != "target":
            return origin  # read already, so `source` and `target` only name its languages
        path = os.fspath(origin) if isinstance(origin, os.PathLike) else origin
        return read_corpus(path, source, target, encoding=encoding, split=split)

    pairs = read(corpus, None)
    if validation is None:
        return hold_out(pairs, held_out_pairs(len(pairs)), HOLD_OUT_SEED)
    try:
        return pairs, read(validation, "validation")
    except UserError:
        if validation == corpus:
            raise
        return pairs, read(validation, None)  # a dataset of its own need not have a split of that name
