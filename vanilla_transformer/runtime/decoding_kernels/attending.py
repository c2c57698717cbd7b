"""Attention of one token to the keys and values in a list of slots."""

import numpy as np
from numba.extending import register_jitable

from vanilla_transformer.runtime.alignment import CACHE_LINE
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES
from vanilla_transformer.runtime.simd.floats import (
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
    store_totals,
)
from vanilla_transformer.runtime.simd.pointers import Matrix, Pointer
from vanilla_transformer.runtime.simd.rows import exponentiate, peak_of
from vanilla_transformer.runtime.sizes import scores_size

KEYS_AHEAD = 8

register_jitable(scores_size)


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
    """`sizes` is (heads, d_k, d_v). `scores` is scratch: `scores_size(count)` floats for each head."""
    heads, d_k, d_v = sizes
    stride, padded = scores_size(count), count + -count % LANES
    if count == 0:
        for k in range(0, heads * d_v, LANES):
            store_first(out + k, heads * d_v - k, splat(0.0))
        return
    # Each stage runs for all heads before the next begins, so that the processor can overlap the heads.
    for j in range(min(count, KEYS_AHEAD)):
        _fetch(keys + slots[j] * heads * d_k, heads * d_k)
    for j in range(0, count, 4):
        for later in range(j + KEYS_AHEAD, min(count, j + KEYS_AHEAD + 4)):
            _fetch(keys + slots[later] * heads * d_k, heads * d_k)
        for later in range(j, min(count, j + 4)):
            _fetch(values + slots[later] * heads * d_v, heads * d_v)
        _score_four_keys(
            query,
            Matrix(keys, heads * d_k),
            slots + j,
            count - j,
            (heads, d_k),
            scale,
            Matrix(scores + j, stride),
        )
    for head in range(heads):  # padding the scores to whole vectors spares a slow masked store
        store(scores + (head * stride + count), splat(-np.inf))
    for head in range(heads):
        weights = scores + head * stride
        mass = exponentiate(weights, padded, peak_of(weights, padded), 1.0, True)
        weights[stride - 1] = np.float32(1) / mass  # kept in the spare last place until the next stage
    _weighted_sums(Matrix(scores, stride), Matrix(values, heads * d_v), slots, count, d_v, out)


@routine
def keep_weights(scores: Pointer, heads: int, count: int, out: Matrix) -> None:
    """Each head's weights, from what `attend` has left in its scratch."""
    stride = scores_size(count)
    for head in range(heads):
        for j in range(count):
            out.values[head * out.stride + j] = scores[head * stride + j] * scores[(head + 1) * stride - 1]


@inline
def _fetch(row: Pointer, width: int) -> None:
    """Slots lie apart, so the processor does not foresee the reads."""
    for k in range(0, width, CACHE_LINE // 4):
        prefetch(row + k)


@inline
def _score_four_keys(
    query: Pointer,
    keys: Matrix,
    slots: Pointer,
    left: int,
    sizes: tuple[int, int],
    scale: float,
    scores: Matrix,
) -> None:
    """In all heads. If fewer keys are `left`, the last one is repeated."""
    heads, d_k = sizes
    first, second = keys.values + slots[0] * keys.stride, keys.values + slots[min(1, left - 1)] * keys.stride
    third = keys.values + slots[min(2, left - 1)] * keys.stride
    fourth = keys.values + slots[min(3, left - 1)] * keys.stride
    rest = d_k & (LANES - 1)
    for head in range(heads):
        a = b = c = d = splat(0.0)
        end = (head + 1) * d_k - rest
        for k in range(head * d_k, end, LANES):
            q = load(query + k) * scale
            a, b = a + q * load(first + k), b + q * load(second + k)
            c, d = c + q * load(third + k), d + q * load(fourth + k)
        if rest:
            q = load_first(query + end, rest, 0.0) * scale
            a, b = a + q * load_first(first + end, rest, 0.0), b + q * load_first(second + end, rest, 0.0)
            c, d = c + q * load_first(third + end, rest, 0.0), d + q * load_first(fourth + end, rest, 0.0)
        store_totals(scores.values + head * scores.stride, a, b, c, d)


@inline
def _weighted_sums(
    weights: Matrix, values: Matrix, slots: Pointer, count: int, d_v: int, out: Pointer
) -> None:
    """Four vectors at a time where it can, two of each head, so that no sum waits for the last."""
    last, done = weights.stride - 1, 0
    if d_v % (2 * LANES) == 0:
        done = values.stride - values.stride % (4 * LANES)
        for k in range(0, done, 4 * LANES):
            left = weights.values + k // d_v * weights.stride
            right = weights.values + (k + 2 * LANES) // d_v * weights.stride
            a = b = c = d = splat(0.0)
            for j in range(count):
                row = values.values + (slots[j] * values.stride + k)
                a, b = a + load(row) * left[j], b + load(row + LANES) * left[j]
                c, d = c + load(row + 2 * LANES) * right[j], d + load(row + 3 * LANES) * right[j]
            store(out + k, a * left[last])
            store(out + (k + LANES), b * left[last])
            store(out + (k + 2 * LANES), c * right[last])
            store(out + (k + 3 * LANES), d * right[last])
    while done < values.stride:
        own, width = weights.values + done // d_v * weights.stride, min(LANES, d_v - done % d_v)
        a = splat(0.0)
        for j in range(count):
            a += load_first(values.values + (slots[j] * values.stride + done), width, 0.0) * own[j]
        store_first(out + done, width, a * own[last])
        done += width
