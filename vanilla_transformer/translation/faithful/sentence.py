"""One sentence of a user's text: what the model is given for it, and what its translation must hold."""

import re
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

from vanilla_transformer.text.plain_text import OBJECT, PlainText
from vanilla_transformer.text.protected import Span
from vanilla_transformer.translation.faithful.words import IS_UNSPACED, UNIT, Place

# What the model reads in a placeholder's place. Every vocabulary has these, and no language inflects them.
NAMES, COUNTS = "XZQWJK", "578649"
IS_A_COUNT = re.compile(
    r"%.*[diuf]$|\W*(?:n|num|number|count|total|\w*_?count|num_?\w+)\W*s?$|\{\s*\w+\s*,\s*number", re.I
)


class Need(NamedTuple):
    """A part of the source, and what must stand for it in the translation."""

    start: int
    end: int
    text: str
    stand_in: str  # for the model; empty if it reads the source itself
    kind: str  # "term", "number", "kept", or that of a protected span

    @property
    def place(self) -> Place:
        return self.start, self.end

    @property
    def is_verbatim(self) -> bool:
        return self.kind != "term"

    @property
    def wanted(self) -> str:
        """In the model's output."""
        return self.stand_in if self.is_verbatim else self.text.lower()


@dataclass(slots=True, eq=False)
class Sentence:
    line: str
    place: Place  # in the line
    spans: list[Span]  # that lie in it
    tag: str  # names the target language, for a model that has several
    where: tuple[int, int]  # the number of its text, and of its line in that text

    plain: PlainText = None  # type: ignore[assignment]
    needs: list[Need] = field(default_factory=list)
    familiar: str = ""  # the plain text, in the case that the model knows
    model_text: str = ""  # the same with stand-ins, and without the tag
    origins: list[int] | None = (
        None  # for each of its characters, the place in the plain text, if they differ
    )
    is_in_capitals: bool = False
    ids: list[int] = field(default_factory=list)

    hypotheses: list[Any] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # of each hypothesis, as the model wrote it
    glosses: dict[Place, str] = field(default_factory=dict)  # translations of some parts by themselves
    translations: list[str] = field(default_factory=list)
    pieces: Any = None  # the `Text` that takes its place, if it has been divided
    flags: set[str] = field(default_factory=set)

    @property
    def text(self) -> str:
        return self.line[self.place[0] : self.place[1]]

    def parts(self) -> dict[Place, str]:
        """What the model would read for each term, and for the words in each pair of tags."""
        places, marks = [need.place for need in self.needs if not need.is_verbatim], list(self.plain.marks)
        for mark in marks:
            marks += mark.inside
            places += [(mark.start, mark.end)] if mark.closing else []
        origins = self.origins or range(len(self.model_text))
        found = {
            place: self.model_text[slice(*(bisect_left(origins, edge) for edge in place))].strip()
            for place in places
        }
        return {place: text for place, text in found.items() if text and text != self.model_text}

    def add_needs(self, needs: list[Need]) -> None:
        """Gives each that is to be kept a stand-in, unless it has one."""
        used = set(UNIT.findall(self.familiar.upper())) | {need.stand_in for need in self.needs}
        used |= set(re.findall(r"\d", self.familiar)) if self.plain.objects else set()
        names, counts = (
            cycle([word for word in pool if word not in used] or pool) for pool in (NAMES, COUNTS)
        )
        for need in sorted(needs):
            is_a_count = need.kind == "number" or IS_A_COUNT.match(need.text)
            is_hidden = need.is_verbatim and not need.stand_in
            self.needs.append(
                need._replace(stand_in=next(counts if is_a_count else names)) if is_hidden else need
            )
        self.needs.sort()
        self._write_for_the_model(self.familiar)

    def _write_for_the_model(self, familiar: str) -> None:
        pieces: list[str] = []
        self.origins, done = [], 0
        for need in self.needs:
            if stand_in := need.stand_in:
                if stand_in[0].isalnum():  # or it would become part of a word
                    before, after = familiar[need.start - 1 : need.start], familiar[need.end : need.end + 1]
                    stand_in = (
                        " " * _would_join(before) + stand_in + " " * (_would_join(after) and after != OBJECT)
                    )
                pieces += familiar[done : need.start], stand_in
                self.origins += [*range(done, need.start), *[need.start] * len(stand_in)]
                self.origins[-1], done = need.end - 1, need.end
        self.origins += range(done, len(familiar))
        self.model_text = "".join(pieces) + familiar[done:]


def _would_join(character: str) -> bool:
    return (character.isalnum() or character == OBJECT) and not IS_UNSPACED(character)
