"""Matrix products in 16-bit integers, which AVX2 multiplies at twice the rate of float32.

A product takes dot products of "lines": the rows of one matrix with the rows or columns of another.
Lines are cut into blocks of at most DEPTH values, and each block is scaled to the length NORM and
rounded. By the Cauchy-Schwarz inequality no dot product of two blocks overflows 32 bits, and the
relative error, about 1e-4, is a tenth of bfloat16's.

Quantized lines are stored as [blocks, lines, depth] with scales [blocks, lines]. "In panels", each
group of PANEL lines is interleaved pair by pair: [blocks, lines / PANEL, depth / 2, PANEL, 2].
"""

import numpy as np

from .simd import (
    LANES,
    Pointer,
    Vector,
    add_pair_products,
    inline,
    load,
    load_first,
    load_pairs,
    multiply_add,
    pair_neighbours,
    pair_up,
    prefetch,
    routine,
    share,
    splat,
    splat_pair,
    square_root,
    store,
    store_first,
    store_spaced,
    to_floats,
    total,
)

DEPTH = 256
PANEL = 2 * LANES
NORM = 32700.0
SMALLEST_SQUARE = 1e-36  # stands in for the squared length of a block of zeros
ROWS_IN_CACHE = 256


def stored_shape(lines: int, length: int) -> tuple[int, int, int]:
    """Blocks, lines and depth, the last two rounded up to whole vectors."""
    return -(-length // DEPTH), -(-lines // PANEL) * PANEL, min(DEPTH, -(-length // PANEL) * PANEL)


_stored_shape = inline(stored_shape)


@routine
def quantize_rows(
    x: Pointer,
    rows: int,
    length: int,
    pairs: Pointer,
    scales: Pointer,
    in_panels: bool,
    part: int,
    parts: int,
) -> None:
    blocks, lines, depth = _stored_shape(rows, length)
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        for block in range(blocks):
            values, count = x + (row * length + block * DEPTH), min(DEPTH, length - block * DEPTH)
            squares = more_squares = splat(0.0)
            for k in range(0, count, PANEL):
                first, second = _load_panel(values + k, count - k)
                squares, more_squares = squares + first * first, more_squares + second * second
            scale = np.sqrt(total(squares + more_squares) + np.float32(SMALLEST_SQUARE)) / np.float32(NORM)
            scales[block * lines + row] = scale
            inverse = np.float32(1) / scale
            for k in range(0, count, PANEL):
                first, second = _load_panel(values + k, count - k)
                rounded = pair_neighbours(first * inverse, second * inverse)
                if in_panels:
                    target = pairs + (
                        (block * lines + row - row % PANEL) * depth // 2 + k * LANES + row % PANEL
                    )
                    store_spaced(target, PANEL, rounded)
                else:
                    store(pairs + (((block * lines + row) * depth + k) // 2), rounded)


@routine
def quantize_columns(
    x: Pointer, length: int, columns: int, pairs: Pointer, scales: Pointer, part: int, parts: int
) -> None:
    """Always in panels."""
    blocks, lines, depth = _stored_shape(columns, length)
    start, stop = share(blocks * lines // PANEL, part, parts)
    for panel in range(start, stop):
        block, column = divmod(panel * PANEL, lines)
        values, count = x + (block * DEPTH * columns + column), min(DEPTH, length - block * DEPTH)
        width = columns - column
        left = right = splat(SMALLEST_SQUARE)
        for k in range(count):
            prefetch(values + (k * columns + 2 * PANEL))
            first, second = _load_panel(values + k * columns, width)
            left, right = left + first * first, right + second * second
        left, right = square_root(left) / NORM, square_root(right) / NORM
        store(scales + panel * PANEL, left)
        store(scales + (panel * PANEL + LANES), right)
        left, right = splat(1.0) / left, splat(1.0) / right
        target = pairs + panel * PANEL * depth // 2
        for k in range(0, count, 2):
            first, second = _load_panel(values + k * columns, width)
            next_first, next_second = _load_panel(values + (k + 1) * columns, width if k + 1 < count else 0)
            store(target + k * LANES, pair_up(first * left, next_first * left))
            store(target + (k + 1) * LANES, pair_up(second * right, next_second * right))


@inline
def _load_panel(values: Pointer, count: int) -> tuple[Vector, Vector]:
    if count >= PANEL:
        return load(values), load(values + LANES)
    return load_first(values, count, 0.0), load_first(values + LANES, count - LANES, 0.0)


@routine
def multiply(
    a: Pointer,
    a_scales: Pointer,
    a_in_panels: bool,
    b: Pointer,
    b_scales: Pointer,
    shape: tuple[int, int, int],
    addend: Pointer,
    addend_stride: int,
    out: Pointer,
    part: int,
    parts: int,
) -> None:
    """out[row, column] = addend[row * addend_stride + column] + a's line `row` . b's line `column`.

    `a` points to pairs; `b`, in panels, to int16 or int8 values.
    """
    rows, columns, length = shape
    blocks, a_lines, depth = _stored_shape(rows, length)
    b_lines = _stored_shape(columns, length)[1]
    row_step, pair_step = (1, PANEL) if a_in_panels else (depth // 2, 1)
    split_rows = rows >= columns
    row_start, row_stop = share(a_lines // PANEL, part, parts) if split_rows else (0, a_lines // PANEL)
    panel_start, panel_stop = (0, b_lines // PANEL) if split_rows else share(b_lines // PANEL, part, parts)
    row_start, row_stop = row_start * PANEL, min(rows, row_stop * PANEL)
    for top in range(row_start, row_stop, ROWS_IN_CACHE):
        bottom = min(top + ROWS_IN_CACHE, row_stop)
        for block in range(blocks):
            pair_count = (min(DEPTH, length - block * DEPTH) + 1) // 2
            base, base_stride = (addend, addend_stride) if block == 0 else (out, columns)
            for column in range(panel_start * PANEL, panel_stop * PANEL, PANEL):
                panel = b + (block * b_lines + column) * depth
                column_scales, width = b_scales + (block * b_lines + column), columns - column
                row = top
                while row < bottom:
                    line = a + ((block * a_lines + row - row % PANEL) * depth // 2 + row % PANEL * row_step)
                    scales = a_scales + (block * a_lines + row)
                    source, target = base + (row * base_stride + column), out + (row * columns + column)
                    if bottom - row >= 3:  # a fourth line is always there to read
                        for n in range(4):
                            prefetch(target + (n * columns + PANEL))
                        s0, s1, s2, s3 = _four_lines(line, row_step, pair_step, panel, pair_count)
                        _finish(s0, scales[0], column_scales, source, target, width)
                        _finish(s1, scales[1], column_scales, source + base_stride, target + columns, width)
                        source, target = source + 2 * base_stride, target + 2 * columns
                        _finish(s2, scales[2], column_scales, source, target, width)
                        if bottom - row > 3:
                            _finish(
                                s3, scales[3], column_scales, source + base_stride, target + columns, width
                            )
                        row += 4
                    else:
                        sums = _one_line(line, pair_step, panel, pair_count)
                        _finish(sums, scales[0], column_scales, source, target, width)
                        row += 1


@inline
def _four_lines(line: Pointer, row_step: int, pair_step: int, panel: Pointer, pair_count: int) -> tuple:
    s0 = s1 = s2 = s3 = (splat_pair(0), splat_pair(0))
    for _ in range(pair_count):
        columns = _next_pairs(panel)
        s0 = _add_products(s0, line[0], columns)
        s1 = _add_products(s1, line[row_step], columns)
        s2 = _add_products(s2, line[2 * row_step], columns)
        s3 = _add_products(s3, line[3 * row_step], columns)
        line, panel = line + pair_step, panel + 2 * PANEL
    return s0, s1, s2, s3


@inline
def _one_line(line: Pointer, pair_step: int, panel: Pointer, pair_count: int) -> tuple:
    sums = (splat_pair(0), splat_pair(0))
    for k in range(pair_count):
        sums = _add_products(sums, line[k * pair_step], _next_pairs(panel + k * 2 * PANEL))
    return sums


@inline
def _next_pairs(panel: Pointer) -> tuple[Vector, Vector]:
    prefetch(panel + DEPTH * PANEL)
    return load_pairs(panel), load_pairs(panel + PANEL)


@inline
def _add_products(sums: tuple, pair: int, columns: tuple) -> tuple[Vector, Vector]:
    pairs = splat_pair(pair)
    return add_pair_products(sums[0], pairs, columns[0]), add_pair_products(sums[1], pairs, columns[1])


@inline
def _finish(sums: tuple, scale: float, scales: Pointer, addend: Pointer, out: Pointer, width: int) -> None:
    left, right = _load_panel(addend, width)
    store_first(out, width, multiply_add(to_floats(sums[0]) * scale, load(scales), left))
    store_first(
        out + LANES, width - LANES, multiply_add(to_floats(sums[1]) * scale, load(scales + LANES), right)
    )
