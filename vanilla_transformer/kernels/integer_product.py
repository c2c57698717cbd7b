"""Matrix products in integers: on AVX2, 16 bits run at 1.5 times the rate of float32, and 8 bits at twice.

A product takes dot products of "lines": the rows of one matrix with the rows or columns of another.
Lines are cut into blocks of at most DEPTH values, each with a scale of its own, and stored as
[blocks, lines, depth] with scales [blocks, lines]. "In panels", each group of PANEL lines is
interleaved, a 32-bit word at a time: [blocks, lines / PANEL, words, PANEL].

16 bits (training): a block is scaled to a length just under 2^15. By the Cauchy-Schwarz inequality no dot
product of two blocks overflows 32 bits. The relative error, about 1e-4, is a tenth of bfloat16's.

8 bits (decoding): the processor multiplies unsigned by signed bytes, so activations are stored with
BYTE_OFFSET added, and each line of weights starts with a word that takes its effect back.
"""

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    add_word_products,
    inline,
    largest,
    load,
    load_first,
    load_words,
    maximum,
    multiply_add,
    prefetch,
    routine,
    share,
    splat,
    splat_word,
    store_bytes,
    store_first,
    to_floats,
    values_in_word,
)

DEPTH = 256
PANEL = 2 * LANES
BYTE_OFFSET = 128
ROWS_IN_CACHE = 256


@register_jitable  # for Python and kernels alike
def stored_shape(lines: int, length: int) -> tuple[int, int, int]:
    """Blocks, lines and depth, the last two rounded up to whole vectors."""
    return -(-length // DEPTH), -(-lines // PANEL) * PANEL, min(DEPTH, -(-length // PANEL) * PANEL)


@inline
def load_panel(values: Pointer, count: int) -> tuple[Vector, Vector]:
    if count >= PANEL:
        return load(values), load(values + LANES)
    return load_first(values, count, 0.0), load_first(values + LANES, count - LANES, 0.0)


@routine
def quantize_to_bytes(
    x: Pointer, rows: int, length: int, out: Pointer, scales: Pointer, part: int, parts: int
) -> None:
    blocks, lines, depth = stored_shape(rows, length)
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        for block in range(blocks):
            values, count = x + (row * length + block * DEPTH), min(DEPTH, length - block * DEPTH)
            peaks = splat(1e-20)
            for k in range(0, count, LANES):
                peaks = maximum(peaks, maximum(load(values + k), splat(0.0) - load(values + k)))
            scale = scales[block * lines + row] = largest(peaks) / np.float32(127)
            inverse, offset = splat(np.float32(1) / scale), splat(np.float32(BYTE_OFFSET))
            for k in range(0, count, PANEL):
                first, second = load_panel(values + k, count - k)
                target = out + ((block * lines + row) * depth + k)
                store_bytes(
                    target, multiply_add(first, inverse, offset), multiply_add(second, inverse, offset)
                )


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

    `a` points to words. `b` is in panels, and its type, int16 or int8, sets the width of both.
    """
    rows, columns, length = shape
    blocks, a_lines, depth = stored_shape(rows, length)
    b_lines, per_word = stored_shape(columns, length)[1], values_in_word(b)
    line_words, b_depth = depth // per_word, depth + _header(b)
    steps = (1, PANEL) if a_in_panels else (line_words, 1)  # to a's next line, and to its next word
    split_rows = rows >= columns
    row_start, row_stop = share(a_lines // PANEL, part, parts) if split_rows else (0, a_lines // PANEL)
    panel_start, panel_stop = (0, b_lines // PANEL) if split_rows else share(b_lines // PANEL, part, parts)
    row_start, row_stop = row_start * PANEL, min(rows, row_stop * PANEL)
    for top in range(row_start, row_stop, ROWS_IN_CACHE):
        bottom = min(top + ROWS_IN_CACHE, row_stop)
        for block in range(blocks):
            words = -(-min(DEPTH, length - block * DEPTH) // PANEL) * PANEL // per_word
            base, base_stride = (addend, addend_stride) if block == 0 else (out, columns)
            for column in range(panel_start * PANEL, panel_stop * PANEL, PANEL):
                panel = b + (block * b_lines + column) * b_depth
                side = b_scales + (block * b_lines + column), columns - column
                row = top
                while row < bottom:
                    line = a + ((block * a_lines + row - row % PANEL) * line_words + row % PANEL * steps[0])
                    scales = a_scales + (block * a_lines + row)
                    source, target = base + (row * base_stride + column), out + (row * columns + column)
                    if bottom - row < 3:
                        _finish(_one_line(line, steps[1], panel, words), scales[0], side, source, target)
                        row += 1
                        continue
                    for n in range(4):
                        prefetch(target + (n * columns + PANEL))
                    # A fourth line is always there to read. Fetching ahead costs 5%, so only one tile does.
                    if row == top:
                        s0, s1, s2, s3 = _four_lines(line, steps, panel, words, True)
                    else:
                        s0, s1, s2, s3 = _four_lines(line, steps, panel, words, False)
                    _finish(s0, scales[0], side, source, target)
                    _finish(s1, scales[1], side, source + base_stride, target + columns)
                    _finish(s2, scales[2], side, source + 2 * base_stride, target + 2 * columns)
                    if bottom - row > 3:
                        _finish(s3, scales[3], side, source + 3 * base_stride, target + 3 * columns)
                    row += 4


@inline
def _header(panel: Pointer) -> int:
    """Values that each line has before its own."""
    return 4 if values_in_word(panel) == 4 else 0


@inline
def _first_sums(panel: Pointer) -> tuple[tuple[Vector, Vector], Pointer]:
    if _header(panel):
        return (load_words(panel), load_words(panel + 4 * LANES)), panel + 4 * PANEL
    return (splat_word(0), splat_word(0)), panel


@inline
def _four_lines(
    line: Pointer, steps: tuple[int, int], panel: Pointer, words: int, fetch_ahead: bool
) -> tuple:
    s0, panel = _first_sums(panel)
    s1 = s2 = s3 = s0
    for _ in range(words):
        if fetch_ahead:
            prefetch(panel + DEPTH * PANEL)
        s0, s1 = _add_products(s0, line[0], panel), _add_products(s1, line[steps[0]], panel)
        s2, s3 = _add_products(s2, line[2 * steps[0]], panel), _add_products(s3, line[3 * steps[0]], panel)
        line, panel = line + steps[1], panel + PANEL * values_in_word(panel)
    return s0, s1, s2, s3


@inline
def _one_line(line: Pointer, step: int, panel: Pointer, words: int) -> tuple:
    sums, panel = _first_sums(panel)
    for _ in range(words):
        prefetch(panel + DEPTH * PANEL)
        sums = _add_products(sums, line[0], panel)
        line, panel = line + step, panel + PANEL * values_in_word(panel)
    return sums


@inline
def _add_products(sums: tuple, word: int, panel: Pointer) -> tuple[Vector, Vector]:
    words, right = splat_word(word), panel + LANES * values_in_word(panel)
    return add_word_products(sums[0], words, panel), add_word_products(sums[1], words, right)


@inline
def _finish(sums: tuple, scale: float, side: tuple[Pointer, int], addend: Pointer, out: Pointer) -> None:
    scales, width = side  # the panel's scales, and the number of columns from here on
    left, right = load_panel(addend, width)
    left = multiply_add(to_floats(sums[0]) * scale, load(scales), left)
    right = multiply_add(to_floats(sums[1]) * scale, load(scales + LANES), right)
    store_first(out, width, left)
    store_first(out + LANES, width - LANES, right)
