"""TSV, CSV and `a ||| b`. In a CSV a quote is syntax; in most TSV files it is just a character."""

import csv
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from vanilla_transformer.data.readers.columns import SAMPLE_ROWS, CorpusQuery, Pair
from vanilla_transformer.data.readers.containers import CorpusFile, read_lines
from vanilla_transformer.data.readers.tabular.tables import Row, table_pairs
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import MAX_LINE_CHARACTERS

SEPARATORS = "\t;,|"  # the rarer one in ordinary text wins a tie
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
QUOTED_RECORD = re.compile(rf'(?:{QUOTED_CELL.pattern}|[^"\t]*+)(?:\t(?:{QUOTED_CELL.pattern}|[^"\t]*+))++')
MAX_RECORD_LINES = 100
BARS = "|||"
CSV_LIMIT_LOCK = threading.Lock()


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is raised only while we parse."""
    with CSV_LIMIT_LOCK:
        before = csv.field_size_limit(MAX_LINE_CHARACTERS)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def read_tsv(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    return _read(file, query, expect_header=False)


def read_csv(file: CorpusFile, query: CorpusQuery) -> Iterator[Pair]:
    return _read(file, query, expect_header=True)


def _read(file: CorpusFile, query: CorpusQuery, expect_header: bool) -> Iterator[Pair]:
    head = list(islice(read_lines(file, query.encoding), SAMPLE_ROWS))
    if _has_bars(head):
        lines = read_lines(file, query.encoding)
        cells = ([cell.strip(" \t") for cell in line.split(BARS)] for line in lines)
        return table_pairs(enumerate(cells, start=1), query, expect_header=False)
    has_tabs = any("\t" in line for line in head)
    separator = "\t" if has_tabs and not expect_header else _find_separator(head)
    lines = read_lines(file, query.encoding)
    if separator == "\t" and not _quotes_are_syntax(read_lines(file, query.encoding)):
        rows = ((number, line.split("\t")) for number, line in enumerate(lines, start=1))
        return table_pairs(rows, query, expect_header=expect_header)
    # Typed by hand, a file may have a space after every separator. The header shows that.
    first = next((line for line in head if separator in line), "")
    spaced = separator != "\t" and '"' not in first and first.count(separator) == first.count(separator + " ")
    return table_pairs(
        _parse(lines, separator, spaced, query), query, expect_header=expect_header or separator != "\t"
    )


def _has_bars(head: list[str]) -> bool:
    """Whether three bars part the sides, as for fast_align. Among single bars they are only empty cells."""
    barred = [
        line for line in head if f" {BARS} " in line or (BARS in line and "|" not in line.replace(BARS, ""))
    ]
    tabbed = sum(any("\t" in cell.strip() for cell in line.split(BARS)) for line in head)
    return len(barred) > tabbed and 2 * len(barred) > sum(bool(line.strip()) for line in head[1:])


def _find_separator(head: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells."""

    def regular_rows(separator: str) -> int:
        widths = Counter(map(len, csv.reader((line.replace("\r", "") for line in head), delimiter=separator)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    with _long_cells():
        return max(SEPARATORS, key=regular_rows)


def _parse(
    lines: Iterable[str], separator: str, spaced: bool, query: CorpusQuery
) -> Iterator[tuple[int, Row]]:
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    start = 1
    try:
        while True:
            rows = []
            with _long_cells():
                for cells in islice(reader, SAMPLE_ROWS):
                    rows.append((start, cells))
                    start = reader.line_num + 1
            if not rows:
                return
            yield from rows
    except csv.Error as error:
        raise UserError(
            f"{query.corpus}, line {start}, is not valid CSV ({error}): "
            "close its quote, and write a quote inside a quoted cell twice."
        ) from error


def _quotes_are_syntax(lines: Iterator[str]) -> bool:
    """Whether a spreadsheet or a CSV library wrote this TSV.

    Every quote must then be in its place, and something must show that they are more than quoted speech:
    a doubled quote, a tab or line break inside a cell, or quotes around every cell of the file.
    """
    escaped = False
    all_quoted = True
    widths = set()
    for line in lines:
        record = [line]
        while "".join(record).count('"') % 2:
            record.append(next(lines, ""))
            if len(record) > MAX_RECORD_LINES:
                return False
        text = "\n".join(record)
        if '"' not in text:
            if "\t" in text and text.strip():
                all_quoted = False
                widths.add(text.count("\t"))
            continue
        if not QUOTED_RECORD.fullmatch(text):
            return False
        outside = QUOTED_CELL.sub("", text)
        tabs = outside.count("\t")
        widths.add(tabs)
        all_quoted &= not outside.strip()
        escaped |= any('""' in cell[1:-1] for cell in QUOTED_CELL.findall(text))
        escaped |= any(part.count("\t") != tabs for part in record)
    return len(widths) == 1 and (escaped or all_quoted)
