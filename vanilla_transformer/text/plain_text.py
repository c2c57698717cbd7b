"""A sentence without its markup: the words that a model reads, and where all else belongs among them."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from vanilla_transformer.text.protected import Role, Span

OBJECT = "\ufffc"  # holds a placeholder's place
SPACES = re.compile(r"[ \xa0\u2000-\u200a\u202f\u205f]{2,}|[\xa0\u2000-\u200a\u202f\u205f]")
ALPHABETS = "\0-\u052f\u1e00-\u206f"  # Latin, Greek, Cyrillic and punctuation need no joiners
INVISIBLE = re.compile(
    "[\xad\u061c\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
    "|(?<![\u0e00-\u109f\u1780-\u17ff])\u200b"  # Thai, Burmese and Khmer part their words with it
    f"|(?<![^{ALPHABETS}])[\u200c\u200d](?![^{ALPHABETS}])"
)
LIGATURES = re.compile("[\ufb00-\ufb17\ufb50-\ufdf1\ufe70-\ufefc]+")  # and Arabic's presentation forms


@dataclass(slots=True)
class Mark:
    """A pair of tags around `start` to `end`. Without a `closing`, it is a point between two words."""

    start: int
    end: int
    opening: str
    closing: str = ""
    inside: list[Mark] = field(default_factory=list)
    space_before: bool = False
    space_after: bool = False
    parts_words: bool = False  # it takes the place of a space


@dataclass(slots=True)
class PlainText:
    text: str
    objects: list[tuple[int, str, str]]  # the place of each OBJECT, what it stands for, and that one's kind
    marks: list[Mark]


def tidied(text: str) -> str:
    """Without the differences that a reader does not see."""
    if not text.isascii():
        text = LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), INVISIBLE.sub("", text))
    return SPACES.sub(" ", text)


def plain_text(
    line: str, start: int, end: int, spans: list[Span], normalized: Callable[[str], str] = str
) -> PlainText:
    """Of a part of a line, with the spans that lie in it. A tag whose partner does not is a point."""
    plain, opened, done = PlainText("", [], []), [Mark(0, 0, "")], start
    point: tuple[Mark, int, int] | None = None  # the last one, with its place in the line

    def add(text: str) -> None:
        text = normalized(tidied(text))
        is_after_space = plain.text[-1:] in ("", " ")
        if point and point[2] == done and is_after_space and re.match(r"[.,;:!?]", text):
            plain.text = plain.text.rstrip(" ")
            point[0].start = point[0].end = len(plain.text)
        plain.text += text.lstrip(" ") if is_after_space else text

    for span in spans:
        if span.start < done:  # inside a pair that held no word
            continue
        add(line[done : span.start])
        role, partner, done, place = span.role, span.partner, span.end, len(plain.text)
        if partner and not start <= partner.start < end:
            role = Role.POINT
        elif partner and role == Role.OPEN and not _holds_words(line, span, partner, spans):
            role, done = Role.BREAK if " " in line[span.end : partner.start][:1] else Role.POINT, partner.end
        text = line[span.start : done]
        if role == Role.WORD:
            plain.objects.append((place, text, span.kind))
            plain.text += OBJECT
        elif role == Role.OPEN:
            opened[-1].inside.append(mark := Mark(place, place, text))
            opened.append(mark)
        elif role == Role.CLOSE:
            mark = opened.pop()
            mark.end, mark.closing = place, text
        else:
            if point and not line[point[2] : span.start].strip():  # neighbours stay together
                point = point[0], point[1], done
            else:
                point = Mark(place, place, "", space_before=line[span.start - 1] == " "), span.start, done
                opened[-1].inside.append(point[0])
            point[0].opening, point[0].space_after = line[point[1] : done], line[done : done + 1] == " "
            if role == Role.BREAK:
                point[0].parts_words = True
                add(" ")
    add(line[done:end])
    plain.text, plain.marks = plain.text.rstrip(" "), opened[0].inside
    return plain


def _holds_words(line: str, opening: Span, closing: Span, spans: list[Span]) -> bool:
    done = opening.end
    for span in spans:
        if opening.end <= span.start <= closing.start:
            if span.role == Role.WORD or tidied(line[done : span.start]).strip():
                return True
            done = span.end
    return False
