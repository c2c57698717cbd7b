"""Formats that libraries parse into rows or records: workbooks, JSON and Parquet."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from vanilla_transformer.data.pairs import BATCH_PAIRS
from vanilla_transformer.data.readers.columns import CorpusQuery, Pair, cell_text, record_pairs
from vanilla_transformer.data.readers.hub import split_names
from vanilla_transformer.data.readers.tables import Row, find_header, table_pairs
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import read_lines

JSON = json.JSONDecoder(parse_int=str, parse_float=str)  # a number stays as it was written


def read_workbook(path: Path, query: CorpusQuery) -> Iterator[Pair]:
    """The one sheet that holds the corpus. Sheets are never joined: one of them may be the test set."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            names = [
                sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
            ]
            sheets = {name: _sheet_rows(workbook, name) for name in names}
    except CalamineError as error:
        raise UserError(f"{path} is not a readable workbook ({error}): save it again as .xlsx.") from error
    filled = [name for name, rows in sheets.items() if any(map(any, rows))]
    headed = [name for name in filled if find_header(list(filter(any, sheets[name])), query) is not None]
    chosen = (
        [name for name in filled if name.casefold() in map(str.casefold, split_names(query.split))]
        or headed
        or filled
    )
    if len(chosen) > 1:
        raise UserError(f"{path} has several sheets, {chosen}: save the one to use as a file of its own.")
    return table_pairs(enumerate(sheets[chosen[0]] if chosen else [], start=1), query, expect_header=True)


def _sheet_rows(workbook: CalamineWorkbook, name: str) -> list[Row]:
    rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
    return [
        [str(cell).upper() if isinstance(cell, bool) else cell_text(cell) for cell in row] for row in rows
    ]


def read_parquet(path: Path, query: CorpusQuery) -> Iterator[Pair]:
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(batch_size=BATCH_PAIRS)
        yield from record_pairs(chain.from_iterable(batch.to_pylist() for batch in batches), query)


def read_json(path: Path, query: CorpusQuery) -> Iterator[Pair]:
    """One JSON document or JSON Lines, whichever the file holds."""
    items = chain.from_iterable(map(_items, _json_values(path, query)))
    first = list(islice(items, 1))
    kind = list if first and isinstance(first[0], list) else dict

    def checked() -> Iterator[Any]:
        for number, item in enumerate(chain(first, items), start=1):
            if not isinstance(item, kind):
                raise UserError(
                    f'{path}, record {number}, holds no pair: write each as {{"en": ..., "de": ...}}.'
                )
            yield item

    if kind is dict:
        return record_pairs(checked(), query)
    return table_pairs(
        enumerate(([*map(cell_text, row)] for row in checked()), 1), query, expect_header=False
    )


def _json_values(path: Path, query: CorpusQuery) -> Iterator[Any]:
    lines = (
        (number, line) for number, line in enumerate(read_lines(path, query.encoding), 1) if line.strip()
    )
    for count, (number, line) in enumerate(lines):
        try:
            yield JSON.decode(line)
        except json.JSONDecodeError as error:
            if count > 0:
                raise _invalid_json(path, number, error) from error
            yield _json_document(path, query)  # not one value a line
            return


def _json_document(path: Path, query: CorpusQuery) -> Any:
    try:
        return JSON.decode("\n".join(read_lines(path, query.encoding)))
    except json.JSONDecodeError as error:
        raise _invalid_json(path, error.lineno, error) from error


def _invalid_json(path: Path, line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(
        f"{path}, line {line}, is not valid JSON ({error.msg}, column {error.colno}): repair it."
    )


def _items(value: Any) -> list[Any]:
    """The records in one JSON value: an array of them, that array under a key such as "data", or just one."""
    if isinstance(value, list):
        return value if not value or isinstance(value[0], list | dict) else [value]
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        return value["data"]
    return [value]
