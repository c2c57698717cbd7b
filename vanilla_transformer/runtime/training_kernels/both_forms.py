"""Packs a float32 matrix as an operand of a product: see products/packed.py.

Training multiplies by each matrix and also by its transpose. So a matrix is packed in two forms while it is
in the cache: once with its rows cut into blocks, and once with its columns.

In 16 bits, values number k and k + LANES form a word, as that pairs two vectors lane by lane. Both operands
have this order, so their dot products are not affected.
"""

from typing import NamedTuple

from vanilla_transformer.runtime.products.multiply import packed
from vanilla_transformer.runtime.products.packed import DEPTH, DEPTH_MULTIPLE, WORD_BYTES, Kind, stored_shape
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES, PANEL, Vector
from vanilla_transformer.runtime.simd.floats import (
    load,
    load_first,
    prefetch,
    splat,
    square_root,
    store,
    store_first,
    store_spaced,
    total,
)
from vanilla_transformer.runtime.simd.narrowing import bf16_pairs, int16_pairs, where_nonzero
from vanilla_transformer.runtime.simd.pointers import Pointer, address_of, floats_at, int32s_at, local_floats
from vanilla_transformer.runtime.simd.rows import copy
from vanilla_transformer.runtime.simd.sharing import share

BLOCK_NORM = 32700.0  # a block's Euclidean norm after scaling; the margin to 2^15 allows for rounding
SMALLEST_SQUARE = 1e-36  # added to a squared norm, so that a block of zeros is not divided by zero
PAIR = 2 * LANES
ROWS_AHEAD = 4  # that are prefetched, as a square's rows lie apart

_block_memory = local_floats(DEPTH)


class Packable(NamedTuple):
    """The addresses of a matrix and of its two packed forms. A form at address 0 is not wanted."""

    values: int  # float32
    packed_rows: int
    packed_columns: int


class Square(NamedTuple):
    """At most DEPTH x DEPTH values of the matrix. Each row of it is one block, and so is each column."""

    values: Pointer
    stride: int  # from one row to the next
    height: int
    width: int


class Target(NamedTuple):
    """Where a square's rows, or its columns, go in their packed form."""

    words: Pointer  # to address 0 if they are not wanted
    words_per_block: int
    factors: Pointer  # in int16, 1 over each block's scale


@routine
def pack_matrix(
    kind: int,
    matrix: Packable,
    shape: tuple[int, int],
    rows_in_panels: bool,
    column_sums: int,
    part: int,
    parts: int,
) -> None:
    """The columns are always packed in panels. Unless the address `column_sums` is 0, it gets the sum of each
    block of each column, laid out like the columns' scales.
    """
    rows, columns = shape
    (across, stored_rows, _), (down, stored_columns, _) = (
        stored_shape(rows, columns),
        stored_shape(columns, rows),
    )
    row_factors, column_factors, sums = _block_memory(), _block_memory(), _block_memory()
    start, stop = share(across * down, part, parts)
    for index in range(start, stop):
        top, left = index // across * DEPTH, index % across * DEPTH
        corner = floats_at(matrix.values) + (top * columns + left)
        square = Square(corner, columns, min(DEPTH, rows - top), min(DEPTH, columns - left))
        # Where the square's first block is among all the blocks of each packed form.
        row_block, column_block = left // DEPTH * stored_rows + top, top // DEPTH * stored_columns + left
        if kind == Kind.INT16 or column_sums:
            _measure(square, row_factors, column_factors, sums)
        if column_sums:
            copy(sums, square.width, floats_at(column_sums) + column_block)
        if kind == Kind.INT16:
            _choose_scales(row_factors, square.height, matrix.packed_rows, row_block)
            _choose_scales(column_factors, square.width, matrix.packed_columns, column_block)
        by_row = _target(kind, matrix.packed_rows, (rows, columns), row_block, row_factors)
        by_column = _target(kind, matrix.packed_columns, (columns, rows), column_block, column_factors)
        if kind == Kind.FP32:
            _copy_square(square, by_row, by_column)
        elif kind == Kind.INT16:
            _round_square(True, square, by_row, rows_in_panels, by_column)
        else:
            _round_square(False, square, by_row, rows_in_panels, by_column)


