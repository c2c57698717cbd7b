"""Operations on one token's row. Widths are multiples of LANES."""

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    exp,
    inline,
    largest,
    load,
    load_first,
    maximum,
    routine,
    splat,
    store,
    store_first,
    total,
    totals,
)


@routine
def normalize(row: Pointer, width: int, gain: Pointer, bias: Pointer, epsilon: float, out: Pointer) -> float:
    """LayerNorm. Leaves `row` with mean 0 and variance 1, and returns the factor that scaled it."""
    sums = squares = splat(0.0)
    for k in range(0, width, LANES):
        sums += load(row + k)
    mean = total(sums) / np.float32(width)
    for k in range(0, width, LANES):
        centred = load(row + k) - mean
        squares += centred * centred
    factor = np.float32(1) / np.sqrt(total(squares) / np.float32(width) + np.float32(epsilon))
    for k in range(0, width, LANES):
        normalized = (load(row + k) - mean) * factor
        store(row + k, normalized)
        store(out + k, normalized * load(gain + k) + load(bias + k))
    return factor


@routine
def exponentiate(scores: Pointer, count: int) -> tuple[float, float]:
    """Replaces the scores, any number of them, by exp(score - peak). Returns the peak and the new sum."""
    whole = count - count % LANES
    last = load_first(scores + whole, count - whole, -np.inf)
    peaks = other_peaks = last
    for k in range(0, whole, LANES):
        peaks, other_peaks = other_peaks, maximum(peaks, load(scores + k))  # two chains run at once
    peak = largest(maximum(peaks, other_peaks))
    sums = exp(last - peak)
    if whole < count:
        store_first(scores + whole, count - whole, sums)
    for k in range(0, whole, LANES):
        values = exp(load(scores + k) - peak)
        store(scores + k, values)
        sums += values
    return peak, total(sums)


@inline
def dot_products(
    query: Pointer,
    table: Pointer,
    stride: int,
    slots: Pointer,
    count: int,
    width: int,
    scale: float,
    out: Pointer,
) -> None:
    """out[j] = scale * query . table[slots[j]]. It may write three values past `count`."""
    for j in range(0, count, 4):
        first, second = table + slots[j] * stride, table + slots[min(j + 1, count - 1)] * stride
        third, fourth = (
            table + slots[min(j + 2, count - 1)] * stride,
            table + slots[min(j + 3, count - 1)] * stride,
        )
        a = b = c = d = splat(0.0)
        for k in range(0, width, LANES):
            q = load(query + k)
            a, b = a + q * load(first + k), b + q * load(second + k)
            c, d = c + q * load(third + k), d + q * load(fourth + k)
        w, x, y, z = totals(a * scale, b * scale, c * scale, d * scale)
        out[j], out[j + 1], out[j + 2], out[j + 3] = w, x, y, z


@inline
def weighted_sum(
    weights: Pointer,
    table: Pointer,
    stride: int,
    slots: Pointer,
    count: int,
    width: int,
    scale: float,
    out: Pointer,
) -> None:
    """out = scale * the sum over j of weights[j] * table[slots[j]]."""
    wide = width - width % (4 * LANES)
    for k in range(0, wide, 4 * LANES):
        a = b = c = d = splat(0.0)
        for j in range(count):
            row, weight = table + (slots[j] * stride + k), weights[j]
            a, b = a + load(row) * weight, b + load(row + LANES) * weight
            c, d = c + load(row + 2 * LANES) * weight, d + load(row + 3 * LANES) * weight
        store(out + k, a * scale)
        store(out + (k + LANES), b * scale)
        store(out + (k + 2 * LANES), c * scale)
        store(out + (k + 3 * LANES), d * scale)
    for k in range(wide, width, LANES):
        a = splat(0.0)
        for j in range(count):
            a += load(table + (slots[j] * stride + k)) * weights[j]
        store(out + k, a * scale)


@routine
def attend(
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    slots: Pointer,
    count: int,
    sizes: tuple[int, int, int],
    scores: Pointer,
    out: Pointer,
) -> None:
    """One token's heads over the `count` keys that `slots` lists. `scores` is room for heads rows of them."""
    heads, d_k, d_v = sizes
    room = score_room(count)
    if count == 0:
        for k in range(0, heads * d_v, LANES):
            store(out + k, splat(0.0))
        return
    # A stage at a time, so that the processor overlaps the heads.
    for head in range(heads):
        offset = head * d_k
        dot_products(
            query + offset,
            keys + offset,
            heads * d_k,
            slots,
            count,
            d_k,
            1 / np.sqrt(d_k),
            scores + head * room,
        )
        store(scores + (head * room + count), splat(-np.inf))  # whole vectors spare a slow masked store
    for head in range(heads):
        scores[head * room + room - 1] = 1 / exponentiate(scores + head * room, count + -count % LANES)[1]
    for head in range(heads):
        weights, offset = scores + head * room, head * d_v
        weighted_sum(
            weights, values + offset, heads * d_v, slots, count, d_v, weights[room - 1], out + offset
        )


@register_jitable
def score_room(count: int) -> int:
    return count + LANES
