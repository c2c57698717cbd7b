"""XML that holds both languages: TMX memories, XLIFF files and WMT's test sets."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from vanilla_transformer.data.readers.columns import (
    SAMPLE_ROWS,
    CorpusQuery,
    Pair,
    choose_columns,
    matching_columns,
)
from vanilla_transformer.data.readers.containers import CorpusFile
from vanilla_transformer.data.readers.tagged.inline_codes import segment_text
from vanilla_transformer.data.readers.tagged.markup import (
    FORBIDDEN,
    XML_SPACE,
    elements,
    inherited,
    local_name,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import parse_language, same_language

Unit = list[tuple[str, str]]  # one text in its languages: (language, text)

ROLES = ("source", "target")
UNTRANSLATED_STATES = {"new", "needs-translation"}


def read_xml(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    """The units that have both languages. "en" can be en-US in one unit and en-GB in the next."""
    units = (
        unit
        for element in elements(file, query.encoding, list(UNIT_READERS))
        for unit in UNIT_READERS[local_name(element)](element, query)
    )
    head = list(islice(units, SAMPLE_ROWS))
    if not head:
        raise UserError(
            f"{file} holds no sentence pairs as TMX, XLIFF or WMT's XML: check that it is the right corpus, "
            "or give the common prefix of two files that hold one language each."
        )
    source, target = query.source, query.target
    languages = list(dict.fromkeys(language for unit in head for language, _ in unit))
    if not source or not target or languages == list(ROLES):
        sample = [[text for _, text in unit] for unit in head]
        source, target = (languages[index] for index in choose_columns(languages, sample, query))

    sides: dict[tuple[str, ...], list[int]] = {}  # for each list of languages met, where the two sides are
    skipped: Counter[str] = Counter()
    total = 0
    for unit in chain(head, units):
        total += 1
        shape = tuple(language for language, _ in unit)
        if shape not in sides:
            sides[shape] = _sides(shape, source, target, query)
        texts = [unit[side][1] for side in sides[shape]]
        if not texts or not all(map(str.strip, texts)):
            skipped[f"lack {source} or {target}"] += 1
        elif FORBIDDEN in texts[0] or FORBIDDEN in texts[1]:
            skipped["hold a control character"] += 1
        else:
            yield texts[0], texts[1]
    if not any(sides.values()):
        raise query.unclear(dict.fromkeys(chain.from_iterable(sides)))
    query.notes.extend(
        f"{count} of {total} units {cause}, and give no pair." for cause, count in skipped.items()
    )


def _sides(languages: tuple[str, ...], source: str, target: str, query: CorpusQuery) -> list[int]:
    sources, targets = matching_columns(source, languages), matching_columns(target, languages)
    if not sources or not targets or sources == targets:
        return []
    if any(len({languages[index].casefold() for index in side}) > 1 for side in (sources, targets)):
        raise query.unclear(languages)  # "zh" for a unit in both zh-CN and zh-TW
    return [sources[0], targets[0]]


def _tmx_units(unit: Any, query: CorpusQuery) -> Iterator[Unit]:
    yield [
        (variant.get(XML_SPACE + "lang") or variant.get("lang", ""), segment_text(segment))
        for variant in unit.iterfind("{*}tuv")
        for segment in variant.iterfind("{*}seg")
    ]


def _xliff_1_units(unit: Any, query: CorpusQuery) -> Iterator[Unit]:
    source, target = unit.find("{*}source"), unit.find("{*}target")
    if source is None or inherited(unit, "translate") == "no":
        return
    if target is not None and target.get("state") in UNTRANSLATED_STATES:
        target = None
    stated = [inherited(unit, f"{role}-language") for role in ROLES]
    if target is not None:
        stated[1] = target.get(XML_SPACE + "lang") or stated[1]
    # Trados and others mark the sentences of a paragraph, on both sides.
    sources, targets = _marked_segments(unit.find("{*}seg-source")), _marked_segments(target)
    pairs = (
        [(sources[key], targets.get(key)) for key in sources] if sources and targets else [(source, target)]
    )
    for pair in pairs:
        yield list(zip(_labels(stated, query), [_xliff_text(side, {}) for side in pair], strict=True))


def _marked_segments(side: Any) -> dict[str, Any]:
    return (
        {} if side is None else {mark.get("mid"): mark for mark in side.iterfind(".//{*}mrk[@mtype='seg']")}
    )


def _xliff_2_units(unit: Any, query: CorpusQuery) -> Iterator[Unit]:
    if inherited(unit, "translate") == "no":
        return
    labels = _labels([inherited(unit, "srcLang"), inherited(unit, "trgLang")], query)
    originals = {data.get("id"): data.text or "" for data in unit.iterfind("{*}originalData/{*}data")}
    for segment in unit.iterfind("{*}segment"):
        source, target = (_xliff_text(segment.find("{*}" + role), originals) for role in ROLES)
        is_untranslated = segment.get("state") == "initial" and target == source
        yield [(labels[0], source), (labels[1], "" if is_untranslated else target)]


def _xliff_text(side: Any, originals: dict[str, str]) -> str:
    """Unless the file says otherwise, line breaks and indentation are only the layout of the XML."""
    if side is None:
        return ""
    text = segment_text(side, originals)
    if inherited(side, XML_SPACE + "space") == "preserve":
        return text
    return " ".join(filter(None, (line.strip(" \t") for line in text.split("\n"))))


def _labels(stated: list[str], query: CorpusQuery) -> list[str]:
    """An XLIFF file need not state its languages. One that is missing is the other that the user named."""
    names = [name for name in (query.source, query.target) if name]
    if not any(stated) or not names or not all(map(parse_language, names)):
        return list(ROLES)
    known = stated[0] or stated[1]
    other = next((name for name in names if not same_language(name, known)), "")
    return [language or other for language in stated]


def _wmt_units(document: Any, query: CorpusQuery) -> Iterator[Unit]:
    """Of several references in one language the first counts. A system's output, <hyp>, is none."""
    units: dict[str, Unit] = {}
    for side in chain(document.iterfind("{*}src"), document.iterfind("{*}ref")):
        for number, segment in enumerate(side.iterfind(".//{*}seg"), start=1):
            if text := "".join(segment.itertext()):
                units.setdefault(segment.get("id", str(number)), []).append((side.get("lang", ""), text))
    return iter(units.values())


UNIT_READERS: dict[str, Callable[[Any, CorpusQuery], Iterator[Unit]]] = {
    "tu": _tmx_units,
    "trans-unit": _xliff_1_units,
    "unit": _xliff_2_units,
    "doc": _wmt_units,
}