@inline
def _target(kind: int, address: int, shape: tuple[int, int], block: int, factors: Pointer) -> Target:
    form = packed(kind, address, shape[0], shape[1], False)
    words = form.words + block * form.row_stride if address else 0
    return Target(int32s_at(words), form.row_stride // WORD_BYTES, factors)


@inline
def _padded(count: int) -> int:
    return count + -count % DEPTH_MULTIPLE


@inline
def _in_panel(target: Target, block: int, word: int) -> Pointer:
    place = block & (PANEL - 1)
    return target.words + ((block - place) * target.words_per_block + word * PANEL + place)


@inline
def _read(square: Square, row: int, column: int) -> tuple[Vector, Vector]:
    """Two vectors of one row, with zeros past the square's edges."""
    values, count = (
        square.values + (row * square.stride + column),
        square.width - column if row < square.height else 0,
    )
    if count >= PAIR:
        return load(values), load(values + LANES)
    return load_first(values, count, 0.0), load_first(values + LANES, count - LANES, 0.0)


@routine
def _measure(square: Square, row_squares: Pointer, column_squares: Pointer, column_sums: Pointer) -> None:
    """Writes the squared norm of each row and column, and each column's sum."""
    for column in range(0, _padded(square.width), LANES):
        store(column_squares + column, splat(0.0))
        store(column_sums + column, splat(0.0))
    for row in range(0, _padded(square.height), 2):
        upper_left = upper_right = lower_left = lower_right = splat(0.0)
        for column in range(0, square.width, PAIR):
            (a, b), (c, d) = _read(square, row, column), _read(square, row + 1, column)
            for later in (row + ROWS_AHEAD, row + ROWS_AHEAD + 1):
                prefetch(square.values + (later * square.stride + column))
            upper_left, upper_right = upper_left + a * a, upper_right + b * b
            lower_left, lower_right = lower_left + c * c, lower_right + d * d
            _add_to(column_squares + column, a * a + c * c, b * b + d * d)
            _add_to(column_sums + column, a + c, b + d)
        row_squares[row], row_squares[row + 1] = (
            total(upper_left + upper_right),
            total(lower_left + lower_right),
        )


@inline
def _add_to(target: Pointer, left: Vector, right: Vector) -> None:
    store(target, load(target) + left)
    store(target + LANES, load(target + LANES) + right)


@inline
def _choose_scales(squares: Pointer, count: int, form: int, first_block: int) -> None:
    """Writes them into the packed form, and replaces the squared norms by their inverses."""
    for k in range(0, _padded(count), LANES):
        factors = splat(BLOCK_NORM) / square_root(load(squares + k) + SMALLEST_SQUARE)
        store(squares + k, factors)
        if form:
            store(floats_at(form) + (first_block + k), splat(1.0) / factors)


@routine
def _copy_square(square: Square, by_row: Target, by_column: Target) -> None:
    """Rows of float32 need packing only if they go into panels."""
    for row in range(square.height):
        for column in range(0, square.width, LANES):
            count = square.width - column
            vector = load_first(square.values + (row * square.stride + column), count, 0.0)
            if address_of(by_column.words):
                store(_in_panel(by_column, column, row), vector)
            if address_of(by_row.words):
                store_spaced(_in_panel(by_row, row, column), PANEL, vector)


@inline
def _round_square(
    in_int16: bool, square: Square, by_row: Target, rows_in_panels: bool, by_column: Target
) -> None:
    """Each step reads the vectors a and b from one row, and c and d from the row LANES below it.

    The rows' words pair a with b and c with d. The columns' words pair a with c and b with d.
    """
    for top in range(0, _padded(square.height), PAIR):
        for column in range(0, _padded(square.width), PAIR):  # so that a panel is written in order
            for row in range(top, top + LANES):
                upper, lower = splat(by_row.factors[row]), splat(by_row.factors[row + LANES])
                (a, b), (c, d) = _read(square, row, column), _read(square, row + LANES, column)
                if address_of(by_column.words):
                    left, right = load(by_column.factors + column), load(by_column.factors + (column + LANES))
                    target = _in_panel(by_column, column, row - (top >> 1))
                    store(target, int16_pairs(a, left, c, left) if in_int16 else bf16_pairs(a, c))
                    store(target + LANES, int16_pairs(b, right, d, right) if in_int16 else bf16_pairs(b, d))
                if address_of(by_row.words):
                    first = int16_pairs(a, upper, b, upper) if in_int16 else bf16_pairs(a, b)
                    second = int16_pairs(c, lower, d, lower) if in_int16 else bf16_pairs(c, d)
                    if rows_in_panels:
                        target = _in_panel(by_row, row, column >> 1)
                        store_spaced(target, PANEL, first)
                        store_spaced(target + LANES, PANEL, second)
                    else:
                        target = by_row.words + (row * by_row.words_per_block + (column >> 1))
                        store(target, first)
                        store(target + LANES * by_row.words_per_block, second)


@routine
def relu_backward(
    kind: int, gradient: Pointer, packed_columns: int, shape: tuple[int, int], part: int, parts: int
) -> None:
    """Zeroes the gradient wherever ReLU's output was zero. That output is only kept as packed columns."""
    rows, columns = shape
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        block, word = row // DEPTH * stored_shape(columns, rows)[1], row % DEPTH
        output, bits = _target(kind, packed_columns, (columns, rows), block, gradient), 0x7FFFFFFF
        if kind != Kind.FP32:
            word, bits = word // PAIR * LANES + word % LANES, 0x7FFF << (16 if word & LANES else 0)
        for column in range(0, columns, LANES):
            values, count = gradient + (row * columns + column), columns - column
            kept = where_nonzero(_in_panel(output, column, word), bits, load_first(values, count, 0.0))
            store_first(values, count, kept)
