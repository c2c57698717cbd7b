"""Attention and its gradients, one sentence and one head at a time.

Scores are kept as [keys, queries], so that a vector holds eight queries and the softmax needs no
sum across lanes. A matrix is passed as a pointer and the distance between its rows.
"""

import numpy as np
from numba import prange

from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    exp,
    fill_first,
    floats_at,
    inline,
    int64s_at,
    load,
    maximum,
    parallel_kernel,
    prefetch,
    routine,
    share,
    splat,
    store,
    transpose_square,
)

Matrix = tuple[Pointer, int]


def scratch_size(queries: int, keys: int, d_head: int) -> int:
    return (queries + -queries % LANES) * (2 * keys + d_head)


@parallel_kernel
def attention(parts: int, batch: tuple, sizes: tuple, inputs: tuple, out: int, gradients: tuple) -> None:
    """Forward into `out`; or, given somewhere to put `gradients`, backward from the gradient in `out`."""
    for part in prange(parts):
        _sentences(np.int64(part), parts, batch, sizes, inputs, out, gradients)


@routine
def _sentences(
    part: int, parts: int, batch: tuple, sizes: tuple, inputs: tuple, out: int, gradients: tuple
) -> None:
    sentences, causal, query_starts, key_starts, scratch, scratch_step = batch
    heads, d_k, d_v = sizes
    start, stop = share(sentences, part, parts)
    for sentence in range(start, stop):
        first_query, first_key = int64s_at(query_starts)[sentence], int64s_at(key_starts)[sentence]
        query_count = int64s_at(query_starts)[sentence + 1] - first_query
        key_count = int64s_at(key_starts)[sentence + 1] - first_key
        room = query_count + -query_count % LANES
        weights = floats_at(scratch) + part * scratch_step, room  # [keys, queries]
        score_gradients = weights[0] + key_count * room, room
        transposed = score_gradients[0] + key_count * room, room  # [d_head, queries]
        scale = 1 / np.sqrt(d_k)
        for head in range(heads):
            queries = _head(inputs[0], first_query, head, heads, d_k)
            keys = _head(inputs[1], first_key, head, heads, d_k)
            values = _head(inputs[2], first_key, head, heads, d_v)
            result = _head(out, first_query, head, heads, d_v)
            _fetch_ahead(inputs[0], first_query, query_count, head, heads, d_k)
            _fetch_ahead(inputs[1], first_key, key_count, head, heads, d_k)
            _fetch_ahead(inputs[2], first_key, key_count, head, heads, d_v)
            _fetch_ahead(out, first_query, query_count, head, heads, d_v)
            # The backward pass computes the weights again, which is cheaper than storing them.
            _transpose(queries, query_count, d_k, transposed)
            _product(keys, False, transposed, (key_count, room, d_k), scale, weights)
            _softmax(weights, key_count, causal)
            if not gradients[0]:
                _product(weights, True, values, (query_count, d_v, key_count), 1.0, result)
                continue
            _fetch_ahead(gradients[0], first_query, query_count, head, heads, d_k)
            _fetch_ahead(gradients[1], first_key, key_count, head, heads, d_k)
            _fetch_ahead(gradients[2], first_key, key_count, head, heads, d_v)
            _transpose(result, query_count, d_v, transposed)
            _product(values, False, transposed, (key_count, room, d_v), 1.0, score_gradients)
            _softmax_backward(weights, score_gradients, key_count)
            target = _head(gradients[0], first_query, head, heads, d_k)
            _product(score_gradients, True, keys, (query_count, d_k, key_count), scale, target)
            target = _head(gradients[1], first_key, head, heads, d_k)
            _product(score_gradients, False, queries, (key_count, d_k, query_count), scale, target)
            target = _head(gradients[2], first_key, head, heads, d_v)
            _product(weights, False, result, (key_count, d_v, query_count), 1.0, target)


