"""Finds out what kind of corpus a path or id is, and reads it into a dataset of pairs."""

import logging
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, DatasetDict
from datasets.data_files import FILES_TO_IGNORE

from vanilla_transformer.data.cache import cached_dataset, file_digest, progress_bar
from vanilla_transformer.data.pairs import BATCH_PAIRS, PAIRS
from vanilla_transformer.data.readers import catalogues, dataset_layouts, documents, hub, paired
from vanilla_transformer.data.readers.columns import CorpusQuery, Pair
from vanilla_transformer.data.readers.containers import (
    CorpusFile,
    check_compression,
    check_zip,
    format_suffix,
)
from vanilla_transformer.data.readers.split_names import choose_by_name
from vanilla_transformer.data.readers.tabular import delimited, workbooks
from vanilla_transformer.data.readers.tagged import bilingual
from vanilla_transformer.errors import UserError, one_line

logger = logging.getLogger(__name__)

READERS: dict[str, Callable[[CorpusFile, CorpusQuery], Iterator[Pair]]] = {
    **dict.fromkeys([".tsv", ".tab", ".txt"], delimited.read_tsv),
    ".csv": delimited.read_csv,
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], workbooks.read_workbook),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], documents.read_json),
    ".parquet": documents.read_parquet,
    **dict.fromkeys(
        [".tmx", ".xml", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"], bilingual.read_xml
    ),
    ".po": catalogues.read_gettext,
}
DAMAGED_FILE = (
    OSError,
    EOFError,
    ValueError,
    RecursionError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)
OTHER_ARCHIVES = {".tar", ".tgz", ".7z", ".rar", ".zst"}
NOT_DATA = ("readme", "license", "licence", "_", ".")  # how the names of a zip's other files begin


def read_corpus(
    path: str | Path | Dataset | DatasetDict,
    source: str | int | None = None,
    target: str | int | None = None,
    *,
    encoding: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    holds_terms: bool = False,
    must_confirm: bool = False,
) -> Dataset:
    """Read a parallel corpus into a dataset with the text columns `source` and `target`.

    Args:
        path: A file, the common prefix of two text files, a folder, a zip, a Hub id, or an open dataset.
        source, target: Languages, column names or, in a table, column numbers from 1.
        encoding: Overrides the detected encoding of text files.
        split: Which part of a dataset, folder or workbook to read. The default is "train".
        revision: The branch, tag or commit of a Hub dataset. `owner/name@revision` says the same.
        holds_terms: It is a glossary, so two columns without a header are source and target as they come.
        must_confirm: Refuse columns that name no language, unless their text is clearly in those asked for.

    A pair with one empty side is kept, and text is never trimmed or normalised.
    """
    names = [None if name is None else str(name) for name in (source, target)]
    is_open = isinstance(path, Dataset | DatasetDict)
    query = CorpusQuery(
        "the dataset" if is_open else str(path),
        names[0],
        names[1],
        encoding,
        split,
        holds_terms,
        must_confirm,
    )
    if not query.corpus:  # as from an unset shell variable; as a path, it would be the current folder
        raise UserError("The corpus's name is empty: give a file, a folder, a prefix or a Hub id.")
    if query.source and query.source == query.target:
        raise UserError(f"The source and the target are both {query.source!r}: name two different columns.")
    try:
        corpus = dataset_layouts.dataset_pairs(path, query) if is_open else _read(query, revision)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise _unreadable(query, error) from error
    for note in query.notes:
        logger.warning(f"{query.corpus}: {note}")
    if not len(corpus):
        raise UserError(f"{query.corpus} holds no sentence pairs: check that it is the right corpus.")
    return corpus


def _read(query: CorpusQuery, revision: str | None) -> Dataset:
    path = Path(query.corpus).expanduser()
    corpus = _read_local(path, query)
    if corpus is not None:
        if revision:
            raise UserError(f"{query.corpus} is a local corpus, and has no revision {revision!r}: give none.")
        return corpus
    is_mistyped_file = format_suffix(path) in [*READERS, ".zip"]
    if hub.is_hub_corpus(query.corpus) and not is_mistyped_file:
        return hub.read_hub(query, revision)
    raise UserError(
        f"There is no corpus at {query.corpus}: give a file, a folder, the common prefix of two files "
        "(train for train.en and train.de), or a Hub id (owner/name)."
    )


def _read_local(path: Path, query: CorpusQuery) -> Dataset | None:
    for archive in (path, *path.parents):
        if archive.suffix.lower() == ".zip" and archive.is_file():
            return _read_zip(archive, path.relative_to(archive), query)
    if (corpus := _read_named(path.parent, path.name, query)) is not None:
        return corpus
    folder, _, config = str(path).rpartition(":")
    if path.is_dir():
        return _read_folder(path, "", query)
    if folder and Path(folder).is_dir():
        return _read_folder(Path(folder), config, query)
    return None


