"""Decides which two columns of a corpus the user means, or says why that cannot be told."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import language_probabilities, parse_language, same_language

Pair = tuple[str, str]

SAMPLE_ROWS = 500
LISTED_COLUMNS = 50
MAX_COLUMNS = 16_384  # as in Excel
ROLE_NAMES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("msgid", "msgstr")]
ROLE_NAMES += [("sourceString", "targetString")]
# Words that a header puts around a language's name: "text_en", "German sentence", "translation.de".
FILLER = re.compile(
    r"(?<![^\W_])(text|sentences?|segment|translations?|source|target|src|tgt)(?![^\W_])|句子|文本|原文|译文",
    re.I,
)
REMARK = re.compile(r"(?<=\w) ?[(（][^(（]*[)）] ?$")  # "English (US)"


class LanguagesNotFound(UserError):
    """The corpus may be sound, but does not hold what was asked for."""


@dataclass(frozen=True)
class CorpusQuery:
    """What the user asked for. `source` and `target` are languages, column names or column numbers."""

    corpus: str  # as messages name it
    source: str | None
    target: str | None
    encoding: str | None = None
    split: str | None = None
    holds_terms: bool = False  # single words look like labels, and do not show their language
    must_confirm: bool = False  # columns that name no language count only if their text shows it
    notes: list[str] = field(default_factory=list, repr=False)  # what readers have to tell the user

    @property
    def languages(self) -> Pair | None:
        """Both names, if both are languages."""
        if self.source and self.target and parse_language(self.source) and parse_language(self.target):
            return self.source, self.target
        return None

    def unclear(self, columns: Iterable[str], fix: str = "name two of them") -> UserError:
        asked = [repr(name) for name in (self.source, self.target) if name]
        names = [repr(column if len(column) <= 40 else column[:37] + "...") for column in columns]
        listed = ", ".join(names[:LISTED_COLUMNS]) + (", ..." if names[LISTED_COLUMNS:] else "")
        return LanguagesNotFound(
            f"Cannot tell which columns of {self.corpus} are {' and '.join(asked) or 'source and target'}. "
            f"It has {listed or 'none'}: {fix} with --source and --target."
        )


def check_width(columns: int, query: CorpusQuery) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{query.corpus} has more than the limit of {MAX_COLUMNS:,} columns: give each pair a row."
        )


def bare_label(column: str) -> str:
    """A header cell without filler words: "en" for "text_en"."""
    return REMARK.sub("", FILLER.sub("", column)).strip(" _-.:()[]")


def matching_columns(name: str, columns: Sequence[str]) -> list[int]:
    """The columns that `name` could mean. A closer match hides all looser ones."""
    folded = name.strip().casefold()
    for matches in (
        lambda column: column == name,
        lambda column: column.strip().casefold() == folded,
        lambda column: column.casefold().endswith("." + folded) and " " not in column,
        lambda column: parse_language(name) and parse_language(bare_label(column)) == parse_language(name),
        lambda column: same_language(bare_label(column), name),
    ):
        if found := [index for index, column in enumerate(columns) if matches(column)]:
            return found
    return []


def role_columns(columns: Sequence[str]) -> tuple[int, int] | None:
    """Columns that are called source and target, or the like."""
    for names in ROLE_NAMES:
        sources, targets = (matching_columns(name, columns) for name in names)
        if len(sources) == len(targets) == 1:
            return sources[0], targets[0]
    return None


def choose_columns(
    columns: Sequence[str], sample: Sequence[Sequence[str]], query: CorpusQuery
) -> tuple[int, int]:
    """The source's and the target's place among named columns. `sample` holds the first rows."""
    sources, targets = (
        matching_columns(name, columns) if name else [] for name in (query.source, query.target)
    )
    roles = role_columns(columns)
    if (
        roles
        and not sources
        and not targets
        and all(parse_language(name) for name in (query.source, query.target) if name)
    ):
        return orient(roles, sample, query)
    # A side that was not named is the one that is left over.
    languages = [index for index, column in enumerate(columns) if parse_language(bare_label(column))]
    others = roles or (languages if len(languages) > 1 else range(len(columns)))
    if sources and not query.target:
        targets = [index for index in others if index not in sources]
    if targets and not query.source:
        sources = [index for index in others if index not in targets]
    if len(sources) != 1 or len(targets) != 1 or sources == targets:
        raise query.unclear(columns)
    return sources[0], targets[0]


def column_languages(column: int, sample: Sequence[Sequence[str]], query: CorpusQuery) -> list[float]:
    """How likely a column is to be in the source language, and in the target language."""
    text = "\n".join(row[column][:200] for row in sample if column < len(row))
    return language_probabilities(text, (query.source or "", query.target or ""))


def orient(columns: tuple[int, int], sample: Sequence[Sequence[str]], query: CorpusQuery) -> tuple[int, int]:
    """Order two columns that name no language: as they come, unless their text shows the opposite."""
    if query.holds_terms or (not query.source and not query.target):
        return columns
    first, second = (column_languages(column, sample, query) for column in columns)
    as_given, swapped = first[0] + second[1], first[1] + second[0]
    if swapped - as_given > 0.5:
        columns, first, second = columns[::-1], second, first
    if query.languages and min(first[0], second[1]) < 0.5:
        if query.must_confirm:
            raise LanguagesNotFound(
                f"{query.corpus} names no languages, and its text is not clearly {query.source} and "
                f"{query.target}: give its columns a header."
            )
        query.notes.append(
            "it names no languages, and its text does not confirm them: "
            f"column {columns[0] + 1} is read as {query.source}, {columns[1] + 1} as {query.target}."
        )
    return columns


def record_pairs(records: Iterable[Mapping[str, Any]], query: CorpusQuery) -> Iterator[Pair]:
    """Pairs from objects, flat or nested as in {"translation": {"en": ...}}. A missing value is empty."""
    flat = (dict(_flatten(record)) for record in records)
    head = list(islice(flat, SAMPLE_ROWS))
    if not head:
        return
    columns = list(dict.fromkeys(chain.from_iterable(head)))
    check_width(len(columns), query)
    sample = [[str(record.get(column) or "") for column in columns] for record in head]
    source, target = (columns[index] for index in choose_columns(columns, sample, query))
    if len(head) == 1 and all(isinstance(head[0].get(column), list) for column in (source, target)):
        head = _from_lists(head[0], source, target, query)
    for number, record in enumerate(chain(head, flat), start=1):
        if source not in record and target not in record and any(record.values()):
            raise UserError(
                f"{query.corpus}, record {number}, has neither {source!r} nor {target!r}: "
                "give all records the same keys."
            )
        yield _text(record, source, number, query), _text(record, target, number, query)


def _from_lists(
    record: Mapping[str, Any], source: str, target: str, query: CorpusQuery
) -> list[dict[str, Any]]:
    """The records of a corpus that is one object of whole columns: {"en": [...], "de": [...]}."""
    sources, targets = record[source], record[target]
    if len(sources) != len(targets):
        raise UserError(
            f"{query.corpus} has {len(sources)} texts as {source!r} but {len(targets)} as {target!r}: "
            "each must translate the one at the same place in the other list."
        )
    return [{source: one, target: other} for one, other in zip(sources, targets, strict=True)]


def _flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _text(record: Mapping[str, Any], column: str, number: int, query: CorpusQuery) -> str:
    value = record.get(column)
    if isinstance(value, list | dict):
        raise UserError(
            f"{query.corpus}, record {number}, has a list as {column!r}: give one text for each side."
        )
    return cell_text(value)


def cell_text(value: object) -> str:
    """A value from a typed format as it was entered: 7 rather than 7.0, nothing for a missing one."""
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
