"""The names that the parts of a corpus go by."""

import re
from collections.abc import Collection

from vanilla_transformer.data.readers.columns import CorpusQuery
from vanilla_transformer.errors import UserError

VALIDATION_NAMES = ["validation", "valid", "val", "dev"]
USUAL_NAMES = ["train", "training", "test", "devtest", "tune", *VALIDATION_NAMES]


def split_names(split: str | None) -> list[str]:
    """The names that the wanted split may go by."""
    return [split, *VALIDATION_NAMES] if split in VALIDATION_NAMES else [split or "train"]


def choose_split(splits: Collection[str], query: CorpusQuery) -> str:
    names = [str(name) for name in splits]
    for name in split_names(query.split):
        if name in names:
            return name
    # Data that was never split is called "train". Standing in for a test set, it would flatter the score.
    if len(names) == 1 and query.split is None:
        return names[0]
    raise UserError(f"{query.corpus} has no split {query.split or 'train'!r}: choose one of {names}.")


def choose_by_name(names: Collection[str], query: CorpusQuery) -> str:
    """Of the corpora in a folder or zip, the one named after the split, or the only one if it is no split."""
    wanted = split_names(query.split)
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in names}
    found = [name for name in wanted if name in names][:1] or [
        name for name in names if words[name] & {*wanted}
    ]
    if not found and len(names) == 1:
        found = [name for name in names if query.split is None or words[name].isdisjoint(USUAL_NAMES)]
    if len(found) != 1:
        raise UserError(
            f"{query.corpus} has no single split {wanted[0]!r} among {sorted(names)[:20]}: "
            f"name one, as in {query.corpus}/{min(names)}."
        )
    return found[0]