def _read_named(folder: CorpusFile, name: str, query: CorpusQuery) -> Dataset | None:
    """A file of that name, or two files with that prefix."""
    path = folder / name
    is_file = path.is_file()
    if is_file and format_suffix(path) in READERS.keys() - paired.SEGMENTED:
        return _read_files([path], query)
    prefixes = paired.files_by_prefix(folder)
    owners = (prefix for prefix, sides in prefixes.items() if paired.is_a_side(name, sides, query))
    for prefix in [name, *owners]:  # one of two paired files stands for both
        if paired.has_both_sides(prefixes.get(prefix, {}), query):
            return _read_sides(prefixes[prefix], replace(query, corpus=str(folder / prefix)))
    if is_file:
        return _read_files([path], query)
    return _read_sides(prefixes[name], query) if name in prefixes and not path.is_dir() else None


def _read_sides(sides: paired.Sides, query: CorpusQuery) -> Dataset:
    source_file, target_file = paired.choose_files(sides, query)
    return _store(
        [source_file, target_file], query, paired.read_paired(source_file, target_file, query.encoding)
    )


def _read_paired_in(folder: CorpusFile, query: CorpusQuery) -> Dataset | None:
    prefixes = paired.files_by_prefix(folder)
    names = [name for name, sides in prefixes.items() if paired.has_both_sides(sides, query)]
    if not names:
        return None
    name = choose_by_name(names, query)
    return _read_sides(prefixes[name], replace(query, corpus=str(folder / name)))


def _read_folder(folder: Path, config: str, query: CorpusQuery) -> Dataset:
    if dataset_layouts.is_saved_dataset(folder):
        return dataset_layouts.read_saved_dataset(folder, query)
    if not config and (corpus := _read_paired_in(folder, query)) is not None:
        return corpus
    # Our readers rather than those of `datasets`, which guess types and cache by modification time.
    files = dataset_layouts.data_files(folder, config, query)
    kinds = {format_suffix(file) for file in folder.iterdir() if file.name not in FILES_TO_IGNORE}
    if len(kinds & READERS.keys()) > 1 and not (folder / "README.md").exists():  # a card lists its files
        mixed = ", ".join(sorted(kinds & READERS.keys()))
        raise UserError(f"{folder} mixes formats ({mixed}), of which only one would be read: name a file.")
    return _read_files(files, query)


def _read_zip(path: Path, inner: Path, query: CorpusQuery) -> Dataset:
    """The corpus in a zip, or the one at the path `inner` inside it."""
    with zipfile.ZipFile(path) as archive:
        check_zip(path, archive)
        folder = zipfile.Path(archive)
        while (
            len(members := _data_members(folder)) == 1
            and members[0].is_dir()
            and inner.parts[:1] != (members[0].name,)
        ):
            folder = members[0]
        if inner.name:
            corpus = _read_named(folder.joinpath(*inner.parts[:-1]), inner.name, query)
        else:
            corpus = _read_paired_in(folder, query)
            alignments = {f"{member.stem}.xml" for member in members if member.suffix != ".xml"}  # OPUS's
            files = {
                member.name: member
                for member in members
                if format_suffix(member) in READERS and member.name not in alignments
            }
            if corpus is None and files:
                corpus = _read_files([files[choose_by_name(files, query)]], query)
    if corpus is None:
        raise UserError(
            f"Cannot find the corpus in {query.corpus} among {[member.name for member in members][:20]}: "
            "give two endings as --source and --target, or name a file as in ZIP/FILE."
        )
    return corpus


def _data_members(folder: zipfile.Path) -> list[zipfile.Path]:
    return [member for member in folder.iterdir() if not member.name.lower().startswith(NOT_DATA)]


def _read_files(files: Sequence[CorpusFile], query: CorpusQuery) -> Dataset:
    def pairs() -> Iterator[Pair]:
        for file in files:
            suffix = format_suffix(file)
            if suffix in OTHER_ARCHIVES:
                raise UserError(f"{file} is an archive of a kind that is not read: unpack it.")
            if suffix not in READERS and suffix in paired.SEGMENTED:
                raise UserError(
                    f"{file} holds one language: put the other's file beside it, and name both languages."
                )
            yield from READERS.get(suffix, delimited.read_tsv)(file, replace(query, corpus=str(file)))

    return _store(files, query, pairs())


def _store(files: Sequence[CorpusFile], query: CorpusQuery, pairs: Iterator[Pair]) -> Dataset:
    """Write `pairs` to the cache, unless files with the same bytes were read in the same way before."""

    def batches() -> Iterator[pa.RecordBatch]:
        filled = (pair for pair in pairs if pair[0].strip() or pair[1].strip())
        try:
            for file in files:
                check_compression(file)
            with progress_bar("Reading") as bar:
                while batch := list(islice(filled, BATCH_PAIRS)):
                    yield pa.record_batch(list(zip(*batch, strict=True)), schema=PAIRS)
                    bar.update(len(batch))
        except UserError:
            raise
        except DAMAGED_FILE as error:
            raise _unreadable(query, error) from error

    inputs = ([(file.suffixes, file_digest(file)) for file in files], replace(query, corpus=""))
    corpus, query.notes[:] = cached_dataset("pairs", inputs, PAIRS, batches(), query.notes)
    return corpus


def _unreadable(query: CorpusQuery, error: Exception) -> UserError:
    cause = one_line(error)[:200]
    return UserError(
        f"Cannot read {query.corpus} ({cause}): check that it is whole, readable and of that format."
    )
