"""What translators' tools export: TMX translation memories and gettext catalogues."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from babel.messages.pofile import PoFileError, read_po
from lxml import etree

from vanilla_transformer.data.readers.columns import (
    SAMPLE_ROWS,
    CorpusQuery,
    Pair,
    choose_columns,
    matching_columns,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import language_tag, same_language
from vanilla_transformer.text.lines import read_lines

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the formatting codes of the original document, not its text. <hi> holds text.
CODE_ELEMENTS = ["{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut"]
LINE_BREAK_CODE = re.compile(r"<br\b|\\(line|par|tab)\b", re.I)  # in HTML and RTF
BREAK = "\ufdd0"  # a noncharacter, which holds the place of such a code
FEED_CHARACTERS = 2**16
UNREAD_HEADERS = ('"POT-Creation-Date:', '"PO-Revision-Date:', '"Plural-Forms: nplurals=INTEGER')


def read_tmx(path: Path, query: CorpusQuery) -> Iterator[Pair]:
    """The units that have both languages. "en" can be en-US in one unit and en-GB in the next."""
    units = _tmx_units(path, query)
    head = list(islice(units, SAMPLE_ROWS))
    source, target = query.source, query.target
    if not source or not target:
        languages = list(dict.fromkeys(language for unit in head for language, _ in unit))
        source, target = (languages[index] for index in choose_columns(languages, [], query))

    sides: dict[tuple[str, ...], list[int]] = {}  # for each list of languages met, where the two sides are
    paired = skipped = 0
    for unit in chain(head, units):
        shape = tuple(language for language, _ in unit)
        if shape not in sides:
            sides[shape] = _tmx_sides(shape, source, target, query)
        if sides[shape]:
            paired += 1
            yield unit[sides[shape][0]][1], unit[sides[shape][1]][1]
        else:
            skipped += 1
    if skipped and not paired:
        raise query.unclear(dict.fromkeys(chain.from_iterable(sides)))
    if skipped:
        query.notes.append(
            f"{skipped} of {paired + skipped} units lack {source} or {target}, and give no pair."
        )


def _tmx_sides(languages: tuple[str, ...], source: str, target: str, query: CorpusQuery) -> list[int]:
    sources, targets = matching_columns(source, languages), matching_columns(target, languages)
    if not sources or not targets or sources == targets:
        return []
    if any(len({languages[index].casefold() for index in side}) > 1 for side in (sources, targets)):
        raise query.unclear(languages)  # "zh" for a unit in both zh-CN and zh-TW
    return [sources[0], targets[0]]


def _tmx_units(path: Path, query: CorpusQuery) -> Iterator[list[Pair]]:
    """Each unit as a list of (language, text)."""
    # External entities are never loaded, and libxml2 stops internal ones that multiply.
    parser = etree.XMLPullParser(
        tag="{*}tu", encoding="utf-8", resolve_entities="internal", load_dtd=False, no_network=True
    )
    try:
        for line in (text + "\n" for text in read_lines(path, query.encoding)):
            for start in range(0, len(line), FEED_CHARACTERS):
                parser.feed(line[start : start + FEED_CHARACTERS].encode())
                for _, unit in parser.read_events():
                    yield [
                        (variant.get(XML_LANG) or variant.get("lang", ""), _segment_text(segment))
                        for variant in unit.iterfind("{*}tuv")
                        for segment in variant.iterfind("{*}seg")
                    ]
                    while unit.getprevious() is not None:  # keeps memory flat
                        del unit.getparent()[0]
        parser.close()
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path} is not valid, self-contained XML ({error.msg}): export it again.") from error


def _segment_text(segment: Any) -> str:
    """The text without formatting codes. A line break that alone kept two words apart becomes a space."""
    for code in segment.iter("{*}ph", "{*}ut"):
        if code.get("type") == "lb" or LINE_BREAK_CODE.match(code.text or ""):
            code.tail = BREAK + (code.tail or "")
    etree.strip_elements(segment, *CODE_ELEMENTS, etree.Comment, etree.PI, with_tail=False)
    parts = filter(None, "".join(segment.itertext()).split(BREAK))
    return re.sub(rf"(?<=\S){BREAK}(?=\S)", " ", BREAK.join(parts)).replace(BREAK, "")


def read_gettext(path: Path, query: CorpusQuery) -> Iterator[Pair]:
    """Translated messages. Fuzzy ones are a tool's guess, and give no pair."""
    try:
        catalog = read_po(_po_lines(path, query), abort_invalid=True)
    except PoFileError as error:
        raise UserError(
            f"{path} is not a valid PO file ({error}): repair it, or check it with msgfmt."
        ) from error

    messages: list[Any] = [message for message in catalog if message.id]
    pairs: list[Pair] = []
    for message in messages:
        if isinstance(message.id, str):
            forms = [(message.id, message.string)]
        elif catalog.num_plurals == 1:  # Chinese has one form for any number
            forms = [(original, message.string[0]) for original in message.id]
        else:
            forms = list(zip(message.id, message.string, strict=False))
        pairs += [
            (original, translation) for original, translation in forms if translation and not message.fuzzy
        ]
    if skipped := sum(message.fuzzy or not any(message.string or "") for message in messages):
        query.notes.append(
            f"{skipped} of {len(messages)} messages are untranslated or fuzzy, and give no pair."
        )

    # A catalogue names the language of its translations only.
    language = catalog.locale_identifier or ""
    if query.languages and language_tag(language):
        fits = [same_language(name, language) for name in query.languages]
        if not any(fits):
            raise UserError(f"{path} translates into {language}: give that as --source or --target.")
        source, target = (0, 1) if fits[1] else (1, 0)
    else:
        source, target = choose_columns(["msgid", "msgstr"], pairs[:SAMPLE_ROWS], query)
    return ((pair[source], pair[target]) for pair in pairs)


def _po_lines(path: Path, query: CorpusQuery) -> Iterator[str]:
    """Babel takes any last character for the closing quote, and fails on headers that we do not need."""
    for number, line in enumerate(map(str.strip, read_lines(path, query.encoding)), start=1):
        if line and not line.startswith("#") and not line.endswith('"'):
            raise UserError(f"{path}, line {number}, is not valid PO: end it with its closing quote.")
        yield '""' if line.startswith(UNREAD_HEADERS) else line
