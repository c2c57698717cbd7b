"""Formats that libraries parse into records: JSON and Parquet."""

import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pyarrow.parquet as pq

from vanilla_transformer.data.pairs import BATCH_PAIRS
from vanilla_transformer.data.readers.columns import CorpusQuery, Pair, cell_text, record_pairs
from vanilla_transformer.data.readers.containers import (
    MAX_DOCUMENT_CHARACTERS,
    CorpusFile,
    check_loadable,
    check_unpacked,
    open_bytes,
    read_lines,
    unpacked_limit,
)
from vanilla_transformer.data.readers.tabular.tables import table_pairs
from vanilla_transformer.errors import UserError

JSON = json.JSONDecoder(parse_int=str, parse_float=str)  # a number stays as it was written


def read_parquet(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    return record_pairs(_parquet_records(file), query)


def _parquet_records(file: CorpusFile) -> Iterator[dict[str, Any]]:
    """Parquet stores a repeated value once, so its size is known only as it is read."""
    with open_bytes(file) as stream:
        size = stream.seek(0, io.SEEK_END)
        table = pq.ParquetFile(stream)
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        stored = [group.total_byte_size for group in groups]
        check_unpacked(file, max(sum(stored), 4 * values), size)
        # No row is larger than its group, so not even a batch of the largest rows passes the limit.
        batch_size = min(BATCH_PAIRS, max(1, unpacked_limit(size) // max([1, *stored])))
        unpacked = 0
        for batch in table.iter_batches(batch_size):
            unpacked += batch.nbytes
            check_unpacked(file, unpacked, size)
            yield from batch.to_pylist()


def read_json(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    """One JSON document or JSON Lines, whichever the file holds."""
    items = chain.from_iterable(map(_items, _json_values(file, query)))
    first = list(islice(items, 1))
    kind = list if first and isinstance(first[0], list) else dict

    def checked() -> Iterator[Any]:
        for number, item in enumerate(chain(first, items), start=1):
            if not isinstance(item, kind):
                raise UserError(
                    f'{file}, record {number}, holds no pair: write each as {{"en": ..., "de": ...}}.'
                )
            yield item

    if kind is dict:
        return record_pairs(checked(), query)
    return table_pairs(
        enumerate(([*map(cell_text, row)] for row in checked()), 1), query, expect_header=False
    )


def _json_values(file: CorpusFile, query: CorpusQuery) -> Iterator[Any]:
    lines = ((number, line) for number, line in enumerate(_json_lines(file, query), 1) if line.strip())
    for count, (number, line) in enumerate(lines):
        try:
            yield JSON.decode(line)
        except json.JSONDecodeError as error:
            if count > 0:
                raise _invalid_json(file, number, error) from error
            yield _json_document(file, query)  # not one value a line
            return


def _json_lines(file: CorpusFile, query: CorpusQuery) -> Iterator[str]:
    """A whole document is often written as one line."""
    return read_lines(file, query.encoding, max_characters=MAX_DOCUMENT_CHARACTERS)


def _json_document(file: CorpusFile, query: CorpusQuery) -> Any:
    check_loadable(file)
    try:
        return JSON.decode("\n".join(_json_lines(file, query)))
    except json.JSONDecodeError as error:
        raise _invalid_json(file, error.lineno, error) from error


def _invalid_json(file: CorpusFile, line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(
        f"{file}, line {line}, is not valid JSON ({error.msg}, column {error.colno}): repair it."
    )


def _is_numbered(column: Any) -> bool:
    return isinstance(column, dict) and bool(column) and all(map(str.isdecimal, column))


def _items(value: Any) -> list[Any]:
    """The records in one JSON value: an array of them, that array under a key such as "data", or just one."""
    if isinstance(value, list):
        return value if not value or isinstance(value[0], list | dict) else [value]
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]] if isinstance(value.get("columns"), list) else value["data"]
    # As pandas writes columns.
    if isinstance(value, dict) and value and all(map(_is_numbered, value.values())):
        rows = dict.fromkeys(chain.from_iterable(value.values()))
        return [{name: column.get(row) for name, column in value.items()} for row in rows]
    return [value]
