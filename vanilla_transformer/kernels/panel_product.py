"""A linear layer in float32, on a copy of the weights in panels: [columns / PANEL, length, PANEL].

The weights are read as one stream and no sum crosses lanes, so on narrow layers this is a third faster
than float_product.py. As there, a sum's order does not depend on the number of rows.
"""

from vanilla_transformer.kernels.integer_product import PANEL, load_panel
from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    inline,
    load,
    multiply_add,
    prefetch,
    routine,
    share,
    splat,
    store_first,
)

INPUTS_IN_CACHE = 65536  # this many pass by each panel before the next is read
AHEAD = 1024


@routine
def panel_linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    shape: tuple[int, int, int],
    out: Pointer,
    part: int,
    parts: int,
) -> None:
    rows, columns, length = shape
    start, stop = share(-(-columns // PANEL), part, parts)
    group = max(48, INPUTS_IN_CACHE // length // 4 * 4)
    for top in range(0, rows, group):
        bottom = min(top + group, rows)
        for column in range(start * PANEL, stop * PANEL, PANEL):
            panel, width = weight + column * length, columns - column
            biases = load_panel(bias + column, width)
            if bottom - top == 1:
                _write(
                    _one_row(x + top * length, panel, length, biases), out + (top * columns + column), width
                )
                continue
            # While the tiles pass by this panel, each asks for its share of the next.
            ahead, pace = panel + max(length * PANEL, AHEAD), -(-PANEL // -(-(bottom - top) // 4))
            for r0 in range(top, bottom, 4):  # past the last row, a tile repeats it
                r1, r2, r3 = min(r0 + 1, bottom - 1), min(r0 + 2, bottom - 1), min(r0 + 3, bottom - 1)
                prefetch(out + (r0 * columns + column + PANEL))
                prefetch(out + (r1 * columns + column + PANEL))
                prefetch(out + (r2 * columns + column + PANEL))
                prefetch(out + (r3 * columns + column + PANEL))
                s0 = s1 = s2 = s3 = biases
                for k in range(length):
                    prefetch(ahead)
                    ahead = ahead + pace
                    weights = panel + k * PANEL
                    s0, s1 = _add(s0, x[r0 * length + k], weights), _add(s1, x[r1 * length + k], weights)
                    s2, s3 = _add(s2, x[r2 * length + k], weights), _add(s3, x[r3 * length + k], weights)
                _write(s0, out + (r0 * columns + column), width)
                _write(s1, out + (r1 * columns + column), width)
                _write(s2, out + (r2 * columns + column), width)
                _write(s3, out + (r3 * columns + column), width)


@inline
def _one_row(x: Pointer, panel: Pointer, length: int, sums: tuple) -> tuple:
    for k in range(length):
        prefetch(panel + (k * PANEL + AHEAD))
        sums = _add(sums, x[k], panel + k * PANEL)
    return sums


@inline
def _add(sums: tuple, value: float, weights: Pointer) -> tuple:
    values = splat(value)
    return multiply_add(values, load(weights), sums[0]), multiply_add(values, load(weights + LANES), sums[1])


@inline
def _write(sums: tuple, out: Pointer, width: int) -> None:
    store_first(out, width, sums[0])
    store_first(out + LANES, width - LANES, sums[1])
