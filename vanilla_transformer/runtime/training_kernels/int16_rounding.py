"""Rounds a float32 matrix to int16, and packs it as an operand for products/integers.py.

Training multiplies by each matrix and also by its transpose. So a matrix is packed twice while it is in the
cache: once with its rows cut into blocks, and once with its columns. Each of the two is one array, which
holds the scales and then the groups.

Of every sixteen values, numbers k and k + 8 form a group, as that pairs two vectors lane by lane.
Both operands have this order, so their dot products are not affected.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.runtime.products.integers import PanelRow, load_panel_row
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import Vector
from vanilla_transformer.runtime.simd.floats import (
    load,
    load_first,
    maximum,
    splat,
    square_root,
    store,
    store_first,
    store_spaced,
    totals,
)
from vanilla_transformer.runtime.simd.packed_integers import load_groups, round_to_pairs, where_nonzero
from vanilla_transformer.runtime.simd.pointers import Pointer, floats_at, int32s_at
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import DEPTH, LANES, PANEL, stored_shape

BLOCK_NORM = 32700.0  # a block's Euclidean norm after scaling; the margin to 2^15 allows for rounding
SMALLEST_SQUARE = 1e-36  # added to a squared norm, so that a block of zeros is not divided by zero
ITEM_BYTES = 4  # of a float32, and of a group of two int16


class Packable(NamedTuple):
    """The addresses of a matrix and of its two packed forms."""

    values: int  # float32
    packed_rows: int
    packed_columns: int


class Tile(NamedTuple):
    """At most DEPTH x DEPTH values of the matrix. Each row of it is one block, and so is each column."""

    values: Pointer
    stride: int  # from one row to the next
    height: int
    width: int
    floor: np.float32  # a smaller value is read as this


class TileTarget(NamedTuple):
    """Where a tile's rows, or its columns, go in their packed form."""

    scales: Pointer
    groups: Pointer
    groups_per_block: int


