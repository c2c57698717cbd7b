"""Corpora in the layouts of the `datasets` library: open datasets, saved folders and repositories."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets
import pyarrow as pa

from vanilla_transformer.data.pairs import as_dataset
from vanilla_transformer.data.readers.columns import SAMPLE_ROWS, CorpusQuery, choose_columns
from vanilla_transformer.data.readers.split_names import choose_split
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.text.languages import parse_language, same_language


def dataset_pairs(dataset: datasets.Dataset | datasets.DatasetDict, query: CorpusQuery) -> datasets.Dataset:
    """Two columns of a dataset, flat or inside `translation`, without a copy of the text."""
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[choose_split(dataset, query)]
    table = dataset.with_format("arrow")[:].flatten()
    sample = [[str(value or "") for value in row.values()] for row in table[:SAMPLE_ROWS].to_pylist()]
    chosen = choose_columns(table.column_names, sample, query)
    if any(pa.types.is_nested(table.field(index).type) for index in chosen):
        raise UserError(f"{query.corpus} holds lists in the chosen columns: give one text for each side.")
    return as_dataset(table.select(chosen).rename_columns(["source", "target"]))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def read_saved_dataset(folder: Path, query: CorpusQuery) -> datasets.Dataset:
    with loading(query):
        dataset = datasets.load_from_disk(str(folder))
    return dataset_pairs(dataset, query)


def data_files(folder: Path, config: str, query: CorpusQuery) -> list[Path]:
    """The files that `datasets` would load for the wanted split of a folder."""
    with loading(query):
        name = str(folder.resolve())
        chosen = config or choose_config(datasets.get_dataset_config_names(name), query)
        files = datasets.load_dataset_builder(name, chosen).config.data_files
    return [Path(file) for file in files[choose_split(files, query)]]


def choose_config(configs: Sequence[str], query: CorpusQuery) -> str | None:
    """The config that ends in the two languages: de-en, eng_Latn-deu_Latn, en-de_DE or iwslt2017-en-de."""
    if not query.source or not query.target:
        return None
    orders = [(query.source, query.target), (query.target, query.source)]
    for first, second in orders:
        for config in configs:
            if config.replace("_", "-").casefold() == f"{first}-{second}".replace("_", "-").casefold():
                return config
    for first, second in orders:
        found = [
            config
            for config in configs
            if any(
                same_language(one, first) and same_language(other, second)
                for one, other in language_pairs(config)
            )
        ]
        if len(found) > 1:
            raise UserError(
                f"{query.corpus} has several configs for these languages, {found}: give NAME:CONFIG."
            )
        if found:
            return found[0]
    return None


def language_pairs(config: str) -> Iterator[tuple[str, str]]:
    """The ways to read the end of a config's name as two languages. In de-fr, fr is no region."""
    parts = re.split(r"[-_.]to[-_.]|(?<=[a-z]{2})2(?=[a-z]{2})|[-_.]", config)
    for start in range(len(parts)):
        for middle in range(start + 1, len(parts)):
            names = parts[start:middle], parts[middle:]
            if not any(
                len(part) == 2 and part.islower() and parse_language(part)
                for name in names
                for part in name[1:]
            ):
                pair = "-".join(names[0]), "-".join(names[1])
                if all(map(parse_language, pair)):
                    yield pair


@contextlib.contextmanager
def loading(query: CorpusQuery) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # network, Hub and format errors share no narrower base
        if "scripts are no longer supported" in str(error):
            raise UserError(
                f"{query.corpus} is built by a script, which `datasets` no longer runs: "
                "give a copy that holds the data itself. On the Hub, NAME@refs/convert/parquet may be one."
            ) from error
        raise UserError(
            f"Cannot load {query.corpus} as a dataset ({one_line(error)[:300]}): "
            "check the path, or the id and the connection. "
            "NAME:CONFIG picks a config, and DIR/NAME the text files NAME.en and NAME.de."
        ) from error
