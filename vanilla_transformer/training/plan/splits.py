"""The training and validation pairs of a run: every corpus in every direction, cleaned and weighted."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset

from vanilla_transformer.data import cleaning
from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.data.pairs import as_dataset, as_table
from vanilla_transformer.data.preparation import hold_out, sentence_hashes
from vanilla_transformer.data.readers.columns import LanguagesNotFound
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.plan import recipes
from vanilla_transformer.training.plan.budget import sample_rows, shares_of, text_bytes
from vanilla_transformer.training.plan.request import Direction, Request

type Corpus = str | os.PathLike[str] | Dataset

HOLD_OUT_SEED = 0  # not the run's seed: runs that differ only in their seed are scored on the same pairs
MOSTLY = 0.5  # a validation set that repeats so much of a corpus is meant to


class Part(NamedTuple):
    """One corpus in one direction."""

    corpus: int  # its place among those given
    direction: Direction
    pairs: Dataset
    weight: float = 1.0  # how often an epoch has each pair


@dataclass
class Splits:
    training: list[Part]
    validation: list[Part]
    left_out: Counter[str] = field(default_factory=Counter)
    passed_over: int = 0  # pairs that a timed run has no time for
    # For each set that was held out: whether its pairs are too precious to stay out of training.
    joins_later: list[bool] = field(default_factory=list)


def joined(parts: list[Part]) -> Dataset:
    return (
        parts[0].pairs
        if len(parts) == 1
        else as_dataset(pa.concat_tables(as_table(part.pairs) for part in parts))
    )


def name_of(part: Part, parts: list[Part]) -> str:
    """It may be published, so a corpus has only its number."""
    has_several = len({other.corpus for other in parts}) > 1
    direction = "-".join(map(str, part.direction)) * (len({other.direction for other in parts}) > 1)
    return f"{f'corpus {part.corpus + 1}' * has_several} {direction}".strip()


def read_corpora(
    request: Request,
    corpora: list[Corpus],
    validation: list[Corpus],
    encoding: str | None = None,
    most_bytes: int | None = None,
    listing: IO[str] | None = None,
    may_join_later: bool = True,
) -> Splits:
    """`listing` gets each pair that a rule leaves out, as JSON Lines."""
    reader = _Reader(request, corpora, encoding, listing)
    whole = list(reader.read(corpora, lambda corpus: [None]))
    for direction in set(request.all_directions) - {part.direction for part in whole}:
        raise UserError(
            f"No corpus holds both {direction[0]} and {direction[1]}: add one, or drop that direction."
        )
    limits = shares_of(most_bytes, [text_bytes(part.pairs) for part in whole])
    parts = [reader.cleaned(part, limit) for part, limit in zip(whole, limits, strict=True)]
    splits = reader.splits
    if validation:
        # A dataset that is only for validation need not have a split of that name.
        splits.validation = list(
            reader.read(validation, lambda corpus: ["validation", *[None] * (corpus not in corpora)])
        )
    else:
        may_join_later &= request.fine_tuning and request.recipe == "default"
        for place, part in enumerate(parts):
            splits.joins_later.append(may_join_later and len(part.pairs) <= recipes.FEW_PAIRS)
            size = recipes.held_out_pairs(len(part.pairs), len(parts), splits.joins_later[-1])
            training, held_out = hold_out(part.pairs, size, HOLD_OUT_SEED)
            parts[place] = part._replace(pairs=training)
            splits.validation.append(part._replace(pairs=held_out))
    if "validation" not in request.keep and (validation or len(parts) > 1):
        parts = [reader.without_validation_sources(part) for part in parts]
    splits.training = _weighted(parts, request)
    return splits


@dataclass
class _Reader:
    request: Request
    corpora: list[Corpus]
    encoding: str | None
    listing: IO[str] | None
    splits: Splits = field(default_factory=lambda: Splits([], []))

    def read(self, corpora: list[Corpus], split_names: Any) -> Iterator[Part]:
        directions = self.request.all_directions
        has_several = len(set(map(frozenset, directions))) > 1
        for place, corpus in enumerate(corpora):
            found: dict[Direction, Dataset] = {}
            refusals = []
            for direction in directions:
                try:
                    reverse = found.get(direction[::-1])
                    found[direction] = (
                        _turned(reverse)
                        if reverse
                        else self._pairs(corpus, direction, split_names(corpus), has_several)
                    )
                except LanguagesNotFound as refusal:
                    refusals.append(refusal)
            if not found:
                raise refusals[0]
            yield from (Part(place, direction, pairs) for direction, pairs in found.items())

    def _pairs(
        self, corpus: Corpus, direction: Direction, splits: list[str | None], must_confirm: bool
    ) -> Dataset:
        is_read = isinstance(corpus, Dataset) and corpus.column_names == ["source", "target"]
        if is_read and direction[0] != "target" and not must_confirm:
            return corpus  # the direction only names its languages
        path = os.fspath(corpus) if isinstance(corpus, os.PathLike) else corpus
        try:
            return read_corpus(
                path, *direction, encoding=self.encoding, split=splits[0], must_confirm=must_confirm
            )
        except UserError:
            if not splits[1:]:
                raise
            return self._pairs(corpus, direction, splits[1:], must_confirm)

    def cleaned(self, part: Part, most_bytes: int | None) -> Part:
        corpus, keep = self.corpora[part.corpus], self.request.keep
        name = "the dataset" if isinstance(corpus, Dataset) else os.fspath(corpus)
        if "shifts" not in keep:
            cleaning.refuse_shifted_lines(part.pairs, name)
        is_drawn = sample_rows(part.pairs, most_bytes)
        self.splits.passed_over += int((~is_drawn).sum())
        part = _filtered(part, is_drawn)
        faults = cleaning.find_faults(part.pairs, name, part.direction, keep)
        for place, reason in enumerate(cleaning.REASONS.values()):
            self._note(part, faults == place, reason)
        return _filtered(part, faults == cleaning.KEPT)

    def without_validation_sources(self, part: Part) -> Part:
        """With several directions, a validation pair could also be learned the other way round."""
        is_seen = np.zeros(len(part.pairs), bool)
        sides = 2 if len(self.request.all_directions) > 1 else 1
        for language, column in zip(part.direction[:sides], as_table(part.pairs).columns, strict=False):
            if sets := [own for own in self.splits.validation if own.direction[0] == language]:
                is_seen |= np.isin(
                    sentence_hashes(column, 0), sentence_hashes(as_table(joined(sets))["source"], 0)
                )
        if is_seen.mean() > MOSTLY:
            return part
        self._note(part, is_seen, cleaning.REASONS["validation"])
        return _filtered(part, ~is_seen)

    def _note(self, part: Part, is_left_out: np.ndarray, reason: str) -> None:
        self.splits.left_out += {reason: int(is_left_out.sum())}  # type: ignore[arg-type]
        for batch in as_table(part.pairs).filter(is_left_out).to_batches() if self.listing else ():
            for pair in batch.to_pylist():
                print(
                    json.dumps({"reason": reason, "corpus": part.corpus + 1, **pair}, ensure_ascii=False),
                    file=self.listing,
                )


def _turned(pairs: Dataset) -> Dataset:
    table = as_table(pairs)
    return as_dataset(pa.table({"source": table["target"], "target": table["source"]}))


def _filtered(part: Part, is_kept: np.ndarray) -> Part:
    return part if is_kept.all() else part._replace(pairs=as_dataset(as_table(part.pairs).filter(is_kept)))


def _weighted(parts: list[Part], request: Request) -> list[Part]:
    """The least weight is 1, so that an epoch has every pair."""
    weights = [request.weights[part.corpus] if request.weights else 1.0 for part in parts]
    sizes: dict[Any, float] = defaultdict(float)
    # A small direction is sampled up. So is a small corpus in fine-tuning, or the old one would drown it.
    groups = [(part.direction, request.fine_tuning and not request.weights and part.corpus) for part in parts]
    for group, part, weight in zip(groups, parts, weights, strict=True):
        sizes[group] += weight * len(part.pairs)
    weights = [
        weight * recipes.sampling_up(sizes[group], max(sizes.values()))
        for group, weight in zip(groups, weights, strict=True)
    ]
    return [part._replace(weight=weight / min(weights)) for part, weight in zip(parts, weights, strict=True)]
