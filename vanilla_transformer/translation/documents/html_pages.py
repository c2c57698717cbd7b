"""HTML, whole or a fragment. Text and a few attributes are replaced in place. All else stays."""

import html
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import accumulate
from typing import Any, NamedTuple

from vanilla_transformer.text.protected import BLOCK_TAGS, VERBATIM_TAGS, VOID_TAGS, Role
from vanilla_transformer.translation.documents.document import Document, Edit, edited
from vanilla_transformer.translation.documents.segment import Segment, written

CHARSET = re.compile(rb"""<(?:meta\s[^>]*charset|\?xml\s[^>]*encoding)\s*=\s*["']?([\w.:-]+)""", re.I)
ATTRIBUTE = re.compile(r"""([^\s"'<>/=]+)\s*=\s*("[^"]*"|'[^']*'|[^\s>]+)""")
TEXT_ATTRIBUTES = {"alt", "title", "placeholder", "aria-label", "label"}
TEXT_METAS = {"description", "og:title", "og:description", "twitter:title", "twitter:description"}
UNTRANSLATED = {*VERBATIM_TAGS, "textarea"}
BOUNDARIES = {*BLOCK_TAGS, "button"}
ENTITY = re.compile(r"&#?\w{1,32};")
SPACE = re.compile(r"[ \t\n\f\r]+")


class Token(NamedTuple):
    start: int
    end: int
    kind: str  # "open", "close", "void", "text", "other", or "kept" for a whole element that is no prose
    name: str = ""
    attributes: Any = None


def translated(document: Document) -> bytes:
    return document.as_bytes(translated_markup(document.text(CHARSET), document))


def translated_markup(original: str, document: Document) -> str:
    tokens = _tokens(original, document)
    runs = list(_runs(tokens, original))
    segments = [_segment(run, original) for run in runs]
    edits = [
        (run[0].start, run[-1].end, written(pieces, _escaped))
        for run, pieces in zip(runs, document.translations(segments), strict=True)
        if pieces
    ]
    text = edited(original, edits)
    return edited(text, _attribute_edits(text, document, bool(edits)))


class _Scanner(HTMLParser):
    """Notes where each token begins."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple] = []

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self.found.append((self.getpos(), "void" if tag in VOID_TAGS else "open", tag, dict(attrs)))

    def handle_startendtag(self, tag: str, attrs: Any) -> None:
        self.found.append((self.getpos(), "void", tag, dict(attrs)))

    def handle_endtag(self, tag: str) -> None:
        self.found.append((self.getpos(), "close", tag))

    def handle_data(self, data: str) -> None:
        if not self.found or self.found[-1][1] != "text":
            self.found.append((self.getpos(), "text"))

    def handle_comment(self, data: str) -> None:
        self.found.append((self.getpos(), "other"))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def _tokens(text: str, document: Document) -> list[Token]:
    scanner = _Scanner()
    try:
        scanner.feed(text)
        scanner.close()
    except AssertionError as error:  # its way to refuse a broken <![
        raise document.invalid("HTML", error) from error
    lines = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
    starts = [lines[line - 1] + column for (line, column), *_ in scanner.found]
    tokens: list[Token] = []
    depth = 0  # within an element that is kept, of those with its name
    for start, end, (_, *rest) in zip(starts, [*starts[1:], len(text)], scanner.found, strict=False):
        token = Token(start, end, *rest)
        if depth:
            depth += {"open": 1, "close": -1}.get(token.kind, 0) * (token.name == tokens[-1].name)
            tokens[-1] = tokens[-1]._replace(end=end)
        elif token.kind == "open" and (token.name in UNTRANSLATED or _says_no(token)):
            depth = 1
            tokens.append(token._replace(kind="kept"))
        else:
            tokens.append(token)
    return tokens


def _says_no(tag: Token) -> bool:
    classes = (tag.attributes.get("class") or "").split()
    return tag.attributes.get("translate") == "no" or "notranslate" in classes


def _runs(tokens: list[Token], text: str) -> Iterator[list[Token]]:
    """Text with its inline tags, between two blocks. Links that follow each other, as in a menu, part it."""
    run: list[Token] = []
    for token in [*tokens, Token(0, 0, "void", "hr")]:
        last = next((own for own in reversed(run[-2:]) if text[own.start : own.end].strip()), None)
        is_next_link = (
            (token.kind, token.name) == ("open", "a") and last and (last.kind, last.name) == ("close", "a")
        )
        if token.name in BOUNDARIES or is_next_link:
            texts = [own for own in run if own.kind == "text" and text[own.start : own.end].strip()]
            if texts:
                yield _trimmed(run, text)
            run = []
        if token.name not in BOUNDARIES:
            run.append(token)


def _trimmed(run: list[Token], text: str) -> list[Token]:
    """Without the indentation around it."""
    whole = text[run[0].start : run[-1].end]
    start, end = run[-1].end - len(whole.lstrip()), run[0].start + len(whole.rstrip())
    return [
        token._replace(start=max(token.start, start), end=min(token.end, end))
        for token in run
        if token.end > start and token.start < end
    ]


def _segment(run: list[Token], text: str) -> Segment:
    segment = Segment()
    for token in run:
        raw = text[token.start : token.end]
        if token.kind == "text":
            segment.add_text(_readable(raw))
        else:
            roles = {"open": Role.OPEN, "close": Role.CLOSE, "other": Role.POINT}
            segment.add(
                {"br": Role.BREAK, "wbr": Role.POINT}.get(token.name) or roles.get(token.kind, Role.WORD),
                raw,
                token.name,
            )
    return segment


def _readable(raw: str) -> str:
    """Entities for letters and apostrophes are parts of words. Others are kept like placeholders."""

    def character(entity: re.Match[str]) -> str:
        meaning = html.unescape(entity[0])
        return meaning if meaning.isalpha() or meaning in "'’" else entity[0]

    return ENTITY.sub(character, SPACE.sub(" ", raw))


def _escaped(text: str) -> str:
    return re.sub(r"&(?!#?\w{1,32};)", "&amp;", text).replace("<", "&lt;").replace(">", "&gt;")


def _attribute_edits(text: str, document: Document, has_changed: bool) -> Iterator[Edit]:
    places = []
    for tag in _tokens(text, document):
        if tag.kind not in ("open", "void") or _says_no(tag):
            continue
        names, values = set(TEXT_ATTRIBUTES), tag.attributes
        names |= (
            {"content"}
            if tag.name == "meta" and {values.get("name"), values.get("property")} & TEXT_METAS
            else set()
        )
        names |= (
            {"value"}
            if tag.name == "input" and values.get("type") in ("submit", "button", "reset")
            else set()
        )
        for found in ATTRIBUTE.finditer(text, tag.start, tag.end):
            if found[1].lower() in names:
                places.append(found)
            elif (
                tag.name == "html"
                and found[1].lower() in ("lang", "xml:lang")
                and has_changed
                and document.target
            ):
                yield *found.span(2), f'"{document.target}"'
    values = [_readable(found[2][1:-1] if found[2][0] in "\"'" else found[2]) for found in places]
    for found, value, translation in zip(places, values, document.translate(values), strict=True):
        if translation != value:
            yield *found.span(2), '"' + _escaped(translation).replace('"', "&quot;") + '"'
