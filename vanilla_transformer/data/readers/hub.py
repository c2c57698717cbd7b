"""Corpora in the layouts of the `datasets` library: ids on the Hub, saved folders and open datasets."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import datasets
import pyarrow as pa

from vanilla_transformer.data.pairs import as_dataset
from vanilla_transformer.data.readers.columns import SAMPLE_ROWS, CorpusQuery, choose_columns
from vanilla_transformer.errors import UserError, one_line

VALIDATION_NAMES = ["validation", "valid", "val", "dev"]


def split_names(split: str | None) -> list[str]:
    """The names that the wanted split may go by."""
    return [split, *VALIDATION_NAMES] if split in VALIDATION_NAMES else [split or "train"]


def dataset_pairs(dataset: datasets.Dataset | datasets.DatasetDict, query: CorpusQuery) -> datasets.Dataset:
    """Two columns of a dataset, flat or inside `translation`, without a copy of the text."""
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(dataset, query)]
    table = dataset.with_format("arrow")[:].flatten()
    sample = [[str(value or "") for value in row.values()] for row in table[:SAMPLE_ROWS].to_pylist()]
    chosen = choose_columns(table.column_names, sample, query)
    if any(pa.types.is_nested(table.field(index).type) for index in chosen):
        raise UserError(f"{query.corpus} holds lists in the chosen columns: give one text for each side.")
    return as_dataset(table.select(chosen).rename_columns(["source", "target"]))


def read_hub(query: CorpusQuery) -> datasets.Dataset:
    """`owner/name` or `owner/name:config`. The default is the config named after the two languages."""
    name, _, config = query.corpus.partition(":")
    with _loading(query):
        load = {"path": name, "name": config or _choose_config(name, query)}
        splits = datasets.load_dataset(**load)
        dataset = splits[_choose_split(splits, query)]
        if dataset.info.builder_name == "csv":  # left to itself, it reads NA as missing and 007 as 7
            text = datasets.Features({column: datasets.Value("string") for column in dataset.column_names})
            dataset = datasets.load_dataset(**load, features=text, na_filter=False)
    return dataset_pairs(dataset, query)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def read_saved_dataset(folder: Path, query: CorpusQuery) -> datasets.Dataset:
    with _loading(query):
        dataset = datasets.load_from_disk(str(folder))
    return dataset_pairs(dataset, query)


def data_files(folder: Path, config: str, query: CorpusQuery) -> list[Path]:
    """The files that `datasets` would load for the wanted split of a folder."""
    with _loading(query):
        name = str(folder.resolve())
        files = datasets.load_dataset_builder(name, config or _choose_config(name, query)).config.data_files
    return [Path(file) for file in files[_choose_split(files, query)]]


def _choose_config(name: str, query: CorpusQuery) -> str | None:
    if not query.source or not query.target:
        return None
    wanted = [f"{query.source}-{query.target}", f"{query.target}-{query.source}"]
    configs = {config.replace("_", "-"): config for config in datasets.get_dataset_config_names(name)}
    return next((configs[config] for config in wanted if config in configs), None)


def _choose_split(splits: Collection[str], query: CorpusQuery) -> str:
    names = [str(name) for name in splits]
    for name in split_names(query.split):
        if name in names:
            return name
    # Data that was never split is called "train". Standing in for a test set, it would flatter the score.
    if len(names) == 1 and query.split is None:
        return names[0]
    raise UserError(f"{query.corpus} has no split {query.split or 'train'!r}: choose one of {names}.")


@contextlib.contextmanager
def _loading(query: CorpusQuery) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # network, Hub and format errors share no narrower base
        cause = one_line(error)[:300]
        raise UserError(
            f"Cannot load {query.corpus} as a dataset ({cause}): check the path, or the id and the "
            "connection. NAME:CONFIG picks a config, and DIR/NAME the text files NAME.en and NAME.de."
        ) from error
