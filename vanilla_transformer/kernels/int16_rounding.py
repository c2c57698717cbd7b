"""Rounds a float32 matrix to 16-bit lines (see integer_product.py): its rows and its columns in one visit.

A linear layer needs both: rows for the output and the input's gradient, columns for the weight's.
Each set of lines is one array, its scales and then its words. A word holds values k and k + 8 of
every sixteen, as that pairs whole vectors; a dot product does not mind the order.
"""

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.kernels.integer_product import DEPTH, PANEL, load_panel, stored_shape
from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    floats_at,
    inline,
    int32s_at,
    load,
    load_first,
    load_words,
    maximum,
    pair_up,
    routine,
    share,
    splat,
    square_root,
    store,
    store_first,
    store_spaced,
    totals,
    where_half_is_set,
)

NORM = 32700.0  # a block's length after scaling: no dot product of two such overflows 32 bits
SMALLEST_SQUARE = 1e-36  # stands in for the squared length of a block of zeros


@register_jitable
def stored_words(lines: int, length: int) -> int:
    blocks, lines, depth = stored_shape(lines, length)
    return blocks * lines * (1 + depth // 2)


@inline
def words_address(address: int, lines: int, length: int) -> int:
    blocks, lines, _ = stored_shape(lines, length)
    return address + 4 * blocks * lines


@routine
def round_matrix(arrays: tuple, shape: tuple, floor: float, in_panels: int, crew: tuple[int, int]) -> None:
    """Rounds max(x, floor) to the lines at `by_row` and `by_column`, a tile that fits the cache at a time.

    Columns are always in panels. Unless `sums` is 0, it gets the column sums, laid out like the scales.
    """
    (x, by_row, by_column, sums), (rows, columns) = arrays, shape
    across, padded_rows, row_depth = stored_shape(rows, columns)
    down, padded_columns, column_depth = stored_shape(columns, rows)
    start, stop = share(across * down, crew[0], crew[1])
    for index in range(start, stop):
        top, left = index // across * DEPTH, index % across * DEPTH
        height, width = min(DEPTH, rows - top), min(DEPTH, columns - left)
        tile = floats_at(x) + (top * columns + left), columns, height, width, np.float32(floor)
        first_row, first_column = left // DEPTH * padded_rows + top, top // DEPTH * padded_columns + left
        row_scales, column_scales = floats_at(by_row) + first_row, floats_at(by_column) + first_column
        _add_up(tile, row_scales, column_scales, sums + 4 * first_column if sums else 0)
        _squares_to_factors(row_scales, height)
        _squares_to_factors(column_scales, width)
        row_words = int32s_at(words_address(by_row, rows, columns)) + first_row * row_depth // 2
        column_words = int32s_at(words_address(by_column, columns, rows)) + first_column * column_depth // 2
        _write(
            tile,
            (row_scales, row_words, row_depth // 2),
            in_panels,
            (column_scales, column_words, column_depth // 2),
        )
        _invert(row_scales, height)
        _invert(column_scales, width)


@inline
def _sixteen(tile: tuple, row: int, column: int) -> tuple[Vector, Vector]:
    """Zeros past the tile's edges."""
    values, stride, height, width, floor = tile
    first, second = load_panel(values + (row * stride + column), width - column if row < height else 0)
    return maximum(first, floor), maximum(second, floor)


@routine
def _add_up(tile: tuple, row_squares: Pointer, column_squares: Pointer, sums: int) -> None:
    height, width = tile[2], tile[3]
    for column in range(0, width + -width % PANEL, LANES):
        store(column_squares + column, splat(0.0))
        if sums:
            store(floats_at(sums) + column, splat(0.0))
    for row in range(0, height + -height % PANEL, 2):
        upper_left = upper_right = lower_left = lower_right = splat(0.0)
        for column in range(0, width, PANEL):
            (a, b), (c, d) = _sixteen(tile, row, column), _sixteen(tile, row + 1, column)
            upper_left, upper_right = upper_left + a * a, upper_right + b * b
            lower_left, lower_right = lower_left + c * c, lower_right + d * d
            _add_to(column_squares + column, a * a + c * c, b * b + d * d)
            if sums:
                _add_to(floats_at(sums) + column, a + c, b + d)
        quarters = totals(upper_left, upper_right, lower_left, lower_right)
        row_squares[row], row_squares[row + 1] = quarters[0] + quarters[1], quarters[2] + quarters[3]


@inline
def _add_to(sixteen: Pointer, first: Vector, second: Vector) -> None:
    store(sixteen, load(sixteen) + first)
    store(sixteen + LANES, load(sixteen + LANES) + second)


@inline
def _squares_to_factors(squares: Pointer, count: int) -> None:
    for k in range(0, count + -count % PANEL, LANES):
        store(squares + k, splat(NORM) / square_root(load(squares + k) + SMALLEST_SQUARE))


@inline
def _invert(factors: Pointer, count: int) -> None:
    for k in range(0, count + -count % PANEL, LANES):
        store(factors + k, splat(1.0) / load(factors + k))


@routine
def _write(tile: tuple, by_row: tuple, in_panels: bool, by_column: tuple) -> None:
    """Each set of lines comes as its factors, its words, and the number of words in a line."""
    row_factors, row_words, row_length = by_row
    column_factors, column_words, column_length = by_column
    for top in range(0, tile[2], PANEL):
        for row in range(top, top + LANES):
            upper, lower = splat(row_factors[row]), splat(row_factors[row + LANES])
            for column in range(0, tile[3], PANEL):
                (a, b), (c, d) = _sixteen(tile, row, column), _sixteen(tile, row + LANES, column)
                left, right = load(column_factors + column), load(column_factors + (column + LANES))
                target = column_words + (column * column_length + (row - top // 2) * PANEL)
                store(target, pair_up(a, left, c, left))
                store(target + LANES, pair_up(b, right, d, right))
                if in_panels:
                    target = row_words + (top * row_length + column * LANES + row - top)
                    store_spaced(target, PANEL, pair_up(a, upper, b, upper))
                    store_spaced(target + LANES, PANEL, pair_up(c, lower, d, lower))
                else:
                    target = row_words + (row * row_length + column // 2)
                    store(target, pair_up(a, upper, b, upper))
                    store(target + LANES * row_length, pair_up(c, lower, d, lower))


@routine
def clear_where_zero(x: Pointer, shape: tuple, by_column: int, crew: tuple[int, int]) -> None:
    """ReLU's backward pass: zeroes `x` wherever the rounded matrix of the same shape holds a zero."""
    rows, columns = shape
    _, padded_columns, depth = stored_shape(columns, rows)
    words = int32s_at(words_address(by_column, columns, rows))
    start, stop = share(-(-rows // PANEL), crew[0], crew[1])
    for top in range(start * PANEL, stop * PANEL, PANEL):
        first = words + (top // DEPTH * padded_columns * depth // 2 + top % DEPTH * LANES)
        for row in range(top, min(top + PANEL, rows)):
            half, place = divmod(row - top, LANES)
            for column in range(0, columns, LANES):
                lane = column % PANEL
                pairs = load_words(first + ((column - lane) * depth // 2 + place * PANEL + lane))
                values = x + (row * columns + column)
                store_first(
                    values,
                    columns - column,
                    where_half_is_set(pairs, half, load_first(values, columns - column, 0.0)),
                )
