"""What the XML formats share: reading and writing a tree, and an element's content as a segment."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

from lxml import etree

from vanilla_transformer.data.readers.tagged.markup import DECLARATION, FORBIDDEN_CHARACTER
from vanilla_transformer.text.protected import Role
from vanilla_transformer.translation.documents.document import Document
from vanilla_transformer.translation.documents.segment import Piece, Segment

DECLARED = re.compile(r"\s*(?:<\?xml\s[^>]*>)?")
PROLOGUE = re.compile(r"(?:\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>\[]*(?:\[.*?\]\s*)?>)*+", re.S)
# An element's role, and the name that it shares with its partner. None for one whose content is text.
RoleOf = Callable[[Any], tuple[Role, Any] | None]


class Tree:
    """What comes before the root stays as it is, and so does all of a file in which nothing has changed."""

    def __init__(self, document: Document, kind: str) -> None:
        self.document, self.text = document, document.text(DECLARATION).lstrip()
        self.root = parse(DECLARED.sub("", self.text, count=1).encode(), document, kind)
        self._as_read = self._body()

    def as_bytes(self) -> bytes:
        if (body := self._body()) == self._as_read:
            return self.document.as_bytes(self.text)
        prologue, ending = PROLOGUE.match(self.text)[0], self.text[len(self.text.rstrip()) :]  # type: ignore[index]
        return self.document.as_bytes(prologue + body + ending)

    def _body(self) -> str:
        nodes = self.root, *self.root.itersiblings()
        return "\n".join(etree.tostring(node, encoding="unicode") for node in nodes)


def parse(data: bytes, document: Document, kind: str) -> Any:
    """No entity is expanded, and nothing outside the file is read."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False, huge_tree=True)
    try:
        return etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise document.invalid(kind, error.msg) from error


def name_of(node: Any) -> str:
    """Without its namespace. A comment or an entity has none."""
    return node.tag.rpartition("}")[2] if isinstance(node.tag, str) else ""


def children(element: Any, name: str) -> list[Any]:
    return [child for child in element if name_of(child) == name]


def segment_of(
    element: Any, role_of: RoleOf, add_text: Callable[[Segment, str], None] = Segment.add_text
) -> Segment:
    segment = Segment()
    for event, node in (walk := etree.iterwalk(element, ("start", "end", "comment", "pi"))):
        role = (
            role_of(node) if name_of(node) else (Role.WORD if node.tag is etree.Entity else Role.POINT, None)
        )
        if node is element:
            add_text(segment, (node.text or "") * (event == "start"))
            continue
        if role is None:
            segment.add(Role.OPEN if event == "start" else Role.CLOSE, (node, True), node)
            add_text(segment, (node.text if event == "start" else node.tail) or "")
        elif event == "start":
            walk.skip_subtree()
        else:
            segment.add(role[0], (node, False), role[1])
            add_text(segment, node.tail or "")
    return segment


def fill(element: Any, pieces: Iterable[Piece], escape: Callable[[str], str] = str) -> None:
    """Replaces the element's content. A code's value is a node, and whether it holds text."""
    element.text, element[:], parent = None, [], element
    for role, value in pieces:
        if isinstance(value, str):
            text = escape(FORBIDDEN_CHARACTER.sub(" ", value))
            if len(parent):
                parent[-1].tail = (parent[-1].tail or "") + text
            else:
                parent.text = (parent.text or "") + text
        elif not value[1]:
            parent.append(copy.deepcopy(value[0]))
            parent[-1].tail = None
        elif role == Role.OPEN:
            parent = etree.SubElement(parent, value[0].tag, value[0].attrib)
        else:
            parent = parent.getparent()


def add_after(element: Any, new: Any) -> None:
    """On a line of its own, if the element is."""
    previous = element.getprevious()
    indentation = (element.getparent().text if previous is None else previous.tail) or ""
    new.tail, element.tail = element.tail, None if indentation.strip() else indentation
    element.getparent().insert(element.getparent().index(element) + 1, new)
