"""Operations on one token's row. Widths are multiples of LANES."""

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.floats import (
    exp,
    largest,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    total,
    totals,
)
from vanilla_transformer.runtime.simd.pointers import Pointer
from vanilla_transformer.runtime.sizes import LANES, scores_size

register_jitable(scores_size)


@routine
def normalize(row: Pointer, width: int, gain: Pointer, bias: Pointer, epsilon: float, out: Pointer) -> float:
    """LayerNorm into `out`. Leaves `row` with mean 0 and variance 1, and returns 1 / its deviation."""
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
    for k in range(0, whole, LANES):  # two maxima take turns, so that no comparison waits for the last
        peaks, other_peaks = other_peaks, maximum(peaks, load(scores + k))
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
    scale: float,
    scores: Pointer,
    out: Pointer,
) -> None:
    """Attention of one token, in all heads, to the `count` rows of `keys` and `values` that `slots` lists.

    `sizes` is (heads, d_k, d_v). `scores` is scratch memory with `scores_size(count)` floats for each head.
    """
    heads, d_k, d_v = sizes
    stride = scores_size(count)
    if count == 0:
        for k in range(0, heads * d_v, LANES):
            store(out + k, splat(0.0))
        return
    # Each stage runs for all heads before the next begins, so that the processor can overlap the heads.
    for head in range(heads):
        offset = head * d_k
        dot_products(
            query + offset,
            keys + offset,
            heads * d_k,
            slots,
            count,
            d_k,
            scale,
            scores + head * stride,
        )
        # Padding the scores to whole vectors spares `exponentiate` a slow masked store.
        store(scores + (head * stride + count), splat(-np.inf))
    for head in range(heads):
        weights = scores + head * stride
        _, mass = exponentiate(weights, count + -count % LANES)
        weights[stride - 1] = 1 / mass  # kept in the spare last place until the next stage
    for head in range(heads):
        weights, offset = scores + head * stride, head * d_v
        weighted_sum(
            weights, values + offset, heads * d_v, slots, count, d_v, weights[stride - 1], out + offset
        )
