"""Reads one row of a matrix as float32. An embedding shares its matrix with the output layer's product."""

import numpy as np

from vanilla_transformer.runtime.records import Layout
from vanilla_transformer.runtime.simd.compiling import routine
from vanilla_transformer.runtime.simd.floats import float_of_bits
from vanilla_transformer.runtime.simd.pointers import Pointer, bfloats_at, floats_at, int8s_at
from vanilla_transformer.runtime.sizes import PANEL, stored_shape


@routine
def look_up(table: int, scales: Pointer, layout: int, rows: int, width: int, row: int, out: Pointer) -> None:
    """`weights.Need.shape` gives each layout's shape."""
    panel, place = row // PANEL, row % PANEL
    if layout == Layout.IN_PLACE:
        for k in range(width):
            out[k] = floats_at(table)[row * width + k]
    elif layout == Layout.BF16:
        for k in range(width):
            out[k] = float_of_bits(np.int64(bfloats_at(table)[row * width + k]) << 16)
    elif layout == Layout.PANELS:
        for k in range(width):
            out[k] = floats_at(table)[(panel * width + k) * PANEL + place]
    else:
        blocks, stored_rows, depth = stored_shape(rows, width)
        for block in range(blocks):
            # A panel holds four bytes of each row in turn, after one such group that is not a weight.
            start = (block * stored_rows + panel * PANEL) * (4 + depth) + 4 * (PANEL + place)
            scale = scales[block * stored_rows + row]
            for k in range(min(depth, width - block * depth)):
                out[block * depth + k] = scale * np.float32(
                    int8s_at(table)[start + (k & ~3) * PANEL + (k & 3)]
                )
