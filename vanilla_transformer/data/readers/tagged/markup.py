"""Reads XML of any size piece by piece, in flat memory."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from lxml import etree

from vanilla_transformer.data.readers.containers import (
    MAX_DOCUMENT_CHARACTERS,
    CorpusFile,
    declared_encoding,
    read_text,
)
from vanilla_transformer.errors import UserError

DECLARATION = re.compile(rb"""\A\s*<\?xml\s[^>]*encoding\s*=\s*["']([\w.:-]+)""")
XML_SPACE = "{http://www.w3.org/XML/1998/namespace}"
MAX_UNIT_TAGS = 1_000_000

# Tools export characters that XML forbids. A noncharacter takes their place, so that only their unit is lost.
FORBIDDEN = "\ufdd0"
FORBIDDEN_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
REFERENCE = re.compile(r"&#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,8}));")
UNFINISHED_REFERENCE = re.compile(r"&#?\w{0,9}\Z")


def elements(file: CorpusFile, encoding: str | None, names: Sequence[str]) -> Iterator[Any]:
    """Each whole element of these names, in any namespace. It is emptied when the next one is asked for."""
    # External entities are never loaded, and libxml2 stops internal ones that multiply. Without huge_tree,
    # it would refuse the original document that Trados embeds as one text.
    parser = etree.XMLPullParser(
        tag=[f"{{*}}{name}" for name in names],
        encoding="utf-8",
        resolve_entities="internal",
        load_dtd=False,
        no_network=True,
        huge_tree=True,
        remove_comments=True,
        remove_pis=True,
    )
    tags = characters = 0  # since the last element was let go
    try:
        for text in _allowed_text(file, encoding):
            tags, characters = tags + text.count("<"), characters + len(text)
            if tags > MAX_UNIT_TAGS or characters > MAX_DOCUMENT_CHARACTERS:
                raise UserError(
                    f"{file} goes on past the limit of {MAX_UNIT_TAGS:,} tags or "
                    f"{MAX_DOCUMENT_CHARACTERS // 10**6} MB for one unit: check that it is a corpus."
                )
            parser.feed(text.encode())
            for _, element in parser.read_events():
                yield element
                let_go(element)
                tags = characters = 0
        parser.close()
    except etree.XMLSyntaxError as error:
        raise UserError(f"{file} is not valid, self-contained XML ({error.msg}): export it again.") from error


def local_name(element: Any) -> str:
    return element.tag.rpartition("}")[2]


def inherited(element: Any, attribute: str) -> str:
    """The attribute of the element, or of the nearest one around it that has it."""
    while element is not None and attribute not in element.attrib:
        element = element.getparent()
    return "" if element is None else element.get(attribute)


def let_go(element: Any) -> None:
    element.clear()
    while (parent := element.getparent()) is not None:
        while element.getprevious() is not None:
            del parent[0]
        element = parent


def _allowed_text(file: CorpusFile, encoding: str | None) -> Iterator[str]:
    held, has_begun = "", False
    for block in read_text(file, encoding, declared_encoding(file, DECLARATION)):
        text = held + block if has_begun else block.lstrip("\ufeff \t\r\n")
        has_begun = has_begun or bool(text)
        unfinished = UNFINISHED_REFERENCE.search(text, max(0, len(text) - 12))
        text, held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        yield REFERENCE.sub(_allowed_reference, FORBIDDEN_CHARACTER.sub(FORBIDDEN, text))
    yield held


def _allowed_reference(reference: re.Match[str]) -> str:
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    is_forbidden = code > 0x10FFFF or 0xD800 <= code <= 0xDFFF or FORBIDDEN_CHARACTER.match(chr(code))
    return FORBIDDEN if is_forbidden else reference[0]
