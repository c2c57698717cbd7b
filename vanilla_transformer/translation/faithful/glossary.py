"""Terms that must be translated in one way, and whole texts that have been translated before."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import parse_language
from vanilla_transformer.text.plain_text import tidied
from vanilla_transformer.translation.faithful.words import UNIT

type Pairs = Mapping[str, str] | str | os.PathLike[str]

REMEMBERED_TABLES = 4


class Term(NamedTuple):
    start: int
    end: int
    target: str | None  # None if it is left untranslated


class Glossary:
    """A term matches whole words. A small letter in it also matches a capital, but not the reverse."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.terms: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by their units in lower case
        self.lengths: dict[str, set[int]] = defaultdict(set)  # in units, by the first one
        for source, target in pairs.items():
            source, target = (" ".join(tidied(side).split()) for side in (source, target))
            if any(map(str.isalpha, source)) and target:
                units = UNIT.findall(_folded(source))
                self.terms[" ".join(units)].append((source, target))
                self.lengths[units[0]].add(len(units))

    def find(self, text: str, any_case: bool = False) -> Iterator[Term]:
        """From the left, and the longest first."""
        units, done = list(UNIT.finditer(text)), 0
        lower = [_folded(unit[0]) for unit in units]
        for first, unit in enumerate(units):
            for length in sorted(self.lengths.get(lower[first], ()), reverse=True) if first >= done else ():
                last = min(first + length, len(units))
                start, end = unit.start(), units[last - 1].end()
                written, entries = text[start:end], self.terms.get(" ".join(lower[first:last]), [])
                fitting = [entry for entry in entries if any_case or _fits(entry[0], written)]
                if fitting and not _is_inside_a_word(text, start, end):
                    source, target = max(fitting, key=lambda entry: entry[0] == written)
                    yield Term(start, end, None if source == target else target)
                    done = last
                    break


def _folded(text: str) -> str:
    return text.lower().replace("’", "'")


def _fits(term: str, written: str) -> bool:
    return all(own == found or not own.isupper() for own, found in zip(term, written, strict=False))


def _is_inside_a_word(text: str, start: int, end: int) -> bool:
    """As "A" is in "A1", "file" in "file_name", and "don" in "don't"."""
    before, after = text[max(0, start - 2) : start], text[end : end + 3]
    return bool(re.search(r"[A-Za-z\d](?:[_'’])?$", before) and text[start].isascii()) or bool(
        re.match(r"[\d_]|['’]t\b", after) and text[end - 1].isascii()
    )


class Memory(dict[str, str]):
    def __init__(self, pairs: Mapping[str, str]) -> None:
        super().__init__(
            (memory_key(source), target.strip()) for source, target in pairs.items() if target.strip()
        )


def memory_key(text: str) -> str:
    return text.strip().replace("\r\n", "\n")


class Tables:
    """The last few glossaries and memories, each kept until its dict or its file changes."""

    def __init__(self, source: str | None, target: str | None) -> None:
        self.languages = source, target
        self._known: list[tuple[Any, Any]] = []

    def get(self, given: Pairs | None, build: Callable[[Mapping[str, str]], Any], name: str) -> Any:
        if given is None or isinstance(given, Glossary | Memory):
            return given
        if not isinstance(given, Mapping | str | os.PathLike):
            raise UserError(f"The {name} cannot be a {type(given).__name__}: give a dict or a file.")
        key = name, given if isinstance(given, Mapping) else _stamp(Path(given).expanduser())
        for known, table in self._known:
            if known == key:
                return table
        pairs = dict(given) if isinstance(given, Mapping) else self._read(given, name)
        if not all(isinstance(side, str) for pair in pairs.items() for side in pair):
            raise UserError(f"The {name} holds something other than text: map strings to strings.")
        table, key = build(pairs), (name, pairs) if isinstance(given, Mapping) else key
        self._known = [(key, table), *self._known[: REMEMBERED_TABLES - 1]]
        return table

    def _read(self, path: Any, name: str) -> dict[str, str]:
        """Of two entries for one source, the later stands."""
        from vanilla_transformer.data.corpus import read_corpus

        are_languages = all(language and parse_language(language) for language in self.languages)
        columns = self.languages if are_languages else (None, None)
        pairs = read_corpus(os.fspath(path), *columns, holds_terms=name == "glossary").to_dict()
        return dict(zip(pairs["source"], pairs["target"], strict=True))


def _stamp(path: Path) -> list:
    """A corpus may be a file, a folder, or the prefix of two files."""
    files = path.iterdir() if path.is_dir() else path.parent.iterdir() if path.parent.is_dir() else ()
    own = [file for file in files if (path.is_dir() or file.name.startswith(path.stem)) and file.is_file()]
    return [path, sorted((file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in own)]
