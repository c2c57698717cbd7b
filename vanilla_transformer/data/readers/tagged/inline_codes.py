"""The text of a TMX or XLIFF segment. Formatting goes, placeholders stay, and words stay apart."""

import html
import re
from collections.abc import Iterator
from typing import Any

from vanilla_transformer.data.readers.tagged.markup import FORBIDDEN, local_name

STANDALONE_CODES = {"ph", "ut", "x"}
PAIRED_CODES = {"bpt", "ept", "it", "bx", "ex", "sc", "ec"}  # others, such as <g> and <hi>, hold text

# Noncharacters mark where codes were, until the text around them is known.
BREAK, GAP, OPEN, CLOSE = "\ufdd1\ufdd2\ufdd3\ufdd4"

# A code holds what the original document had in its place: HTML, RTF, a tool's own tag, or a placeholder.
MARKUP = re.compile(r"\s*(<[^<>]*>|<[/\w].*>\s*\Z|\{?\\[a-z*]|\}\s*\Z)", re.S)
LINE_BREAK = re.compile(r"</?(\w+:)?(br|p|div|li|t[dhr]|tab|line-break)\b|\\(line|par|tab|[nrt])\b", re.I)
OPTIONAL_HYPHENS = ("-", "\xad", "\\-")
MEMOQ_VALUE = re.compile(r'<mq:(?:ch|rxt)\b[^>]*?\bval="([^"]*)"')
OMEGAT_TAG = re.compile(r"</?(?!h[1-6]>)(br|[a-z])(\d+)(/?)>")  # written into the text: <g0>, </g0>, <x1/>

MARKS = re.compile(f"( ?)([{BREAK}{GAP}]+)( ?)")
SPACED_LETTER = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]")

# A code that says nothing about itself becomes a numbered placeholder. It may be all that parts two words.
NUMBERED = re.compile(f"({OPEN}[^{CLOSE}]*{CLOSE})+")


def segment_text(segment: Any, originals: dict[str, str] | None = None) -> str:
    """`originals` are the codes that XLIFF 2 keeps apart from the text, by their ids."""
    if not len(segment) and "<" not in (segment.text or ""):
        return segment.text or ""
    text = "".join(_pieces(segment, originals or {}))
    return MARKS.sub(_spacing, NUMBERED.sub(_placeholders, text))


def _pieces(element: Any, originals: dict[str, str]) -> Iterator[str]:
    yield OMEGAT_TAG.sub(_omegat_code, element.text or "")
    for child in element:
        name = local_name(child)
        if name in STANDALONE_CODES:
            yield _standalone_code(child, originals)
        elif name in PAIRED_CODES:
            yield BREAK if LINE_BREAK.match(child.text or "") else ""
        elif name == "cp":  # XLIFF 2's spelling of a character that XML forbids
            yield FORBIDDEN
        elif child.get("mtype") != "x-sdl-deleted":  # a tracked change
            yield from _pieces(child, originals)
        yield OMEGAT_TAG.sub(_omegat_code, child.tail or "")


def _standalone_code(code: Any, originals: dict[str, str]) -> str:
    kind = code.get("ctype") or code.get("subType") or code.get("type") or ""
    if kind.removeprefix("xlf:") in ("lb", "pb", "x-br", "x-tab"):
        return BREAK
    stand_ins = (code.get(name) for name in ("equiv-text", "equiv", "disp"))
    original = code.text or originals.get(code.get("dataRef")) or next(filter(None, stand_ins), "")
    if not original:
        return (
            GAP
            if kind in ("image", "fmt", "fnote")
            else f"{OPEN}{code.get('id') or code.get('x') or 0}{CLOSE}"
        )
    if value := MEMOQ_VALUE.match(original):
        original = html.unescape(value[1])
    if original.startswith("&") and original.endswith(";"):
        original = html.unescape(original)
    if original in OPTIONAL_HYPHENS:
        return ""
    if LINE_BREAK.match(original) or not original.strip(" \t\r\n\u2028"):
        return BREAK
    return GAP if MARKUP.match(original) else original


def _omegat_code(tag: re.Match[str]) -> str:
    if tag[1] == "br":
        return BREAK
    return f"{OPEN}{tag[2]}{CLOSE}" if tag[3] else ""


def _placeholders(codes: re.Match[str]) -> str:
    text = codes[0].replace(OPEN, "{").replace(CLOSE, "}")
    return f" {text} " if _is_between_words(*_neighbours(codes)) else text


def _spacing(marks: re.Match[str]) -> str:
    """One space where codes alone kept two words apart, or where they stood between two spaces."""
    before, after = _neighbours(marks)
    if not before.strip() or not after.strip():
        return ""
    return " " if marks[1] or marks[3] or BREAK in marks[2] or _is_between_words(before, after) else ""


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    return match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]


def _is_between_words(before: str, after: str) -> bool:
    return bool(SPACED_LETTER.match(after) and (SPACED_LETTER.match(before) or before in set(".,;:!?")))
