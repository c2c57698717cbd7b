"""A linear layer in float32, on torch's own weights as they lie in memory, for models that may change.

With the few rows of a decoding step, BLAS spends most of its time repacking the weights. Each sum here
is taken in one order whatever the number of rows, so a sentence's result does not depend on its batch.
"""

from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import Vector
from vanilla_transformer.runtime.simd.floats import load, prefetch, splat, totals
from vanilla_transformer.runtime.simd.pointers import Matrix, Pointer
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import LANES

K_BLOCK = 512  # four rows of this many inputs stay in the first-level cache
WEIGHTS_IN_CACHE = 49152  # this many weights meet every row of x before the next ones are read

PerColumn = tuple[Vector, Vector, Vector]  # a vector for each column of a tile
ColumnSums = tuple[float, float, float, float]  # a sum for each row of a tile


@routine
def linear(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    shape: tuple[int, int, int],
    out: Pointer,
    part: int,
    parts: int,
) -> None:
    """out = x weight^T + bias, in tiles of 4 rows by 3 columns.

    `weight` points to float32 or bfloat16. Vectors run along K, which must be a multiple of LANES.
    """
    M, N, K = shape
    start, stop = share(N, part, parts)
    columns_at_once = 3 if M <= 4 else max(1, WEIGHTS_IN_CACHE // K // 3) * 3
    for left in range(start, stop, columns_at_once):
        right = min(left + columns_at_once, stop)
        for row in range(0, M, 4):
            # Past an edge, a tile repeats its last row or column and drops those sums.
            height = min(4, M - row)
            for offset in range(0, K, K_BLOCK):
                x_row, to_last, count = x + (row * K + offset), (height - 1) * K, min(K_BLOCK, K - offset)
                x_rows = x_row, x_row + min(K, to_last), x_row + min(2 * K, to_last), x_row + to_last
                for column in range(left, right, 3):
                    width = min(3, right - column)
                    first = weight + (column * K + offset)
                    weight_rows = first, first + min(1, width - 1) * K, first + (width - 1) * K
                    # The next tile's weights are prefetched in the order in which they lie in memory.
                    ahead = first + (3 * K + 2 * offset + 1024)
                    if height == 1:
                        sums = _one_row(x_row, weight_rows, count, ahead)
                    else:
                        sums = _four_rows(x_rows, weight_rows, count, ahead)
                    target = Matrix(out + (row * N + column), N)
                    # The first block adds to the bias, and each later one to the sum so far.
                    addend = target if offset else Matrix(bias + column, 0)
                    _store_column(sums[0], 0, addend, target, height)
                    if width > 1:
                        _store_column(sums[1], 1, addend, target, height)
                    if width > 2:
                        _store_column(sums[2], 2, addend, target, height)


@inline
def _four_rows(
    x_rows: tuple[Pointer, ...], weight_rows: tuple[Pointer, ...], count: int, ahead: Pointer
) -> tuple[ColumnSums, ...]:
    a = b = c = d = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, count, LANES):
        weights = _load_weights(weight_rows, k, ahead)
        a = _add_products(a, load(x_rows[0] + k), weights)
        b = _add_products(b, load(x_rows[1] + k), weights)
        c = _add_products(c, load(x_rows[2] + k), weights)
        d = _add_products(d, load(x_rows[3] + k), weights)
    return totals(a[0], b[0], c[0], d[0]), totals(a[1], b[1], c[1], d[1]), totals(a[2], b[2], c[2], d[2])


@inline
def _one_row(
    x_row: Pointer, weight_rows: tuple[Pointer, ...], count: int, ahead: Pointer
) -> tuple[ColumnSums, ...]:
    """Each sum is repeated four times, as Numba needs the same type from here as from `_four_rows`."""
    a = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, count, LANES):
        a = _add_products(a, load(x_row + k), _load_weights(weight_rows, k, ahead))
    first, second, third, _ = totals(a[0], a[1], a[2], a[2])
    return (first, first, first, first), (second, second, second, second), (third, third, third, third)


@inline
def _load_weights(weight_rows: tuple[Pointer, ...], k: int, ahead: Pointer) -> PerColumn:
    """Also prefetches as many later weights as it loads."""
    prefetch(ahead + 3 * k)
    prefetch(ahead + (3 * k + 12))
    return load(weight_rows[0] + k), load(weight_rows[1] + k), load(weight_rows[2] + k)


@inline
def _add_products(sums: PerColumn, x: Vector, weights: PerColumn) -> PerColumn:
    return sums[0] + x * weights[0], sums[1] + x * weights[1], sums[2] + x * weights[2]


@inline
def _store_column(sums: ColumnSums, column: int, addend: Matrix, out: Matrix, height: int) -> None:
    """For one column of a tile: out = addend + sums."""
    out.values[column] = addend.values[column] + sums[0]
    if height > 1:
        out.values[column + out.stride] = addend.values[column + addend.stride] + sums[1]
    if height > 2:
        out.values[column + 2 * out.stride] = addend.values[column + 2 * addend.stride] + sums[2]
    if height > 3:
        out.values[column + 3 * out.stride] = addend.values[column + 3 * addend.stride] + sums[3]
