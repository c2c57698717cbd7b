"""XLIFF 1.2 and 2.0. A unit that has no translation yet gets one, marked for review."""

from typing import Any

from vanilla_transformer.text.protected import Role
from vanilla_transformer.translation.documents.document import Document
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

    units = [unit for unit in tree.root.iter("{*}segment" if is_new else "{*}trans-unit") if _is_wanted(unit)]
    sources = [(children(unit, "seg-source") or children(unit, "source"))[0] for unit in units]
    segments = [segment_of(source, _role) for source in sources]
    for unit, source, segment, pieces in zip(
        units, sources, segments, document.translations(segments), strict=True
    ):
        if not children(unit, "target"):
            add_after(source, unit.makeelement(source.tag.removesuffix(name_of(source)) + "target"))
        target = children(unit, "target")[0]
        fill(target, pieces or segment.pieces)
        if is_new:
            unit.attrib.update({"state": "translated", "subState": "mt:needs-review"})
        else:
            target.attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
    return tree.as_bytes()


def _is_wanted(unit: Any) -> bool:
    allowed = next(
        (own for element in (unit, *unit.iterancestors()) if (own := element.get("translate"))), "yes"
    )
    sources, targets = children(unit, "source"), children(unit, "target")
    if (
        allowed == "no"
        or unit.get("approved") == "yes"
        or not sources
        or not (_text(sources[0]) or len(sources[0]))
    ):
        return False
    if not targets or not (
        _text(targets[0]) or any(name_of(code) != "mrk" for code in targets[0].iterdescendants())
    ):
        return True
    is_untouched = targets[0].get("state") in UNTRANSLATED or unit.get("state") == "initial"
    return is_untouched and _text(targets[0]) == _text(sources[0])


def _text(element: Any) -> str:
    return "".join(element.itertext()).strip()


def _role(code: Any) -> tuple[Role, Any] | None:
    name, kind = name_of(code), code.get("ctype") or code.get("subType")
    if name in ("g", "pc", "mrk") and code.get("mtype") != "protected" and code.get("translate") != "no":
        return None
    if name in OPENING + CLOSING:
        return Role.OPEN if name in OPENING else Role.CLOSE, code.get("startRef") or code.get(
            "rid"
        ) or code.get("id")
    return Role.BREAK if kind in ("lb", "xlf:lb") else Role.POINT if name in ("it", "cp") else Role.WORD, None
