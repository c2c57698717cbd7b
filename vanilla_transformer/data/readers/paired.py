"""Two files with a common prefix and one language each: train.en and train.de, or WMT's SGML."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from xml.sax.saxutils import unescape

from vanilla_transformer.data.readers.columns import (
    CorpusQuery,
    LanguagesNotFound,
    Pair,
    choose_columns,
    matching_columns,
)
from vanilla_transformer.data.readers.containers import (
    CorpusFile,
    check_loadable,
    declared_encoding,
    format_suffix,
    plain_name,
    read_lines,
    read_text,
)
from vanilla_transformer.data.readers.tagged.markup import DECLARATION
from vanilla_transformer.errors import UserError

Sides = dict[str, CorpusFile]  # by what follows the prefix

SEGMENTED = (".sgm", ".sgml", ".xml")
FORMAT_ENDING = re.compile(r"(?<=.)\.(txt|sgml?|xml)$", re.I)
ROLE_ENDING = re.compile("-(src|ref)$")  # newstest2014-src.en.sgm goes with newstest2014-ref.de.sgm
SGML_TAG = re.compile(r"<(/?)(doc|seg)\b([^<>]*)>", re.I)
SGML_ID = re.compile(r"""\b(?:doc)?id\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", re.I)


def files_by_prefix(folder: CorpusFile) -> dict[str, Sides]:
    """The files PREFIX.X, PREFIX.X.txt, PREFIX.X.gz and so on. A plain file hides its compressed copy."""
    prefixes: dict[str, Sides] = defaultdict(dict)
    files: list[CorpusFile] = [*folder.iterdir()] if folder.is_dir() else []
    for file in sorted(files, key=str):
        name = plain_name(file).name
        parts = (FORMAT_ENDING.sub("", name) if name.count(".") > 1 else name).split(".")
        for cut in range(1, len(parts)) if parts[0] and file.is_file() else []:
            prefix, side = ".".join(parts[:cut]), ".".join(parts[cut:])
            for spelling in {prefix, ROLE_ENDING.sub("", prefix)} if side else ():
                prefixes[spelling].setdefault(side, file)
    return dict(prefixes)


def has_both_sides(files: Sides, query: CorpusQuery) -> bool:
    sides = _sides(files, query)
    return all(name and matching_columns(name, sides) for name in (query.source, query.target))


def is_a_side(file_name: str, files: Sides, query: CorpusQuery) -> bool:
    """Whether that file is the source or the target. OPUS's corpus.xml, beside them, is neither."""
    own = [side for side in _sides(files, query) if files[side].name == file_name]
    return bool(own) and any(matching_columns(name, own) for name in (query.source, query.target) if name)


def choose_files(files: Sides, query: CorpusQuery) -> list[CorpusFile]:
    sides = _sides(files, query)
    try:
        return [files[sides[index]] for index in choose_columns(sides, [], query)]
    except UserError as error:
        raise LanguagesNotFound(
            f"Cannot tell which two files of {query.corpus} to pair. There are "
            f"{', '.join(file.name for file in files.values())}: give two endings as --source and --target."
        ) from error


def _sides(files: Sides, query: CorpusQuery) -> list[str]:
    # "train.tok.en" is not the English side of "train", unless it is asked for as "tok.en".
    return [side for side in files if "." not in side or side in (query.source, query.target)]


def read_paired(source_file: CorpusFile, target_file: CorpusFile, encoding: str | None) -> Iterator[Pair]:
    files = (source_file, target_file)
    if not any(format_suffix(file) in SEGMENTED for file in files):
        yield from _paired_lines(source_file, target_file, encoding)
        return
    sources, targets = (_segments(file, encoding) for file in files)
    for file, own, other in [(source_file, sources, targets), (target_file, targets, sources)]:
        if missing := next((key for key in other if key not in own), None):
            raise UserError(
                f"{file} lacks segment {missing[1]} of document {missing[0]!r}: "
                "both files must hold the same <seg> elements."
            )
    yield from ((sources[key], targets[key]) for key in sources)


def _paired_lines(source_file: CorpusFile, target_file: CorpusFile, encoding: str | None) -> Iterator[Pair]:
    """Line n of one file with line n of the other. Blank lines at the end of either do not count."""
    for source, target in zip_longest(read_lines(source_file, encoding), read_lines(target_file, encoding)):
        if source is not None and target is not None:
            yield source, target
        elif (source or target or "").strip():
            counts = [sum(1 for _ in read_lines(file, encoding)) for file in (source_file, target_file)]
            raise UserError(
                f"{source_file} has {counts[0]} lines but {target_file} has {counts[1]}: "
                "each line must translate the same line of the other file."
            )


def _segments(file: CorpusFile, encoding: str | None) -> dict[tuple[str, str], str]:
    """By document and id, of the first reference. No XML parser takes the bare & and < of these files."""
    check_loadable(file)
    text = "".join(read_text(file, encoding, declared_encoding(file, DECLARATION)))
    segments: dict[tuple[str, str], str] = {}
    document, number, opened = "", 0, None
    for tag in SGML_TAG.finditer(text):
        is_closing, is_segment = bool(tag[1]), tag[2].lower() == "seg"
        if opened and not (is_closing and is_segment):
            break
        if opened:
            content = " ".join(
                line.strip() for line in re.split("[\r\n]+", text[opened.end() : tag.start()].strip())
            )
            key = (document, _id(opened) or str(number))
            segments.setdefault(key, unescape(content, {"&quot;": '"', "&apos;": "'"}))
            opened = None
        elif is_segment and not is_closing:
            number, opened = number + 1, tag
        elif not is_closing:
            document, number = _id(tag), number if not _id(tag) else 0
    if opened:
        line = text.count("\n", 0, opened.start()) + 1
        raise UserError(f"{file}, line {line}, has a <seg> that is never closed: repair it.")
    return segments


def _id(tag: re.Match[str]) -> str:
    found = SGML_ID.search(tag[3])
    return "".join(filter(None, found.groups())) if found else ""
