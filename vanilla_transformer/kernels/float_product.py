"""A linear layer in float32, on torch's own weights as they lie in memory.

With the few rows of a decoding step, BLAS spends most of its time repacking the weights. Each sum here
is taken in one order whatever the number of rows, so a sentence's result does not depend on its batch.
"""

from .simd import LANES, Pointer, Vector, inline, load, prefetch, routine, share, splat, totals

WEIGHTS_IN_CACHE = 32768  # all rows pass by this many weights before the next ones are read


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
    group = max(1, WEIGHTS_IN_CACHE // length // 3) * 3
    for left in range(start, stop, group):
        right = min(left + group, stop)
        for row in range(0, rows, 4):
            # Past an edge, a tile repeats its last row or column and drops those sums.
            height = min(4, rows - row)
            line, last = x + row * length, (height - 1) * length
            lines = line, line + min(length, last), line + min(2 * length, last), line + last
            for column in range(left, right, 3):
                width = min(3, right - column)
                first = weight + column * length
                weights = first, first + min(1, width - 1) * length, first + (width - 1) * length
                sums = _one_row(line, weights, length) if height == 1 else _four_rows(lines, weights, length)
                target = out + (row * columns + column)
                _finish(sums[0], bias[column], target, columns, height)
                if width > 1:
                    _finish(sums[1], bias[column + 1], target + 1, columns, height)
                if width > 2:
                    _finish(sums[2], bias[column + 2], target + 2, columns, height)


@inline
def _four_rows(lines: tuple, weights: tuple, length: int) -> tuple:
    a = b = c = d = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, length, LANES):
        w = _next_weights(weights, k, length)
        a = _add_products(a, load(lines[0] + k), w)
        b = _add_products(b, load(lines[1] + k), w)
        c = _add_products(c, load(lines[2] + k), w)
        d = _add_products(d, load(lines[3] + k), w)
    return totals(a[0], b[0], c[0], d[0]), totals(a[1], b[1], c[1], d[1]), totals(a[2], b[2], c[2], d[2])


@inline
def _one_row(line: Pointer, weights: tuple, length: int) -> tuple:
    a = (splat(0.0), splat(0.0), splat(0.0))
    for k in range(0, length, LANES):
        a = _add_products(a, load(line + k), _next_weights(weights, k, length))
    first, second, third, _ = totals(a[0], a[1], a[2], a[2])
    return (first, first, first, first), (second, second, second, second), (third, third, third, third)


@inline
def _next_weights(weights: tuple, k: int, length: int) -> tuple[Vector, Vector, Vector]:
    ahead = weights[0] + (3 * (length + k) + 1024)  # runs through the next tile's weights in memory order
    prefetch(ahead)
    prefetch(ahead + 12)
    return load(weights[0] + k), load(weights[1] + k), load(weights[2] + k)


@inline
def _add_products(sums: tuple, x: Vector, weights: tuple) -> tuple[Vector, Vector, Vector]:
    return sums[0] + x * weights[0], sums[1] + x * weights[1], sums[2] + x * weights[2]


@inline
def _finish(sums: tuple, bias: float, out: Pointer, stride: int, height: int) -> None:
    out[0] = bias + sums[0]
    if height > 1:
        out[stride] = bias + sums[1]
    if height > 2:
        out[2 * stride] = bias + sums[2]
    if height > 3:
        out[3 * stride] = bias + sums[3]
