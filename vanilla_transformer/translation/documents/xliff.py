"""XLIFF 1.2 and 2.0. A unit that has no translation yet gets one, marked for review."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from vanilla_transformer.data.readers.tagged.markup import XML_SPACE
from vanilla_transformer.text.protected import Role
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

OPENING, CLOSING = ("bpt", "bx", "sc", "sm"), ("ept", "ex", "ec", "em")
UNTRANSLATED = ("new", "needs-translation")  # such a target may hold a copy of its source
WRAPPED = re.compile(r"(?<=\S)( *\n[ \t]+)(?=[a-zß-ÿа-я])")  # a sentence goes on in an indented line


def translated(document: Document) -> bytes:
    tree = Tree(document, "XLIFF")
    if name_of(tree.root) != "xliff":
        raise document.invalid("XLIFF", f"its root is <{name_of(tree.root)}>")
    is_new = tree.root.get("version", "1").startswith("2")
    holders, attribute = (
        ([tree.root], "trgLang") if is_new else (children(tree.root, "file"), "target-language")
    )
    for holder in holders:
        if not document.check_target(holder.get(attribute)) and document.target:
            holder.set(attribute, document.target)

    gaps = [
        (unit, source, target)
        for unit in list(tree.root.iter("{*}segment" if is_new else "{*}trans-unit"))
        if _inherited(unit, "translate") != "no" and unit.get("approved") != "yes"
        for source, target in _gaps(unit)
    ]
    segments = [_segment(source) for _, source, _ in gaps]
    for (unit, _, target), segment, pieces in zip(
        gaps, segments, document.translations(segments), strict=True
    ):
        fill(target, pieces or segment.pieces)
        whole = children(unit, "target")[0]
        if whole.get(XML_SPACE + "lang") and document.target:
            whole.set(XML_SPACE + "lang", document.target)
        if is_new:
            unit.attrib.update({"state": "translated", "subState": "mt:needs-review"})
        else:
            whole.attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
    return tree.as_bytes()


def _gaps(unit: Any) -> Iterator[tuple[Any, Any]]:
    """What lacks a translation, and the element that is to hold it, which is added if need be."""
    source = next(iter(children(unit, "seg-source") or children(unit, "source")), None)
    if source is None or not (_text(source) or len(source)):
        return
    if not children(unit, "target"):
        add_after(source, unit.makeelement(source.tag.removesuffix(name_of(source)) + "target"))
    target = children(unit, "target")[0]
    is_untouched = target.get("state") in UNTRANSLATED or unit.get("state") == "initial"
    pairs = [(source, target)]
    if sentences := _sentences(source):
        if not _text(target) and not _sentences(target):
            target.text, target[:] = source.text, [copy.deepcopy(child) for child in source]
            is_untouched = True
        pairs = [
            (sentences[name], own) for name, own in _sentences(target).items() if name in sentences
        ] or pairs
    for source, target in pairs:
        is_empty = not _text(target) and (_text(source) or not len(target))
        if is_empty or (is_untouched and _text(target) == _text(source)):
            yield source, target


def _sentences(element: Any) -> dict[str, Any]:
    """Those that a translation tool has marked in a unit of 1.2. Each has a translation of its own."""
    return {mark.get("mid"): mark for mark in element.iter("{*}mrk") if mark.get("mtype") == "seg"}


def _inherited(element: Any, attribute: str) -> str | None:
    return next(filter(None, (own.get(attribute) for own in (element, *element.iterancestors()))), None)


def _segment(source: Any) -> Segment:
    if _inherited(source, XML_SPACE + "space") == "preserve":
        return segment_of(source, _role)
    return segment_of(source, _role, lambda segment, text: segment.add_parted(text, WRAPPED, Role.BREAK))


def _text(element: Any) -> str:
    return "".join(element.itertext()).strip()


def _role(code: Any) -> tuple[Role, Any] | None:
    name, kind = name_of(code), code.get("ctype") or code.get("subType")
    if name in ("g", "pc", "mrk") and code.get("mtype") != "protected" and code.get("translate") != "no":
        return None
    if name in OPENING + CLOSING:
        partner = code.get("startRef") or code.get("rid") or code.get("id")
        return Role.OPEN if name in OPENING else Role.CLOSE, partner
    return Role.BREAK if kind in ("lb", "xlf:lb") else Role.POINT if name in ("it", "cp") else Role.WORD, None
