"""Finds out what kind of corpus a path or id is, and reads it into a dataset of pairs."""

import logging
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, DatasetDict
from datasets.data_files import FILES_TO_IGNORE

from vanilla_transformer.data.cache import cached_dataset, file_digest, progress_bar
from vanilla_transformer.data.pairs import BATCH_PAIRS, PAIRS
from vanilla_transformer.data.readers import delimited, documents, hub, localization, paired
from vanilla_transformer.data.readers.columns import CorpusQuery, Pair, matching_columns
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.text.hub_ids import is_hub_id
from vanilla_transformer.text.lines import uncompressed

logger = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path, CorpusQuery], Iterator[Pair]]] = {
    **dict.fromkeys([".tsv", ".tab", ".txt"], delimited.read_tsv),
    ".csv": delimited.read_csv,
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], documents.read_workbook),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], documents.read_json),
    ".parquet": documents.read_parquet,
    **dict.fromkeys([".tmx", ".xml"], localization.read_tmx),
    ".po": localization.read_gettext,
}
DAMAGED_FILE = (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError, pa.ArrowException)


def read_corpus(
    path: str | Path | Dataset | DatasetDict,
    source: str | int | None = None,
    target: str | int | None = None,
    *,
    encoding: str | None = None,
    split: str | None = None,
) -> Dataset:
    """Read a parallel corpus into a dataset with the text columns `source` and `target`.

    Args:
        path: A file, the common prefix of two text files, a folder, a Hub id, or an open dataset.
        source, target: Languages, column names or, in a table, column numbers from 1.
        encoding: Overrides the detected encoding of text files.
        split: Which part of a dataset, folder or workbook to read. The default is "train".

    A pair with one empty side is kept, and text is never trimmed or normalised.
    """
    names = [None if name is None else str(name) for name in (source, target)]
    is_open = isinstance(path, Dataset | DatasetDict)
    query = CorpusQuery("the dataset" if is_open else str(path), names[0], names[1], encoding, split)
    if not query.corpus:  # as from an unset shell variable; as a path, it would be the current folder
        raise UserError("The corpus's name is empty: give a file, a folder, a prefix or a Hub id.")
    if query.source and query.source == query.target:
        raise UserError(f"The source and the target are both {query.source!r}: name two different columns.")
    try:
        corpus = hub.dataset_pairs(path, query) if is_open else _read(query)
    except OSError as error:
        raise _unreadable(query, error) from error
    for note in query.notes:
        logger.warning(f"{query.corpus}: {note}")
    if not len(corpus):
        raise UserError(f"{query.corpus} holds no sentence pairs: check that it is the right corpus.")
    return corpus


def _read(query: CorpusQuery) -> Dataset:
    path = Path(query.corpus).expanduser()
    if path.is_file():
        plain = uncompressed(path)
        if plain.suffix.lower() not in READERS:
            for prefix in (path, plain.with_suffix("")):  # one of two paired files stands for both
                if _has_both_sides(prefix, query):
                    return _read_prefix(prefix, query)
        return _read_files([path], query)
    if _has_both_sides(path, query):
        return _read_prefix(path, query)
    folder, _, config = str(path).rpartition(":")
    if path.is_dir():
        return _read_folder(path, "", query)
    if folder and Path(folder).is_dir():
        return _read_folder(Path(folder), config, query)
    if paired.files_with_prefix(path):
        return _read_prefix(path, query)
    # A mistyped file name is not sent to the Hub.
    if is_hub_id(query.corpus) and uncompressed(path).suffix.lower() not in READERS:
        return hub.read_hub(query)
    raise UserError(
        f"There is no corpus at {query.corpus}: give a file, a folder, the common prefix of two files "
        "(train for train.en and train.de), or a Hub id (owner/name)."
    )


def _has_both_sides(prefix: Path, query: CorpusQuery) -> bool:
    sides = list(paired.files_with_prefix(prefix))
    return all(name and matching_columns(name, sides) for name in (query.source, query.target))


def _read_prefix(prefix: Path, query: CorpusQuery) -> Dataset:
    query = replace(query, corpus=str(prefix))
    source_file, target_file = paired.choose_files(paired.files_with_prefix(prefix), query)
    return _store(
        [source_file, target_file], query, paired.read_paired(source_file, target_file, query.encoding)
    )


def _read_folder(folder: Path, config: str, query: CorpusQuery) -> Dataset:
    if hub.is_saved_dataset(folder):
        return hub.read_saved_dataset(folder, query)
    for name in hub.split_names(query.split):
        if _has_both_sides(folder / name, query):
            return _read_prefix(folder / name, query)
    # Our readers rather than those of `datasets`, which guess types and cache by modification time.
    files = hub.data_files(folder, config, query)
    kinds = {
        uncompressed(file).suffix.lower() for file in folder.iterdir() if file.name not in FILES_TO_IGNORE
    }
    if len(kinds & READERS.keys()) > 1 and not (folder / "README.md").exists():  # a card lists its files
        mixed = ", ".join(sorted(kinds & READERS.keys()))
        raise UserError(f"{folder} mixes formats ({mixed}), of which only one would be read: name a file.")
    return _read_files(files, query)


def _read_files(files: list[Path], query: CorpusQuery) -> Dataset:
    def pairs() -> Iterator[Pair]:
        for file in files:
            suffix = uncompressed(file).suffix.lower()
            yield from READERS.get(suffix, delimited.read_tsv)(file, replace(query, corpus=str(file)))

    return _store(files, query, pairs())


def _store(files: list[Path], query: CorpusQuery, pairs: Iterator[Pair]) -> Dataset:
    """Write `pairs` to the cache, unless files with the same bytes were read in the same way before."""

    def batches() -> Iterator[pa.RecordBatch]:
        filled = (pair for pair in pairs if pair[0].strip() or pair[1].strip())
        try:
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
