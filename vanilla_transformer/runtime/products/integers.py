"""Matrix products in integers: on AVX2, 16 bits run at 1.5 times the rate of float32, and 8 bits at twice.

Both operands are packed first. Each row is cut along K into blocks of at most DEPTH values. A block is
divided by a scale of its own and rounded to integers. The product multiplies block by block in integers,
applies the two scales, and adds up the results in float32.

The processor multiplies 32 bits at a time: a group of two int16 or of four bytes. A packed matrix has
scales [blocks, rows], and its groups lie in one of two orders:

- row by row: [blocks, rows, groups];
- in panels: [blocks, rows / PANEL, groups, PANEL]. A panel interleaves PANEL rows, so that two vector
  loads fetch the same group of them all.

In 16 bits (training), a block is scaled to a Euclidean norm just under 2^15. By the Cauchy-Schwarz
inequality, no dot product of two blocks overflows 32 bits. The relative error, about 1e-4, is a tenth of
bfloat16's. training_kernels/int16_rounding.py packs both operands.

In 8 bits (decoding), the processor multiplies unsigned by signed bytes, so the activations are stored with
BYTE_OFFSET added. That makes each dot product too large by BYTE_OFFSET times the sum of the block's
weights. So each block of weights is preceded by a correction, the negative of that amount as an int32,
and its dot products start from there instead of from zero. backends/packing.py packs the weights.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import Vector
from vanilla_transformer.runtime.simd.floats import (
    largest,
    load,
    load_first,
    maximum,
    multiply_add,
    prefetch,
    splat,
    store_first,
)
from vanilla_transformer.runtime.simd.packed_integers import (
    add_group_products,
    load_groups,
    splat_group,
    store_bytes,
    to_floats,
    values_per_group,
)
from vanilla_transformer.runtime.simd.pointers import Pointer
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import BYTE_OFFSET, DEPTH, LANES, PANEL, stored_shape

ROWS_IN_CACHE = 256  # this many rows of `a` meet every panel of `b` before the next rows are read
CORRECTION_BYTES = 4

PanelRow = tuple[Vector, Vector]  # PANEL values side by side: the left half and the right half

register_jitable(stored_shape)


class Strides(NamedTuple):
    """Distances in the packed `a`, counted in groups. They let one loop read either order."""

    next_row: int
    next_group: int


class TileColumns(NamedTuple):
    """The columns of the output that one panel of `b` yields."""

    scales: Pointer  # one for each column
    remaining: int  # columns up to the output's right edge; the last panel may have fewer than PANEL


@inline
def load_panel_row(values: Pointer, count: int) -> PanelRow:
    """Reads PANEL floats. If `count` is smaller, it reads that many and fills up with zeros."""
    if count >= PANEL:
        return load(values), load(values + LANES)
    return load_first(values, count, 0.0), load_first(values + LANES, count - LANES, 0.0)


@routine
def quantize_to_bytes(
    x: Pointer, M: int, K: int, out: Pointer, scales: Pointer, part: int, parts: int
) -> None:
    """Packs the activations x[M, K] row by row in 8 bits. A block's largest magnitude becomes 127."""
    blocks, padded_rows, depth = stored_shape(M, K)
    start, stop = share(M, part, parts)
    for row in range(start, stop):
        for block in range(blocks):
            values, count = x + (row * K + block * DEPTH), min(DEPTH, K - block * DEPTH)
            peaks = splat(1e-20)  # so that a block of zeros is not divided by zero
            for k in range(0, count, LANES):
                peaks = maximum(peaks, maximum(load(values + k), splat(0.0) - load(values + k)))
            scale = scales[block * padded_rows + row] = largest(peaks) / np.float32(127)
            inverse, offset = splat(np.float32(1) / scale), splat(np.float32(BYTE_OFFSET))
            for k in range(0, count, PANEL):
                left, right = load_panel_row(values + k, count - k)
                target = out + ((block * padded_rows + row) * depth + k)
                store_bytes(target, multiply_add(left, inverse, offset), multiply_add(right, inverse, offset))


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
    """out = addend + a b^T, in tiles of 4 rows by PANEL columns.

    `a` points to whole groups, as int32. `b` is in panels, and its type, int16 or int8, says how wide the
    values of both are. The addend's rows lie `addend_stride` apart, so a stride of 0 adds a bias.
    """
    M, N, K = shape
    blocks, a_rows, depth = stored_shape(M, K)  # the rows are padded to whole panels
    b_rows, per_group = stored_shape(N, K)[1], values_per_group(b)
    row_groups, b_depth = depth // per_group, depth + _correction_size(b)
    strides = Strides(1, PANEL) if a_in_panels else Strides(row_groups, 1)
    split_rows = M >= N  # the parts divide the longer side of the output between them
    row_start, row_stop = share(a_rows // PANEL, part, parts) if split_rows else (0, a_rows // PANEL)
    panel_start, panel_stop = (0, b_rows // PANEL) if split_rows else share(b_rows // PANEL, part, parts)
    row_start, row_stop = row_start * PANEL, min(M, row_stop * PANEL)
    for top in range(row_start, row_stop, ROWS_IN_CACHE):
        bottom = min(top + ROWS_IN_CACHE, row_stop)
        for block in range(blocks):
            groups = -(-min(DEPTH, K - block * DEPTH) // PANEL) * PANEL // per_group
            # The first block adds to the addend, and each later one to the sum so far.
            base, base_stride = (addend, addend_stride) if block == 0 else (out, N)
            for column in range(panel_start * PANEL, panel_stop * PANEL, PANEL):
                panel = b + (block * b_rows + column) * b_depth
                columns = TileColumns(b_scales + (block * b_rows + column), N - column)
                row = top
                while row < bottom:
                    place = row % PANEL  # in its panel
                    a_row = a + ((block * a_rows + row - place) * row_groups + place * strides.next_row)
                    scales = a_scales + (block * a_rows + row)
                    source, target = base + (row * base_stride + column), out + (row * N + column)
                    if bottom - row < 3:
                        sums = _one_row(a_row, strides, panel, groups)
                        _scale_and_store(sums, scales[0], columns, source, target)
                        row += 1
                        continue
                    for n in range(4):
                        prefetch(target + (n * N + PANEL))
                    # If only three rows are left, the padding supplies a fourth, whose sums are dropped.
                    # Prefetching the next panel costs 5%, so only the first tile does it.
                    if row == top:
                        s0, s1, s2, s3 = _four_rows(a_row, strides, panel, groups, True)
                    else:
                        s0, s1, s2, s3 = _four_rows(a_row, strides, panel, groups, False)
                    _scale_and_store(s0, scales[0], columns, source, target)
                    _scale_and_store(s1, scales[1], columns, source + base_stride, target + N)
                    _scale_and_store(s2, scales[2], columns, source + 2 * base_stride, target + 2 * N)
                    if bottom - row > 3:
                        _scale_and_store(s3, scales[3], columns, source + 3 * base_stride, target + 3 * N)
                    row += 4


@inline
def _correction_size(b: Pointer) -> int:
    """How many elements of `b` the correction before a block takes up. Only int8 has one."""
    return CORRECTION_BYTES if values_per_group(b) == 4 else 0


@inline
def _starting_sums(panel: Pointer) -> tuple[PanelRow, Pointer]:
    """The panel's corrections, or zeros if it has none, and a pointer to its first weights."""
    if _correction_size(panel):
        corrections = load_groups(panel), load_groups(panel + CORRECTION_BYTES * LANES)
        return corrections, panel + CORRECTION_BYTES * PANEL
    return (splat_group(0), splat_group(0)), panel


@inline
def _four_rows(
    a: Pointer, strides: Strides, panel: Pointer, groups: int, prefetch_next_panel: bool
) -> tuple[PanelRow, PanelRow, PanelRow, PanelRow]:
    """The integer sums of a tile over one block."""
    s0, panel = _starting_sums(panel)
    s1 = s2 = s3 = s0
    next_row = strides.next_row
    for _ in range(groups):
        if prefetch_next_panel:
            prefetch(panel + DEPTH * PANEL)
        s0, s1 = _add_products(s0, a[0], panel), _add_products(s1, a[next_row], panel)
        s2, s3 = _add_products(s2, a[2 * next_row], panel), _add_products(s3, a[3 * next_row], panel)
        a, panel = a + strides.next_group, panel + PANEL * values_per_group(panel)
    return s0, s1, s2, s3


@inline
def _one_row(a: Pointer, strides: Strides, panel: Pointer, groups: int) -> PanelRow:
    sums, panel = _starting_sums(panel)
    for _ in range(groups):
        prefetch(panel + DEPTH * PANEL)
        sums = _add_products(sums, a[0], panel)
        a, panel = a + strides.next_group, panel + PANEL * values_per_group(panel)
    return sums


@inline
def _add_products(sums: PanelRow, a_group: int, panel: Pointer) -> PanelRow:
    """Adds the dot products of one group of `a` with the matching group of each row in the panel."""
    repeated, right_half = splat_group(a_group), panel + LANES * values_per_group(panel)
    return add_group_products(sums[0], repeated, panel), add_group_products(sums[1], repeated, right_half)


@inline
def _scale_and_store(
    sums: PanelRow, row_scale: float, columns: TileColumns, addend: Pointer, out: Pointer
) -> None:
    """For one row of a tile: out = addend + sums * the row's scale * each column's scale."""
    left, right = load_panel_row(addend, columns.remaining)
    left = multiply_add(to_floats(sums[0]) * row_scale, load(columns.scales), left)
    right = multiply_add(to_floats(sums[1]) * row_scale, load(columns.scales + LANES), right)
    store_first(out, columns.remaining, left)
    store_first(out + LANES, columns.remaining - LANES, right)
