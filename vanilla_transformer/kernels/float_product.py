"""A linear layer in float32, on torch's own weights as they lie in memory, for models that may change.

With the few rows of a decoding step, BLAS spends most of its time repacking the weights. Each sum here
is taken in one order whatever the number of rows, so a sentence's result does not depend on its batch.
"""

from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    inline,
    load,
    prefetch,
    routine,
    share,
    splat,
    totals,
)

DEPTH = 512  # four rows of this many inputs stay in the first-level cache
WEIGHTS_IN_CACHE = 49152  # all rows pass by this many weights before the next ones are read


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
    """out = x weight^T + bias. `weight` points to float32 or bfloat16; `length` is a multiple of LANES."""
    rows, columns, length = shape
    start, stop = share(columns, part, parts)
    group = 3 if rows <= 4 else max(1, WEIGHTS_IN_CACHE // length // 3) * 3
    for left in range(start, stop, group):
        right = min(left + group, stop)
        for row in range(0, rows, 4):
            # Past an edge, a tile repeats its last row or column and drops those sums.
            height = min(4, rows - row)
            for offset in range(0, length, DEPTH):
                line, last, count = (
                    x + (row * length + offset),
                    (height - 1) * length,
                    min(DEPTH, length - offset),
                )
                lines = line, line + min(length, last), line + min(2 * length, last), line + last
                for column in range(left, right, 3):
                    width = min(3, right - column)
                    first = weight + (column * length + offset)
                    weights = first, first + min(1, width - 1) * length, first + (width - 1) * length
                    ahead = first + (
                        3 * length + 2 * offset + 1024
                    )  # the next tile's weights, in memory order
                    if height == 1:
                        sums = _one_row(line, weights, count, ahead)
                    else:
                        sums = _four_rows(lines, weights, count, ahead)
                    target = out + (row * columns + column)
                    addend = (target, columns) if offset else (bias + column, 0)
                    _finish(sums[0], 0, addend, (target, columns), height)
                    if width > 1:
                        _finish(sums[1], 1, addend, (target, columns), height)
                    if width > 2:
                        _finish(sums[2], 2, addend, (target, columns), height)


@inline
def _four_rows(lines: tuple, weights: tuple, count: int, ahead: Pointer) -> tuple:
    a = b = c = d = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, count, LANES):
        w = _next_weights(weights, k, ahead)
        a = _add_products(a, load(lines[0] + k), w)
        b = _add_products(b, load(lines[1] + k), w)
        c = _add_products(c, load(lines[2] + k), w)
        d = _add_products(d, load(lines[3] + k), w)
    return totals(a[0], b[0], c[0], d[0]), totals(a[1], b[1], c[1], d[1]), totals(a[2], b[2], c[2], d[2])


@inline
def _one_row(line: Pointer, weights: tuple, count: int, ahead: Pointer) -> tuple:
    a = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, count, LANES):
        a = _add_products(a, load(line + k), _next_weights(weights, k, ahead))
    first, second, third, _ = totals(a[0], a[1], a[2], a[2])
    return (first, first, first, first), (second, second, second, second), (third, third, third, third)


@inline
def _next_weights(weights: tuple, k: int, ahead: Pointer) -> tuple[Vector, Vector, Vector]:
    prefetch(ahead + 3 * k)
    prefetch(ahead + (3 * k + 12))
    return load(weights[0] + k), load(weights[1] + k), load(weights[2] + k)


@inline
def _add_products(sums: tuple, x: Vector, weights: tuple) -> tuple[Vector, Vector, Vector]:
    return sums[0] + x * weights[0], sums[1] + x * weights[1], sums[2] + x * weights[2]


@inline
def _finish(
    sums: tuple, column: int, addend: tuple[Pointer, int], out: tuple[Pointer, int], height: int
) -> None:
    """One column of a tile. Each pointer comes with the distance between its rows."""
    (source, source_step), (target, step) = addend, out
    target[column] = source[column] + sums[0]
    if height > 1:
        target[column + step] = source[column + source_step] + sums[1]
    if height > 2:
        target[column + 2 * step] = source[column + 2 * source_step] + sums[2]
    if height > 3:
        target[column + 3 * step] = source[column + 3 * source_step] + sums[3]
