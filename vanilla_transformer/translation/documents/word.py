"""Word's DOCX. Formatting follows its words, and parts without text are copied as they are."""

import copy
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lxml import etree

from vanilla_transformer.data.readers.containers import check_zip
from vanilla_transformer.data.readers.tagged.markup import FORBIDDEN_CHARACTER, XML_SPACE
from vanilla_transformer.text.protected import Role
from vanilla_transformer.translation.documents.document import Document
from vanilla_transformer.translation.documents.segment import Piece, Segment
from vanilla_transformer.translation.documents.xml_trees import children, name_of, parse

TEXT_PART = re.compile(r"word/(document|header|footer|footnotes|endnotes|comments)\d*\.xml")
CONTAINERS = "hyperlink ins moveTo smartTag sdt sdtContent fldSimple customXml dir bdo".split()
AS_TEXT = {"tab": "\t", "noBreakHyphen": "-", "softHyphen": ""}
ROLES = dict.fromkeys(("drawing", "pict", "object", "sym", "oMath", "ruby"), Role.WORD) | dict.fromkeys(
    ("br", "cr"), Role.BREAK
)
UNSEEN = ("proofErr", "lastRenderedPageBreak")  # Word makes them anew


def translated(document: Document) -> bytes:
    try:
        archive = zipfile.ZipFile(io.BytesIO(document.data))
        check_zip(document.name, archive)  # type: ignore[arg-type]
        parts = {member: archive.read(member) for member in archive.infolist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise document.invalid("DOCX", error) from error
    roots = {
        member: parse(data, document, "DOCX")
        for member, data in parts.items()
        if TEXT_PART.fullmatch(member.filename)
    }
    if not roots:
        raise document.invalid("DOCX", "it has no word/document.xml")
    paragraphs = [
        (member, Paragraph(element))
        for member, root in roots.items()
        for element in root.iter(f"{{{root.nsmap.get(root.prefix)}}}p")
    ]
    translations = document.translations([paragraph.segment for _, paragraph in paragraphs])
    changed = set()
    for (member, paragraph), pieces in zip(paragraphs, translations, strict=True):
        if pieces:
            paragraph.write(pieces)
            changed.add(member)
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as result:
        for member, data in parts.items():
            if member in changed:
                data = etree.tostring(roots[member], xml_declaration=True, encoding="UTF-8", standalone=True)
            result.writestr(member, data)
    return output.getvalue() if changed else document.data


class Paragraph:
    """A code's value is ("format", properties), ("container", element), or an element with its run's format.

    Word cuts runs anywhere, even within a word, so those of one format are joined.
    The commonest format needs no code.
    """

    def __init__(self, element: Any) -> None:
        self.element, self.segment = element, Segment()
        self.namespace = element.tag.removesuffix("p")
        items = list(self._items(element))
        self.formats = {_key(format): format for role, _, format in items if role is None}
        sizes = Counter[bytes]()
        for role, value, format in items:
            if role is None:
                sizes[_key(format)] += len(value)
        self.usual = max(self.formats, key=sizes.__getitem__, default=b"")
        for key, group in groupby(items, lambda item: _key(item[2]) if item[0] is None else None):
            if key is None:
                for role, value, name in group:
                    self.segment.add(role, value, name)
                continue
            if key != self.usual:
                self.segment.add(Role.OPEN, ("format", key), key)
            self.segment.add_text("".join(text for _, text, _ in group))
            if key != self.usual:
                self.segment.add(Role.CLOSE, ("format", self.usual), key)

    def _items(self, parent: Any) -> Iterator[tuple[Any, Any, Any]]:
        """(None, text, its run's properties), or a code's role, value and name."""
        for child in parent:
            name = name_of(child)
            if name in CONTAINERS:
                yield Role.OPEN, ("container", child), child
                yield from self._items(child)
                yield Role.CLOSE, ("container", None), child
            elif name == "r":
                yield from self._run_items(child)
            elif name not in UNSEEN and not name.endswith("Pr"):
                yield ROLES.get(name, Role.POINT), ("element", child), None

    def _run_items(self, run: Any) -> Iterator[tuple[Any, Any, Any]]:
        format = next(iter(children(run, "rPr")), None)
        for child in run:
            name = name_of(child)
            if name == "t" or name in AS_TEXT:
                yield None, AS_TEXT.get(name, (child.text or "").replace("\n", " ")), format
            elif name not in (*UNSEEN, "rPr"):
                edge = child.get(self.namespace + "fldCharType")
                role = {"begin": Role.OPEN, "end": Role.CLOSE}.get(edge) or ROLES.get(name, Role.POINT)
                yield role, ("in a run", child, format), "field"

    def write(self, pieces: list[Piece]) -> None:
        """Elements are moved, not copied, as a text box among them has paragraphs of its own."""
        parent, format = _emptied(self.element), self.formats.get(self.usual)
        for role, value in pieces:
            if role is None:
                run = self._new_run(parent, format)
                for text in filter(None, re.split("(\t)", value)):
                    child = etree.SubElement(run, self.namespace + ("tab" if text == "\t" else "t"))
                    if text != "\t":
                        child.text, child.attrib[XML_SPACE + "space"] = (
                            FORBIDDEN_CHARACTER.sub(" ", text),
                            "preserve",
                        )
            elif value[0] == "format":
                format = self.formats.get(value[1])
            elif value[0] == "in a run":
                self._new_run(parent, value[2]).append(value[1])
            elif value[1] is None:
                parent = parent.getparent()
            else:
                parent.append(value[1])
                parent = _emptied(value[1]) if value[0] == "container" else parent

    def _new_run(self, parent: Any, format: Any) -> Any:
        run = etree.SubElement(parent, self.namespace + "r")
        run.extend([] if format is None else [copy.deepcopy(format)])
        return run


def _emptied(element: Any) -> Any:
    """Of all but its properties."""
    element[:] = [child for child in element if name_of(child).endswith("Pr")]
    return element


def _key(format: Any) -> bytes:
    """What a reader sees of a run's properties."""
    seen = []
    for node in format.iterdescendants() if format is not None else ():
        values = sorted(item for item in node.attrib.items() if not item[0].endswith("}hint"))
        if name_of(node) not in ("lang", "noProof") and (values or name_of(node) != "rFonts"):
            seen.append((node.tag, values))
    return repr(seen).encode()
