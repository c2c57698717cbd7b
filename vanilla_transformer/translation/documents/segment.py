"""A document's text with its inline codes, which travel through translation as numbered tags."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vanilla_transformer.text.protected import Role, find_protected

CODE = re.compile(r'</?g\d+>|<x\d+/>|<br id="\d+"/>')
READ_BY_PROGRAMS = ("address", "email", "template", "named", "unnamed")  # kinds of protected text
DEEPEST_PAIR = 100  # unclosed codes that may lie within one


class Piece(NamedTuple):
    role: Role | None  # None for text
    value: Any  # the text, or whatever the adapter needs to write the code again


class Segment:
    def __init__(self, text: str = "") -> None:
        self.pieces: list[Piece] = []
        self._partners: dict[int, int] = {}  # the place of each closing code's opening one
        self._opened: list[tuple[int, Any]] = []
        self.add_text(text)

    def add_text(self, text: str | None) -> None:
        if text:
            self.pieces.append(Piece(None, text))

    def add(self, role: Role, value: Any, name: Any = None) -> None:
        """An opening and a closing code of one `name` are a pair, unless they would cross another."""
        if role == Role.OPEN:
            self._opened.append((len(self.pieces), name))
        elif role == Role.CLOSE:
            depths = range(len(self._opened))[: -DEEPEST_PAIR - 1 : -1]
            depth = next((depth for depth in depths if self._opened[depth][1] == name), None)
            if depth is not None:
                self._partners[len(self.pieces)] = self._opened[depth][0]
                del self._opened[depth:]
        self.pieces.append(Piece(role, value))

    def add_parted(self, text: str, pattern: re.Pattern[str], role: Role) -> None:
        """What the pattern's one group matches becomes a code."""
        for place, part in enumerate(pattern.split(text)):
            if place % 2:
                self.add(role, part)
            else:
                self.add_text(part)

    def source(self) -> str:
        self._codes: dict[str, Piece | None] = {}
        openings, parts = set(self._partners.values()), []

        def code(tag: str, piece: Piece | None) -> str:
            self._codes[tag] = piece
            return tag

        def as_code(found: re.Match[str]) -> str:  # text that only looks like one
            return code(f"<x{len(self.pieces) + len(self._codes)}/>", Piece(None, found[0]))

        for place, piece in enumerate(self.pieces):
            if piece.role is None:
                parts.append(CODE.sub(as_code, piece.value))
            elif place in openings:
                parts.append(code(f"<g{place}>", piece))
            elif place in self._partners:
                parts.append(code(f"</g{self._partners[place]}>", piece))
            elif piece.role in (Role.WORD, Role.BREAK):
                parts.append(
                    code(f"<x{place}/>" if piece.role == Role.WORD else f'<br id="{place}"/>', piece)
                )
            else:
                parts.append(code(f"<g{place}>", piece) + code(f"</g{place}>", None))
        return "".join(parts)

    def pieces_of(self, translation: str) -> list[Piece]:
        """If its codes are not whole, as in a stored translation that lacks them, they follow the text."""
        tags, texts = CODE.findall(translation), CODE.split(translation)
        if sorted(tags) != sorted(self._codes) or not _are_well_nested(tags):
            tags, texts = list(self._codes), ["".join(texts), *[""] * len(self._codes)]
        pieces: list[Piece | None] = [Piece(None, texts[0])]
        for tag, text in zip(tags, texts[1:], strict=True):
            pieces += self._codes[tag], Piece(None, text)
        return [piece for piece in pieces if piece and (piece.role or piece.value)]


def written(pieces: Iterable[Piece], escape: Callable[[str], str] = str) -> str:
    """For a format whose codes are strings."""
    return "".join(piece.value if piece.role else escape(piece.value) for piece in pieces)


def escaped_prose(text: str, original: str, escape: Callable[[str], str]) -> str:
    """Addresses and a template's tags stay as the `original` has them."""
    pieces: list[str] = []
    done = 0
    for span in find_protected(text):
        if span.kind in READ_BY_PROGRAMS and (kept := text[span.start : span.end]) in original:
            pieces += escape(text[done : span.start]), kept
            done = span.end
    return "".join(pieces) + escape(text[done:])


def _are_well_nested(tags: list[str]) -> bool:
    opened = []
    for tag in tags:
        if tag.startswith("<g"):
            opened.append(tag[1:])
        elif tag.startswith("</") and (not opened or opened.pop() != tag[2:]):
            return False
    return True
