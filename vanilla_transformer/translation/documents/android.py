"""Android's string resources, with the plural forms of the target language."""

import copy
import re
from typing import Any

import babel
from lxml import etree

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.protected import Role, find_protected
from vanilla_transformer.translation.documents.document import Document
from vanilla_transformer.translation.documents.segment import Piece, Segment
from vanilla_transformer.translation.documents.xml_trees import (
    Tree,
    add_after,
    children,
    fill,
    name_of,
    segment_of,
)

QUANTITIES = ("zero", "one", "two", "few", "many", "other")
REFERENCE = re.compile(r"\s*[@?][\w:/.+*-]+\s*")
SYNTAX = re.compile(r'\\u[\da-fA-F]{4}|\\.|"|[ \t\n\r]+', re.S)
QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"', re.S)
BLANKS = " \t\n\r"
ESCAPES = {"\\": r"\\", "'": r"\'", '"': r"\"", "\n": r"\n", "\t": r"\t"}


def translated(document: Document) -> bytes:
    tree = Tree(document, "XML")
    if name_of(tree.root) != "resources":
        raise UserError(
            f"{document.name} is XML with the root <{name_of(tree.root)}>, which cannot be translated: "
            "of XML, only Android's <resources> and XLIFF (--format xliff) can."
        )
    strings = []
    for resource in tree.root:
        name = name_of(resource)
        if not name or resource.get("translatable") == "false":
            continue
        if name == "plurals":
            _give_quantities(resource, document.target)
        if name in ("plurals", "string-array"):
            strings += children(resource, "item")
        elif name == "string" or (name, resource.get("type")) == ("item", "string"):
            strings.append(resource)
    strings = [string for string in strings if len(string) or not REFERENCE.fullmatch(string.text or "")]
    segments = [segment_of(_trimmed(string), _role, _add_text) for string in strings]
    for string, pieces in zip(strings, document.translations(segments), strict=True):
        if pieces:
            _write(string, pieces)
    return tree.as_bytes()


def _trimmed(string: Any) -> Any:
    """A copy without the white space at its ends, which Android drops."""
    string = copy.deepcopy(string)
    string.text = (string.text or "").lstrip(BLANKS)
    if len(string):
        string[-1].tail = (string[-1].tail or "").rstrip(BLANKS)
    else:
        string.text = string.text.rstrip(BLANKS)
    return string


def _write(string: Any, pieces: list[Piece]) -> None:
    is_cdata = not len(string) and b"<![CDATA[" in etree.tostring(string, with_tail=False)
    is_quoted = not len(string) and QUOTED.fullmatch(string.text.strip(BLANKS))
    fill(string, pieces, lambda text: text.translate(str.maketrans(ESCAPES)))
    text = string.text or ""
    if is_quoted:
        text = f'"{text}"'
    else:  # a space at an end is meant, and @ or ? at the start is no reference
        text = re.sub(r"^(?=[@?])", r"\\", re.sub("^ " if len(string) else "^ | $", r"\\u0020", text))
    if len(string):
        string[-1].tail = re.sub(" $", r"\\u0020", string[-1].tail or "")
    string.text = etree.CDATA(text) if is_cdata and "]]>" not in text else text


def _give_quantities(plurals: Any, language: str | None) -> None:
    """Forms that the language has and the file lacks start from "other"."""
    items = {item.get("quantity"): item for item in children(plurals, "item")}
    try:
        rule = babel.Locale.parse(language, sep="-").plural_form
    except TypeError, ValueError, babel.UnknownLocaleError:
        return
    if (other := items.get("other")) is None:
        return

    def placeholders(item: Any) -> int:
        return len(find_protected("".join(item.itertext())))

    wanted = [name for name in QUANTITIES if name in {*rule.tags, "other"}]
    for quantity, item in list(items.items()):
        # "One file" cannot serve for 21.
        is_unfit = quantity == "one" and rule(21) == "one" and placeholders(item) < placeholders(other)
        if is_unfit or quantity not in wanted:
            plurals.remove(items.pop(quantity))
    # Each new form follows "other", which then takes its quantity. So "other" stays the last.
    for quantity in wanted:
        if quantity not in items:
            add_after(other, new := copy.deepcopy(other))
            other.set("quantity", quantity)
            other = new


def _role(element: Any) -> tuple[Role, Any] | None:
    name = name_of(element)
    return (Role.WORD, None) if name == "g" else (Role.BREAK, None) if name == "br" else None


def _add_text(segment: Segment, text: str) -> None:
    """As Android reads it: a bare quote is syntax, and white space outside quotes is one space."""
    is_quoted = QUOTED.fullmatch(text)

    def meaning(found: re.Match[str]) -> str:
        if found[0][0] != "\\":
            return "" if found[0] == '"' else found[0] if is_quoted else " "
        return (
            chr(int(found[0][2:], 16))
            if len(found[0]) == 6
            else {"n": "\n", "t": "\t"}.get(found[0][1], found[0][1])
        )

    # An emoji is written as two escapes.
    segment.add_text(SYNTAX.sub(meaning, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
