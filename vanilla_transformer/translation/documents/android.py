"""Android's string resources, with the plural forms of the target language."""

import copy
import re
from typing import Any

import babel
from lxml import etree

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.protected import Role, find_protected
from vanilla_transformer.translation.documents.document import Document
from vanilla_transformer.translation.documents.segment import Segment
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
SYNTAX = re.compile(r'\\u[\da-fA-F]{4}|\\.|"|\s+', re.S)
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
        if name and resource.get("translatable") != "false":
            if name == "plurals":
                _give_quantities(resource, document.target)
            strings += {"string": [resource]}.get(
                name, children(resource, "item") * (name in ("plurals", "string-array"))
            )
    strings = [string for string in strings if len(string) or not REFERENCE.fullmatch(string.text or "")]
    segments = [segment_of(string, _role, _add_text) for string in strings]
    for string, pieces in zip(strings, document.translations(segments), strict=True):
        if pieces:
            is_cdata = not len(string) and b"<![CDATA[" in etree.tostring(string, with_tail=False)
            is_quoted = re.fullmatch(r'\s*"[^"]*"\s*', string.text or "") and not len(string)
            fill(string, pieces, lambda text: text.translate(str.maketrans(ESCAPES)))
            text = re.sub(r"^([@?])", r"\\\1", string.text or "")
            text = f'"{text.strip(" ") if text != string.text else text}"' if is_quoted else text
            string.text = etree.CDATA(text) if is_cdata and "]]>" not in text else text
    return tree.as_bytes()


def _give_quantities(plurals: Any, language: str | None) -> None:
    """Forms that the language has and the file lacks start from "other"."""
    items = {item.get("quantity"): item for item in children(plurals, "item")}
    try:
        rule = babel.Locale.parse(language, sep="-").plural_form
    except (TypeError, ValueError, babel.UnknownLocaleError):
        return
    if (other := items.get("other")) is None:
        return

    def placeholders(item: Any) -> int:
        return len(find_protected("".join(item.itertext())))

    if "one" in items and rule(21) == "one" and placeholders(items["one"]) < placeholders(other):
        items["one"] = other  # "One file" cannot serve for 21
    last = children(plurals, "item")[-1]
    for quantity in (name for name in QUANTITIES if name in {*rule.tags, "other"}):
        new = copy.deepcopy(items.get(quantity, other))
        new.set("quantity", quantity)
        add_after(last, new)
        last = new
    for item in children(plurals, "item")[: len(items)]:
        plurals.remove(item)


def _role(element: Any) -> tuple[Role, Any] | None:
    name = name_of(element)
    return (Role.WORD, None) if name == "g" else (Role.BREAK, None) if name == "br" else None


def _add_text(segment: Segment, text: str) -> None:
    """As Android reads it: a bare quote is syntax, and a run of white space is one space."""

    def meaning(found: re.Match[str]) -> str:
        if found[0][0] != "\\":
            return "" if found[0] == '"' else " "
        return (
            chr(int(found[0][2:], 16))
            if len(found[0]) == 6
            else {"n": "\n", "t": "\t"}.get(found[0][1], found[0][1])
        )

    # An emoji is written as two escapes.
    segment.add_text(SYNTAX.sub(meaning, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