@inline
def _head(address: int, first_row: int, head: int, heads: int, width: int) -> Matrix:
    return floats_at(address) + (first_row * heads + head) * width, heads * width


@routine
def _fetch_ahead(address: int, first_row: int, rows: int, head: int, heads: int, width: int) -> None:
    """Each head asks for its share of the next sentence, as the processor does not foresee strided reads."""
    share_start = floats_at(address) + ((first_row + rows) * heads + head * rows) * width
    for k in range(0, rows * width, 2 * LANES):
        prefetch(share_start + k)


@routine
def _transpose(matrix: Matrix, rows: int, columns: int, out: Matrix) -> None:
    """Spare lanes repeat the last query. Their results are never read."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            source, target = matrix[0] + (row * matrix[1] + column), out[0] + (column * out[1] + row)
            transpose_square(source, matrix[1], rows - row, target, out[1])


@routine
def _softmax(scores: Matrix, keys: int, causal: int) -> None:
    room = scores[1]
    for query in range(0, room, LANES):
        column, peak, mass = scores[0] + query, splat(-np.inf), splat(0.0)
        for key in range(keys):  # the first key - query lanes hold queries that come before this key
            peak = maximum(peak, fill_first(load(column + key * room), causal * (key - query), -np.inf))
        for key in range(keys):
            weight = fill_first(exp(load(column + key * room) - peak), causal * (key - query), 0.0)
            store(column + key * room, weight)
            mass += weight
        inverse = splat(1.0) / mass
        for key in range(keys):
            store(column + key * room, load(column + key * room) * inverse)


@routine
def _softmax_backward(weights: Matrix, gradients: Matrix, keys: int) -> None:
    """Turns the weights' gradients into the scores'."""
    room = weights[1]
    for query in range(0, room, LANES):
        expected = splat(0.0)
        for k in range(query, keys * room, room):
            expected += load(weights[0] + k) * load(gradients[0] + k)
        for k in range(query, keys * room, room):
            store(gradients[0] + k, load(weights[0] + k) * (load(gradients[0] + k) - expected))


@inline
def _product(a: Matrix, transpose_a: bool, b: Matrix, shape: tuple, scale: float, out: Matrix) -> None:
    row_step, step = (1, a[1]) if transpose_a else (a[1], 1)
    _strided_product(a[0], row_step, step, b, shape, scale, out)


@routine
def _strided_product(
    a: Pointer, row_step: int, step: int, b: Matrix, shape: tuple, scale: float, out: Matrix
) -> None:
    """out = scale * a b, in tiles of 4 x 16. Past an edge, a tile repeats its last row or its left half."""
    rows, columns, length = shape
    for r0 in range(0, rows, 4):
        r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
        for left in range(0, columns, 2 * LANES):
            right = min(left + LANES, columns - LANES)
            s0 = s1 = s2 = s3 = (splat(0.0), splat(0.0))
            for k in range(length):
                halves, line = (load(b[0] + (k * b[1] + left)), load(b[0] + (k * b[1] + right))), a + k * step
                s0, s1 = _add(s0, line[r0 * row_step], halves), _add(s1, line[r1 * row_step], halves)
                s2, s3 = _add(s2, line[r2 * row_step], halves), _add(s3, line[r3 * row_step], halves)
            _write(s0, scale, out[0] + r0 * out[1], left, right)
            _write(s1, scale, out[0] + r1 * out[1], left, right)
            _write(s2, scale, out[0] + r2 * out[1], left, right)
            _write(s3, scale, out[0] + r3 * out[1], left, right)


@inline
def _add(sums: tuple, factor: float, halves: tuple) -> tuple:
    return sums[0] + halves[0] * factor, sums[1] + halves[1] * factor


@inline
def _write(sums: tuple, scale: float, row: Pointer, left: int, right: int) -> None:
    store(row + left, sums[0] * scale)
    store(row + right, sums[1] * scale)
