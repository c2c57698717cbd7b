"""HTML, whole or a fragment. Text and a few attributes are replaced in place. All else stays."""

import html
import re
from collections.abc import Iterator
from html.entities import html5
from html.parser import HTMLParser
from itertools import accumulate
from typing import Any, NamedTuple

from vanilla_transformer.text.protected import BLOCK_TAGS, VERBATIM_TAGS, VOID_TAGS, Role
from vanilla_transformer.translation.documents.document import Document, Edit, edited
from vanilla_transformer.translation.documents.segment import Piece, Segment, escaped_prose, written

CHARSET = re.compile(rb"""<(?:meta\s[^>]*charset|\?xml\s[^>]*encoding)\s*=\s*["']?([\w.:-]+)""", re.I)
ATTRIBUTE = re.compile(r"""(?<=[\s"'/])([^\s"'<>/=]++)\s*=\s*("[^"]*"|'[^']*'|[^\s>]+)""")
TEXT_ATTRIBUTES = {"alt", "title", "placeholder", "aria-label", "label"}
TEXT_METAS = {"description", "og:title", "og:description", "twitter:title", "twitter:description"}
BUTTONS = {"submit", "button", "reset"}
UNTRANSLATED = {*VERBATIM_TAGS, "textarea", "rt", "rp"}
BOUNDARIES = {*BLOCK_TAGS, "button", "audio", "canvas", "iframe", "object", "video"}
# Elements that need no end tag, and those whose start ends them.
ENDED_BY = {"p": BLOCK_TAGS - {"script", "style"}, "li": {"li"}, "tr": {"tr"}, "option": {"option"}}
ENDED_BY |= dict.fromkeys(("td", "th"), {"td", "th", "tr"}) | dict.fromkeys(("dd", "dt"), {"dd", "dt"})
ROLES_BY_NAME = {"br": Role.BREAK} | dict.fromkeys(("wbr", "rt", "rp"), Role.POINT)
ROLES_BY_KIND = {"open": Role.OPEN, "close": Role.CLOSE, "other": Role.POINT}
ENTITY = re.compile(r"&(#?\w{1,32}+)(;|(?!=))")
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
        _edit(run[0].start, run[-1].end, pieces, original)
        for run, pieces in zip(runs, document.translations(segments), strict=True)
        if pieces
    ]
    text = edited(original, edits)
    return edited(text, _attribute_edits(text, document, bool(edits)))


def _edit(start: int, end: int, pieces: list[Piece], original: str) -> Edit:
    old = SPACE.sub(" ", original[start:end])
    return start, end, written(pieces, lambda text: escaped_prose(text, old, _escaped))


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
    found = zip(starts, [*starts[1:], len(text)], scanner.found, strict=False)
    return _with_kept_elements(Token(start, end, *rest) for start, end, (_, *rest) in found)


def _with_kept_elements(found: Iterator[Token]) -> list[Token]:
    tokens: list[Token] = []
    opened: list[str] = []  # the element that is being kept, and those within it
    for token in found:
        if opened and _ends_unclosed(opened, token):
            opened = []
        if opened:
            tokens[-1] = tokens[-1]._replace(end=token.end)
            if token.kind == "open":
                opened.append(token.name)
            elif token.kind == "close" and token.name in opened:
                while opened.pop() != token.name:
                    pass
        elif token.kind == "open" and (token.name in UNTRANSLATED or _says_no(token)):
            opened = [token.name]
            tokens.append(token._replace(kind="kept"))
        else:
            tokens.append(token)
    return tokens


def _ends_unclosed(opened: list[str], token: Token) -> bool:
    """The block around it ends, or the next of its kind begins."""
    if token.kind == "close":
        is_stray = token.name == "p" and opened[0] in BLOCK_TAGS  # a paragraph holds no block
        return token.name in BLOCK_TAGS and token.name not in opened and not is_stray
    return token.kind == "open" and not opened[1:] and token.name in ENDED_BY.get(opened[0], ())


def _says_no(tag: Token) -> bool:
    classes = (tag.attributes.get("class") or "").split()
    return tag.attributes.get("translate") == "no" or "notranslate" in classes


def _runs(tokens: list[Token], text: str) -> Iterator[list[Token]]:
    """Text with its inline tags, between two blocks."""
    run: list[Token] = []
    for token in [*tokens, Token(0, 0, "void", "hr")]:
        if token.name in BOUNDARIES or _is_next_item(run, token, text):
            if any(own.kind == "text" and text[own.start : own.end].strip() for own in run):
                yield _trimmed(run, text)
            run = []
        if token.name not in BOUNDARIES:
            run.append(token)


def _is_next_item(run: list[Token], token: Token, text: str) -> bool:
    """As in a menu: a link follows a link, or a capital follows another element's text with no space."""
    last = next((own for own in reversed(run[-2:]) if text[own.start : own.end].strip()), None)
    if not last or (last.kind, token.kind) != ("close", "open"):
        return False
    would_join = (
        last is run[-1] and text[last.start - 1].islower() and text[token.end : token.end + 1].isupper()
    )
    return would_join or last.name == token.name == "a"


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
            segment.add_text(readable(raw))
        else:
            role = ROLES_BY_NAME.get(token.name) or ROLES_BY_KIND.get(token.kind, Role.WORD)
            segment.add(role, raw, token.name)
    return segment


def readable(raw: str) -> str:
    """Entities for letters and apostrophes are parts of words. Others are kept like placeholders."""

    def character(entity: re.Match[str]) -> str:
        if not entity[2] and entity[1] not in html5:  # only a few, such as &copy, need no semicolon
            return entity[0]
        meaning = html.unescape(entity[0])
        return meaning if meaning.isalpha() or meaning in "'’" else f"&{entity[1]};"

    return ENTITY.sub(character, SPACE.sub(" ", raw))


def _escaped(text: str) -> str:
    return re.sub(r"&(?!#?\w{1,32};)", "&amp;", text).replace("<", "&lt;").replace(">", "&gt;")


def _attribute_edits(text: str, document: Document, has_changed: bool) -> Iterator[Edit]:
    places = []
    for tag in _tokens(text, document):
        if tag.attributes is None or _says_no(tag):
            continue
        names = _text_attributes(tag)
        end = text.index(">", tag.start) if tag.kind == "kept" else tag.end
        for found in ATTRIBUTE.finditer(text, tag.start, end):
            name = found[1].lower()
            if name in names:
                places.append(found)
            elif tag.name == "html" and name in ("lang", "xml:lang") and has_changed and document.target:
                yield *found.span(2), f'"{document.target}"'
    values = [readable(found[2][1:-1] if found[2][0] in "\"'" else found[2]) for found in places]
    for found, value, translation in zip(places, values, document.translate(values), strict=True):
        if translation != value:
            yield *found.span(2), _quoted(translation, value)


def _text_attributes(tag: Token) -> set[str]:
    kinds = {(tag.attributes.get(name) or "").lower() for name in ("name", "property")}
    if tag.name == "meta" and kinds & TEXT_METAS:
        return {"content"}
    is_button = tag.name == "input" and (tag.attributes.get("type") or "").lower() in BUTTONS
    return TEXT_ATTRIBUTES | {"value"} if is_button else TEXT_ATTRIBUTES


def _quoted(value: str, original: str) -> str:
    quote = "'" if '"' in original else '"'
    escaped = escaped_prose(value, original, lambda text: _escaped(text).replace(quote, html.escape(quote)))
    return quote + escaped + quote
