"""Where a line's sentences lie, among the markers, quotes and tags around them; and hard-wrapped lines."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise

from vanilla_transformer.text.protected import Role, Span
from vanilla_transformer.text.sentences import CJK_CHARACTER, LETTER, sentence_spans

Place = tuple[int, int]

MARKER = re.compile(
    r"\s*(?:(?:[-*+–—]|>+|#{1,6}|\(?\d{1,3}[.)]|\d{1,3}(?:\.\d{1,3})+\.|\d{1,3}(?:\.\d{1,3}){2,}"
    r"|\(?(?:[a-zA-Z]|[ivx]{2,4})\)|\[[ xX]\])\s+|[•‣◦⁃∙·・※♪\u2190-\u21ff\u2460-\u2473\u25a0-\u25ff]\s*"
    r"|[-–—](?=[^\W\d_a-z]))+"  # the last is a speaker's dash
)
TRAILING_MARKER = re.compile(r"(?<=\s)(?:#{1,6}|♪)$")
CELL = re.compile(r"[^\t]+")
ENCLOSING = ('""', "“”", "„“", "„”", "«»", "»«", "‹›", "「」", "『』", "''", "‘’", "()", "（）", "[]", "【】")
EDGE_MARKS = set("".join(ENCLOSING))
APOSTROPHE = re.compile(r"(?<=\w)['’](?=\w)")
# Spaces, and characters that only steer the display.
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001))))
BLANKS += "\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\ufeff"


def find_sentences(line: str, spans: list[Span], language: str | None, split: bool) -> list[Place]:
    """All else on the line stays as it is. Without `split`, only tabs and block tags part it."""
    shown, places = as_shown(line, spans, (0, len(line))), []
    for cell in CELL.finditer(shown):
        start, end = _trimmed(shown, *cell.span())
        if marker := MARKER.match(shown, start, end):
            start = marker.end()
        if marker := TRAILING_MARKER.search(shown, max(start, end - 6), end):
            end = marker.start()
        text = shown[start:end]
        for first, last in sentence_spans(text, language) if split else [(0, len(text))]:
            if LETTER.search(text, first, last):
                places.append(_with_own_tags(shown, spans, _unquoted(shown, start + first, start + last)))
    return places


def pieces_between(line: str, spans: list[Span], edges: list[int]) -> Iterator[Place]:
    """The parts of a sentence from each edge to the next. An edge within a span moves to its end."""
    moved = []
    for edge in edges:
        before = bisect_left(spans, edge, key=lambda span: span.start)
        moved.append(max(edge, spans[before - 1].end) if before else edge)
    shown = as_shown(line, spans, (0, edges[-1]))
    for start, end in pairwise(moved):
        if LETTER.search(shown, start, end):
            yield _with_own_tags(shown, spans, _trimmed(shown, start, end))


def as_shown(line: str, spans: list[Span], place: Place) -> str:
    """Of the same length, with a plain word for each placeholder and spaces for tags."""
    pieces: list[str] = []
    done, end = place
    for span in spans:
        size = span.end - span.start
        filler = {Role.WORD: ("X" + "a" * size)[:size], Role.BLOCK: "\t" * size}.get(span.role, " " * size)
        pieces += line[done : span.start], filler
        done = span.end
    return "".join(pieces) + line[done:end]


def _trimmed(text: str, start: int, end: int) -> Place:
    piece = text[start:end]
    return min(end, end - len(piece.lstrip(BLANKS))), start + len(piece.rstrip(BLANKS))


def _unquoted(text: str, start: int, end: int) -> Place:
    """Without quotes or brackets around all of it, or one at its edge whose partner lies elsewhere."""
    start, end = _trimmed(text, start, end)
    for _ in range(3):
        if text[start] not in EDGE_MARKS and text[end - 1] not in EDGE_MARKS:
            break
        piece = APOSTROPHE.sub("x", text[start:end])
        for pair in ENCLOSING:
            opens, closes = piece[0] == pair[0], piece[-1] == pair[1]
            family = {mark for other in ENCLOSING if set(other) & set(pair) for mark in other}
            is_possessive = not opens and piece[-2:] in ("s'", "s’")
            if (opens or closes) and sum(map(piece.count, family)) == opens + closes and not is_possessive:
                start, end = _trimmed(text, start + opens, end - closes)
                break
    return start, end


def _with_own_tags(shown: str, spans: list[Span], place: Place) -> Place:
    """Widened to the tags at its edges whose partners lie within it, as those may have to move."""
    start, end = place
    for span in spans_within(spans, place):
        if (
            (partner := span.partner)
            and partner.start < start
            and not shown[partner.end : place[0]].strip(" ")
        ):
            start = partner.start
        elif partner and partner.end > end and not shown[place[1] : partner.start].strip(" "):
            end = partner.end
    return start, end


def spans_within(spans: list[Span], place: Place) -> list[Span]:
    first, last = (bisect_left(spans, edge, key=lambda span: span.start) for edge in place)
    return spans[first:last]


def paragraphs(lines: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each paragraph of hard-wrapped text as one line, and the number of lines that it had.

    A blank line, a heading, a list's marker or a tab within a line ends a paragraph.
    """
    held: list[str] = []
    for line in lines:
        stands_alone = not LETTER.search(line) and not line.strip()[:1].isdecimal()
        stands_alone |= line.lstrip().startswith("#") or "\t" in line.strip()
        if held and (stands_alone or MARKER.match(line)):
            yield joined(held), len(held)
            held = []
        if stands_alone:
            yield line, 1
        else:
            held.append(line)
    if held:
        yield joined(held), len(held)


def joined(lines: list[str]) -> str:
    """With a space between two lines, but for a hyphen or Chinese at the end of the first."""
    pieces = [lines[0].rstrip() if lines[1:] else lines[0]]
    for line in map(str.strip, lines[1:]):
        last = pieces[-1][-2:]
        is_hyphenated = last[-1:] in "-\xad" and last[:1].isalpha()
        pieces.append(line if is_hyphenated or CJK_CHARACTER.match(last[-1:]) else " " + line)
    return "".join(pieces)
