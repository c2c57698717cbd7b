"""Pairs from rows of cells, which may have a header, a title above it, or neither."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from vanilla_transformer.data.readers.columns import (
    SAMPLE_ROWS,
    CorpusQuery,
    Pair,
    bare_label,
    check_width,
    choose_columns,
    column_languages,
    matching_columns,
    orient,
    role_columns,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import parse_language

Row = list[str]

TITLE_ROWS = 20  # how far down a header is looked for
ATTRIBUTION = re.compile(r"CC[- ]?(BY|0)\b|Attribution:")  # as in Tatoeba's third column
# "id", "stringID", "Original", "sourceString", "text_a" and the like.
COLUMN_LABEL = re.compile(
    r"(?i:(\w+_)?id|original|translation|input|output)|[a-z]+I[dD]"
    r"|(?i:source|target|src|tgt|text|sentence|col(umn)?)(_\w+|[A-Z][a-z]+| ?[A-Z]| (?i:text))"
)
BY_NUMBER = "choose two by name or by number (from 1)"


def table_pairs(
    rows: Iterable[tuple[int, Row]], query: CorpusQuery, *, expect_header: bool
) -> Iterator[Pair]:
    """`rows` come with line numbers. With `expect_header`, a first row of short labels is never data."""
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head = []
    for row in islice(filled, SAMPLE_ROWS):
        check_width(len(row[1]), query)
        head.append(row)
    sample = [cells for _, cells in head]
    if not sample:
        return
    header_index = find_header(sample, query)
    if header_index is None:
        header, start = None, _count_title_rows(head)
        width = max(Counter(map(len, sample[start:])).most_common(), key=lambda item: item[::-1])[0]
    else:
        header, start = sample[header_index], header_index + 1
        width = len(header)
        if any(_count_filled(cells) > 1 for cells in sample[:header_index]):  # they could have been pairs
            query.notes.append(f"line {head[header_index][0]} is the header, and those above give no pair.")
    source, target = _choose(header, sample[start:], width, query, expect_header)
    has_attribution = any(ATTRIBUTION.match(cell) for cells in sample for cell in cells[2:width])

    for line, cells in chain(head[start:], filled):
        # A header need not name the attribution column. Where it has its place, one beyond it was pushed.
        surplus = [cell for cell in cells[width:] if cell.strip()]
        if surplus and (has_attribution or len(surplus) > 1 or not ATTRIBUTION.match(surplus[0])):
            raise UserError(
                f"{query.corpus}, line {line}, has {len(cells)} cells where {width} are expected: "
                "put quotes around a sentence that contains the separator, or remove the extra one."
            )
        if cells != header:  # files that were joined repeat it
            cells += [""] * (width - len(cells))
            yield cells[source], cells[target]


def find_header(rows: list[Row], query: CorpusQuery) -> int | None:
    """The row that names what was asked for. Failing that, the table's first row if it holds labels."""
    names = [name for name in (query.source, query.target) if name and not name.isdecimal()]
    wide = [index for index, row in enumerate(rows[:TITLE_ROWS]) if _count_filled(row) > 1]
    for index in wide:
        row = rows[index]
        named = {found[0] for name in names if (found := matching_columns(name, row))}
        if (len(named) == 2 and not _hold_language_codes(named, rows)) or role_columns(row):
            return index
    if not wide:
        return None
    row = rows[wide[0]]
    named = {
        column for column, cell in enumerate(row) for name in names if cell.casefold() == name.casefold()
    }
    if _hold_language_codes(named, rows):
        return None
    return wide[0] if named or len({_label(cell) for cell in row} - {None}) > 1 else None


def _hold_language_codes(columns: set[int], rows: list[Row]) -> bool:
    """Some tables state the two languages in every row, beside the texts. Such a row is no header."""
    cells = [row[column] for row in rows[:TITLE_ROWS] for column in columns if len(row) > max(column, 3)]
    return sum(parse_language(cell) is not None for cell in cells) > 0.6 * len(cells)


def _label(cell: str) -> object:
    """What a cell stands for if it reads like a column's name. Short words such as "No" and "cat" do not."""
    cell = cell.strip()
    if COLUMN_LABEL.fullmatch(cell):
        return cell
    bare = bare_label(cell)
    is_word = bare.isascii() and (len(bare) == 3 or (len(bare) == 2 and bare.istitle()))
    return None if is_word or cell.endswith(".") else parse_language(bare)


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _count_title_rows(rows: list[tuple[int, Row]]) -> int:
    """Lone cells above a table with no header. One with just an empty cell beside it may be half a pair."""
    count = 0
    for index, ((line, cells), (next_line, _)) in enumerate(zip(rows[:TITLE_ROWS], rows[1:], strict=False)):
        if _count_filled(cells) > 1:
            break
        if len(cells) != 2 or next_line > line + 1:
            count = index + 1
    return count


def _choose(
    header: Row | None, sample: list[Row], width: int, query: CorpusQuery, expect_header: bool
) -> tuple[int, int]:
    shown = header or sample[0]
    if width < 2:
        raise UserError(
            f"{query.corpus} has a single column: separate the two sides with a tab or |||, "
            "or give the common prefix of two files, such as train for train.en and train.de."
        )
    if query.source and query.target and query.source.isdecimal() and query.target.isdecimal():
        source, target = int(query.source) - 1, int(query.target) - 1
        if not (0 <= source < width and 0 <= target < width):
            raise query.unclear(shown, BY_NUMBER)
        return source, target
    names = [name for name in (query.source, query.target) if name]
    if header:
        if not names and width == 2 and not role_columns(header):
            return 0, 1
        return choose_columns(header, sample, query)

    all_labels = all(re.fullmatch(r"\w*(\W\w+)?", cell.strip()) for cell in shown)
    if (expect_header and all_labels and not (query.holds_terms and width == 2)) or not all(
        map(parse_language, names)
    ):
        raise query.unclear(shown, BY_NUMBER)
    texts = [column for column in range(width) if _holds_text(column, sample)]
    if width == 2 and not ATTRIBUTION.match(shown[-1]):
        texts = [0, 1]
    if len(texts) == 2:
        return orient((texts[0], texts[1]), sample, query)
    if query.languages:  # of many columns, exactly one must be in each language
        likelihoods = {column: column_languages(column, sample, query) for column in texts}
        sources, targets = (
            [column for column in texts if likelihoods[column][side] > 0.5] for side in (0, 1)
        )
        if len(sources) == len(targets) == 1 and sources != targets:
            return sources[0], targets[0]
    raise query.unclear(shown, BY_NUMBER)


def _holds_text(column: int, sample: list[Row]) -> bool:
    """False for a column of ids, scores, language codes, links or attributions."""
    cells = [row[column] for row in sample if column < len(row) and row[column].strip()]
    texts = [
        cell
        for cell in cells
        if re.search(r"[^\W\d]", cell) and not ATTRIBUTION.match(cell) and not cell.startswith("http")
    ]
    return len(texts) > len(cells) / 4 and not _hold_language_codes({column}, sample)