@register_jitable
def packed_size(rows: int, K: int) -> int:
    """The number of scales and groups in a packed matrix of shape [rows, K]."""
    blocks, padded_rows, depth = stored_shape(rows, K)
    return blocks * padded_rows * (1 + depth // 2)


@inline
def groups_address(packed: int, rows: int, K: int) -> int:
    """Where the groups begin, after the scales, in a packed matrix of shape [rows, K]."""
    blocks, padded_rows, _ = stored_shape(rows, K)
    return packed + ITEM_BYTES * blocks * padded_rows


@routine
def pack_matrix(
    matrix: Packable,
    rows: int,
    columns: int,
    floor: float,
    rows_in_panels: bool,
    column_sums: int,
    part: int,
    parts: int,
) -> None:
    """Packs the rows and the columns of max(matrix, floor), one tile at a time.

    The columns are always packed in panels. Unless the address `column_sums` is 0, it gets the sum of each
    block of each column, laid out like the columns' scales.
    """
    tiles_across, padded_rows, row_depth = stored_shape(rows, columns)
    tiles_down, padded_columns, column_depth = stored_shape(columns, rows)
    row_groups = int32s_at(groups_address(matrix.packed_rows, rows, columns))
    column_groups = int32s_at(groups_address(matrix.packed_columns, columns, rows))
    start, stop = share(tiles_across * tiles_down, part, parts)
    for index in range(start, stop):
        top, left = index // tiles_across * DEPTH, index % tiles_across * DEPTH
        height, width = min(DEPTH, rows - top), min(DEPTH, columns - left)
        corner = floats_at(matrix.values) + (top * columns + left)
        tile = Tile(corner, columns, height, width, np.float32(floor))
        # Where the tile's first block is among all the blocks of each packed form.
        row_block, column_block = left // DEPTH * padded_rows + top, top // DEPTH * padded_columns + left
        by_row = TileTarget(
            scales=floats_at(matrix.packed_rows) + row_block,
            groups=row_groups + row_block * row_depth // 2,
            groups_per_block=row_depth // 2,
        )
        by_column = TileTarget(
            scales=floats_at(matrix.packed_columns) + column_block,
            groups=column_groups + column_block * column_depth // 2,
            groups_per_block=column_depth // 2,
        )
        # The scales' memory first holds the squared norms, then the inverse scales, and last the scales.
        tile_sums = column_sums + ITEM_BYTES * column_block if column_sums else 0
        _sum_squares(tile, by_row.scales, by_column.scales, tile_sums)
        _squares_to_inverse_scales(by_row.scales, height)
        _squares_to_inverse_scales(by_column.scales, width)
        _round_tile(tile, by_row, rows_in_panels, by_column)
        _invert(by_row.scales, height)
        _invert(by_column.scales, width)


@inline
def _read(tile: Tile, row: int, column: int) -> PanelRow:
    """PANEL values of one row, with zeros past the tile's edges."""
    count = tile.width - column if row < tile.height else 0
    left, right = load_panel_row(tile.values + (row * tile.stride + column), count)
    return maximum(left, tile.floor), maximum(right, tile.floor)


@routine
def _sum_squares(tile: Tile, row_squares: Pointer, column_squares: Pointer, column_sums: int) -> None:
    """Writes the squared norm of each row and column, and each column's sum unless that address is 0."""
    for column in range(0, tile.width + -tile.width % PANEL, LANES):
        store(column_squares + column, splat(0.0))
        if column_sums:
            store(floats_at(column_sums) + column, splat(0.0))
    for row in range(0, tile.height + -tile.height % PANEL, 2):
        upper_left = upper_right = lower_left = lower_right = splat(0.0)
        for column in range(0, tile.width, PANEL):
            (a, b), (c, d) = _read(tile, row, column), _read(tile, row + 1, column)
            upper_left, upper_right = upper_left + a * a, upper_right + b * b
            lower_left, lower_right = lower_left + c * c, lower_right + d * d
            _add_to(column_squares + column, a * a + c * c, b * b + d * d)
            if column_sums:
                _add_to(floats_at(column_sums) + column, a + c, b + d)
        quarters = totals(upper_left, upper_right, lower_left, lower_right)
        row_squares[row], row_squares[row + 1] = quarters[0] + quarters[1], quarters[2] + quarters[3]


@inline
def _add_to(target: Pointer, left: Vector, right: Vector) -> None:
    store(target, load(target) + left)
    store(target + LANES, load(target + LANES) + right)


@inline
def _squares_to_inverse_scales(squares: Pointer, count: int) -> None:
    for k in range(0, count + -count % PANEL, LANES):
        store(squares + k, splat(BLOCK_NORM) / square_root(load(squares + k) + SMALLEST_SQUARE))


@inline
def _invert(values: Pointer, count: int) -> None:
    for k in range(0, count + -count % PANEL, LANES):
        store(values + k, splat(1.0) / load(values + k))


@routine
def _round_tile(tile: Tile, by_row: TileTarget, rows_in_panels: bool, by_column: TileTarget) -> None:
    """Writes the groups of both packed forms. Their scales must still be inverted.

    Each step reads the vectors a and b from one row, and c and d from the row LANES below it. The rows'
    groups pair a with b and c with d. The columns' groups pair a with c and b with d.
    """
    for top in range(0, tile.height, PANEL):
        for row in range(top, top + LANES):
            upper, lower = splat(by_row.scales[row]), splat(by_row.scales[row + LANES])
            for column in range(0, tile.width, PANEL):
                (a, b), (c, d) = _read(tile, row, column), _read(tile, row + LANES, column)
                left, right = load(by_column.scales + column), load(by_column.scales + (column + LANES))
                target = by_column.groups + (column * by_column.groups_per_block + (row - top // 2) * PANEL)
                store(target, round_to_pairs(a, left, c, left))
                store(target + LANES, round_to_pairs(b, right, d, right))
                if rows_in_panels:
                    target = by_row.groups + (top * by_row.groups_per_block + column * LANES + row - top)
                    store_spaced(target, PANEL, round_to_pairs(a, upper, b, upper))
                    store_spaced(target + LANES, PANEL, round_to_pairs(c, lower, d, lower))
                else:
                    target = by_row.groups + (row * by_row.groups_per_block + column // 2)
                    store(target, round_to_pairs(a, upper, b, upper))
                    store(target + LANES * by_row.groups_per_block, round_to_pairs(c, lower, d, lower))


@routine
def relu_backward(
    gradient: Pointer, packed_columns: int, rows: int, columns: int, part: int, parts: int
) -> None:
    """Zeroes the gradient wherever ReLU's output was zero. That output is only kept as packed columns."""
    _, padded_columns, depth = stored_shape(columns, rows)
    groups = int32s_at(groups_address(packed_columns, columns, rows))
    start, stop = share(-(-rows // PANEL), part, parts)
    for top in range(start * PANEL, stop * PANEL, PANEL):
        # The groups that hold the PANEL rows from `top` on, in the first panel of columns.
        first = groups + (top // DEPTH * padded_columns * depth // 2 + top % DEPTH * LANES)
        for row in range(top, min(top + PANEL, rows)):
            half, group = divmod(row - top, LANES)
            for column in range(0, columns, LANES):
                place = column % PANEL  # in its panel
                pairs = load_groups(first + ((column - place) * depth // 2 + group * PANEL + place))
                values, remaining = gradient + (row * columns + column), columns - column
                store_first(values, remaining, where_nonzero(pairs, half, load_first(values, remaining, 0.0)))
