"""A linear layer in float32, on a copy of the weights that is packed in panels: [N / PANEL, K, PANEL].

The weights are read as one stream and no sum crosses lanes, so on narrow layers this is a third faster
than in_place.py. As there, a sum's order does not depend on the number of rows.
"""

from vanilla_transformer.runtime.products.integers import PanelRow, load_panel_row
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.floats import load, multiply_add, prefetch, splat, store_first
from vanilla_transformer.runtime.simd.pointers import Pointer
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import LANES, PANEL

INPUTS_IN_CACHE = 65536  # this many values of x meet every panel before the next ones are read
PREFETCH_DISTANCE = 1024  # weights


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
    """out = x weight^T + bias, in tiles of 4 rows by PANEL columns."""
    M, N, K = shape
    start, stop = share(-(-N // PANEL), part, parts)
    rows_at_once = max(48, INPUTS_IN_CACHE // K // 4 * 4)
    for top in range(0, M, rows_at_once):
        bottom = min(top + rows_at_once, M)
        for column in range(start * PANEL, stop * PANEL, PANEL):
            panel, remaining = weight + column * K, N - column
            biases = load_panel_row(bias + column, remaining)
            if bottom - top == 1:
                _store_row(_one_row(x + top * K, panel, K, biases), out + (top * N + column), remaining)
                continue
            # The tiles that use this panel prefetch the next one between them, each an equal share.
            tiles = -(-(bottom - top) // 4)
            ahead, prefetch_step = panel + max(K * PANEL, PREFETCH_DISTANCE), -(-PANEL // tiles)
            for r0 in range(top, bottom, 4):  # past the last row, a tile repeats it
                r1, r2, r3 = min(r0 + 1, bottom - 1), min(r0 + 2, bottom - 1), min(r0 + 3, bottom - 1)
                prefetch(out + (r0 * N + column + PANEL))
                prefetch(out + (r1 * N + column + PANEL))
                prefetch(out + (r2 * N + column + PANEL))
                prefetch(out + (r3 * N + column + PANEL))
                s0 = s1 = s2 = s3 = biases
                for k in range(K):
                    prefetch(ahead)
                    ahead = ahead + prefetch_step
                    weights = panel + k * PANEL
                    s0 = _add_products(s0, x[r0 * K + k], weights)
                    s1 = _add_products(s1, x[r1 * K + k], weights)
                    s2 = _add_products(s2, x[r2 * K + k], weights)
                    s3 = _add_products(s3, x[r3 * K + k], weights)
                _store_row(s0, out + (r0 * N + column), remaining)
                _store_row(s1, out + (r1 * N + column), remaining)
                _store_row(s2, out + (r2 * N + column), remaining)
                _store_row(s3, out + (r3 * N + column), remaining)


@inline
def _one_row(x: Pointer, panel: Pointer, K: int, sums: PanelRow) -> PanelRow:
    for k in range(K):
        prefetch(panel + (k * PANEL + PREFETCH_DISTANCE))
        sums = _add_products(sums, x[k], panel + k * PANEL)
    return sums


@inline
def _add_products(sums: PanelRow, value: float, weights: Pointer) -> PanelRow:
    values = splat(value)
    return multiply_add(values, load(weights), sums[0]), multiply_add(values, load(weights + LANES), sums[1])


@inline
def _store_row(sums: PanelRow, out: Pointer, remaining: int) -> None:
    """Stops at the output's right edge, which is `remaining` columns away."""
    store_first(out, remaining, sums[0])
    store_first(out + LANES, remaining - LANES, sums[1])
