"""Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from lxml import etree
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from vanilla_transformer.data.readers.columns import CorpusQuery, Pair, cell_text
from vanilla_transformer.data.readers.containers import (
    MAX_DOCUMENT_CHARACTERS,
    CorpusFile,
    check_loadable,
    check_zip,
    open_bytes,
    too_large_to_load,
)
from vanilla_transformer.data.readers.split_names import split_names
from vanilla_transformer.data.readers.tabular.tables import TITLE_ROWS, Row, find_header, table_pairs
from vanilla_transformer.data.readers.tagged.markup import let_go
from vanilla_transformer.errors import UserError

MAX_CELLS = 10_000_000  # from A1 to the last row and column in use: calamine takes memory for all of them
ADDRESS = re.compile(r"([A-Za-z]+)(\d+)")
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"

Cell = tuple[object, int, int, int]  # its sheet, its last row and column from 1, and its characters


def read_workbook(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    """The one sheet that holds the corpus. Sheets are never joined: one of them may be the test set."""
    check_loadable(file)
    with open_bytes(file) as stream:
        content = io.BytesIO(stream.read())
    try:
        if zipfile.is_zipfile(content):
            _check_size(file, zipfile.ZipFile(content))
        content.seek(0)
        with CalamineWorkbook.from_filelike(content) as workbook:
            visible = (
                sheet for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
            )
            sheets = {
                sheet.name: rows for sheet in visible if (rows := _filled_rows(workbook, sheet.name, file))
            }
    except (CalamineError, zipfile.BadZipFile, etree.XMLSyntaxError) as error:
        raise UserError(f"{file} is not a readable workbook ({error}): save it again as .xlsx.") from error
    tops = {name: [cells for _, cells in rows[:TITLE_ROWS]] for name, rows in sheets.items()}
    chosen = (
        [name for name in sheets if name.casefold() in map(str.casefold, split_names(query.split))]
        or [name for name in sheets if find_header(tops[name], query) is not None]
        or list(sheets)
    )
    if len(chosen) > 1:
        raise UserError(f"{file} has several sheets, {chosen}: save the one to use as a file of its own.")
    return table_pairs(sheets[chosen[0]] if chosen else [], query, expect_header=True)


def _filled_rows(workbook: CalamineWorkbook, name: str, file: CorpusFile) -> list[tuple[int, Row]]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    if sheet.end and (sheet.end[0] + 1) * (sheet.end[1] + 1) > MAX_CELLS:  # .xls cannot be measured earlier
        raise _too_many_cells(file, sheet.end[0] + 1, sheet.end[1] + 1)
    return [
        (number, [str(cell).upper() if isinstance(cell, bool) else cell_text(cell) for cell in row])
        for number, row in enumerate(sheet.to_python(skip_empty_area=False), start=1)
        if row.count("") < len(row)
    ]


def _check_size(file: CorpusFile, archive: zipfile.ZipFile) -> None:
    """A few bytes can name a far cell or repeat a long text, so sheets are measured before they load."""
    check_zip(file, archive)
    extents: dict[object, tuple[int, int]] = {}
    cells = characters = 0
    is_open_document = "content.xml" in archive.namelist()
    for sheet, row, column, length in _ods_cells(archive) if is_open_document else _xlsx_cells(archive):
        height, width = extents.get(sheet, (0, 0))
        extents[sheet] = rows, columns = max(height, row), max(width, column)
        cells += rows * columns - height * width
        characters += length
        if cells > MAX_CELLS:
            raise _too_many_cells(file, rows, columns)
        if characters > MAX_DOCUMENT_CHARACTERS:
            raise too_large_to_load(file)


def _too_many_cells(file: CorpusFile, rows: int, columns: int) -> UserError:
    return UserError(
        f"{file} reaches row {rows:,} and column {columns:,}, and so spans more than the limit of "
        f"{MAX_CELLS:,} cells: delete stray cells far from the table, or save it as CSV."
    )


def _xlsx_cells(archive: zipfile.ZipFile) -> Iterator[Cell]:
    names = [name for name in archive.namelist() if name.lower().endswith(".xml")]
    lengths = {
        str(index): sum(map(len, text.itertext()))
        for name in names
        if name.lower().endswith("sharedstrings.xml")
        for index, text in enumerate(_elements(archive.open(name), "{*}si"))
    }
    for name in (name for name in names if "sheets/" in name.lower()):
        row = 0
        for element in _elements(archive.open(name), "{*}row"):
            row, column = int(element.get("r", row + 1)), 0
            for cell in element:
                column += 1
                if address := ADDRESS.fullmatch(cell.get("r", "")):
                    row, column = int(address[2]), 0
                    for letter in address[1].upper():
                        column = 26 * column + ord(letter) - ord("A") + 1
                if len(cell):  # one that is only formatted takes no memory
                    yield name, row, column, lengths.get(cell[-1].text, 0) if cell.get("t") == "s" else 0


def _ods_cells(archive: zipfile.ZipFile) -> Iterator[Cell]:
    last_rows: dict[str, int] = {}
    for element in _elements(archive.open("content.xml"), TABLE + "table-row"):
        sheet = next((table.get(TABLE + "name") for table in element.iterancestors(TABLE + "table")), "")
        rows, column = int(element.get(TABLE + "number-rows-repeated", 1)), 0
        last_rows[sheet] = last_rows.get(sheet, 0) + rows
        for cell in element:
            columns = int(cell.get(TABLE + "number-columns-repeated", 1))
            column += columns
            if len(cell) or any(name.endswith("value") for name in cell.attrib):
                spaces = sum(int(run.get(TEXT + "c", 1)) for run in cell.iter(TEXT + "s"))
                yield (
                    sheet,
                    last_rows[sheet],
                    column,
                    rows * columns * (spaces + sum(map(len, cell.itertext()))),
                )


def _elements(member: IO[bytes], tag: str) -> Iterator[Any]:
    with member:
        for _, element in etree.iterparse(member, tag=tag, resolve_entities=False, remove_comments=True):
            yield element
            let_go(element)
