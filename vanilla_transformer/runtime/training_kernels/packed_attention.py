"""Attention and its gradients, one sentence and one head at a time.

The batch is packed: the sentences' tokens follow each other without padding, as [tokens, heads, d_head].
Scores are kept as [keys, queries], so that a vector holds eight queries and the softmax needs no
sum across lanes.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from vanilla_transformer.runtime.products.integers import PanelRow
from vanilla_transformer.runtime.simd.compiling import inline, parallel_kernel, routine
from vanilla_transformer.runtime.simd.floats import (
    exp,
    fill_first,
    load,
    maximum,
    prefetch,
    splat,
    store,
    transpose_square,
)
from vanilla_transformer.runtime.simd.pointers import Matrix, Pointer, floats_at, int64s_at
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import LANES


class AttentionSettings(NamedTuple):
    sentences: int
    heads: int
    d_k: int
    d_v: int
    scale: float  # of the scores
    causal: int  # 1 if a query may not see later keys, else 0
    scratch_per_part: int  # floats


class AttentionAddresses(NamedTuple):
    queries: int
    keys: int
    values: int
    out: int  # the forward pass writes its result here, and the backward pass reads that result's gradient
    query_starts: int  # int64: each sentence's first row, and last the number of rows
    key_starts: int
    scratch: int
    query_gradient: int = 0  # the forward pass has no gradients
    key_gradient: int = 0
    value_gradient: int = 0


class Rows(NamedTuple):
    """The rows of one sentence in the packed batch."""

    first: int
    length: int


def scratch_size(queries: int, keys: int, d_head: int) -> int:
    """The floats that one part needs, for sentences with at most this many queries and keys."""
    return (queries + -queries % LANES) * (2 * keys + d_head)


@parallel_kernel
def attention(parts: int, settings: AttentionSettings, arrays: AttentionAddresses) -> None:
    """Runs the backward pass if the gradients have addresses, and the forward pass if not."""
    for part in prange(parts):
        _attention(np.int64(part), parts, settings, arrays)


@routine
def _attention(part: int, parts: int, settings: AttentionSettings, arrays: AttentionAddresses) -> None:
    heads, d_k, d_v, scale = settings.heads, settings.d_k, settings.d_v, settings.scale
    scratch = floats_at(arrays.scratch) + part * settings.scratch_per_part
    start, stop = share(settings.sentences, part, parts)
    for sentence in range(start, stop):
        query_rows, key_rows = _rows_of(arrays.query_starts, sentence), _rows_of(arrays.key_starts, sentence)
        query_count, key_count = query_rows.length, key_rows.length
        padded_queries = query_count + -query_count % LANES
        weights = Matrix(scratch, padded_queries)  # [keys, queries]
        score_gradients = Matrix(scratch + key_count * padded_queries, padded_queries)  # [keys, queries]
        transposed = Matrix(scratch + 2 * key_count * padded_queries, padded_queries)  # [d_head, queries]
        for head in range(heads):
            queries = _head(arrays.queries, query_rows, head, heads, d_k)
            keys = _head(arrays.keys, key_rows, head, heads, d_k)
            values = _head(arrays.values, key_rows, head, heads, d_v)
            out = _head(arrays.out, query_rows, head, heads, d_v)
            _prefetch_next_sentence(arrays.queries, query_rows, head, heads, d_k)
            _prefetch_next_sentence(arrays.keys, key_rows, head, heads, d_k)
            _prefetch_next_sentence(arrays.values, key_rows, head, heads, d_v)
            _prefetch_next_sentence(arrays.out, query_rows, head, heads, d_v)
            # The backward pass computes the weights again, which is cheaper than storing them.
            _transpose(queries, query_count, d_k, transposed)
            _product(keys, False, transposed, (key_count, padded_queries, d_k), scale, weights)
            _softmax(weights, key_count, settings.causal)
            if not arrays.query_gradient:
                _product(weights, True, values, (query_count, d_v, key_count), 1.0, out)
                continue
            _prefetch_next_sentence(arrays.query_gradient, query_rows, head, heads, d_k)
            _prefetch_next_sentence(arrays.key_gradient, key_rows, head, heads, d_k)
            _prefetch_next_sentence(arrays.value_gradient, key_rows, head, heads, d_v)
            _transpose(out, query_count, d_v, transposed)
            _product(values, False, transposed, (key_count, padded_queries, d_v), 1.0, score_gradients)
            _softmax_backward(weights, score_gradients, key_count)
            target = _head(arrays.query_gradient, query_rows, head, heads, d_k)
            _product(score_gradients, True, keys, (query_count, d_k, key_count), scale, target)
            target = _head(arrays.key_gradient, key_rows, head, heads, d_k)
            _product(score_gradients, False, queries, (key_count, d_k, query_count), scale, target)
            target = _head(arrays.value_gradient, key_rows, head, heads, d_v)
            _product(weights, False, out, (key_count, d_v, query_count), 1.0, target)


@inline
def _rows_of(starts: int, sentence: int) -> Rows:
    first = int64s_at(starts)[sentence]
    return Rows(first, int64s_at(starts)[sentence + 1] - first)


@inline
def _head(address: int, rows: Rows, head: int, heads: int, d_head: int) -> Matrix:
    """One head of one sentence, as [tokens, d_head]."""
    return Matrix(floats_at(address) + (rows.first * heads + head) * d_head, heads * d_head)


@routine
def _prefetch_next_sentence(address: int, rows: Rows, head: int, heads: int, d_head: int) -> None:
    """A head's rows lie apart, so the processor does not foresee the reads. Instead each head prefetches
    an equal share of the next sentence, taking that to be as long as this one.
    """
    share_start = floats_at(address) + ((rows.first + rows.length) * heads + head * rows.length) * d_head
    for k in range(0, rows.length * d_head, 2 * LANES):
        prefetch(share_start + k)


@routine
def _transpose(matrix: Matrix, rows: int, columns: int, out: Matrix) -> None:
    """The last row is repeated to fill whole vectors. What is computed from the repeats is never read."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            source = matrix.values + (row * matrix.stride + column)
            target = out.values + (column * out.stride + row)
            transpose_square(source, matrix.stride, rows - row, target, out.stride)


@routine
def _softmax(scores: Matrix, keys: int, causal: int) -> None:
    """Over the keys and in place, for LANES queries at a time.

    The first `key - query` lanes hold the queries that come before a key. A causal mask hides it from them.
    """
    stride = scores.stride
    for query in range(0, stride, LANES):
        column, peak, mass = scores.values + query, splat(-np.inf), splat(0.0)
        for key in range(keys):
            peak = maximum(peak, fill_first(load(column + key * stride), causal * (key - query), -np.inf))
        for key in range(keys):
            weight = fill_first(exp(load(column + key * stride) - peak), causal * (key - query), 0.0)
            store(column + key * stride, weight)
            mass += weight
        inverse = splat(1.0) / mass
        for key in range(keys):
            store(column + key * stride, load(column + key * stride) * inverse)


@routine
def _softmax_backward(weights: Matrix, gradients: Matrix, keys: int) -> None:
    """Turns the gradients of the weights into those of the scores, in place."""
    stride = weights.stride
    for query in range(0, stride, LANES):
        expected = splat(0.0)
        for k in range(query, keys * stride, stride):
            expected += load(weights.values + k) * load(gradients.values + k)
        for k in range(query, keys * stride, stride):
            store(gradients.values + k, load(weights.values + k) * (load(gradients.values + k) - expected))


@inline
def _product(
    a: Matrix, transpose_a: bool, b: Matrix, shape: tuple[int, int, int], scale: float, out: Matrix
) -> None:
    """out[M, N] = scale * a[M, K] b[K, N], where `shape` is (M, N, K) and N is a multiple of LANES."""
    row_step, k_step = (1, a.stride) if transpose_a else (a.stride, 1)
    _strided_product(a.values, row_step, k_step, b, shape, scale, out)


@routine
def _strided_product(
    a: Pointer, row_step: int, k_step: int, b: Matrix, shape: tuple[int, int, int], scale: float, out: Matrix
) -> None:
    """In tiles of 4 rows by two vectors. Past an edge, a tile repeats its last row or its left vector."""
    M, N, K = shape
    for r0 in range(0, M, 4):
        r1, r2, r3 = min(r0 + 1, M - 1), min(r0 + 2, M - 1), min(r0 + 3, M - 1)
        for left in range(0, N, 2 * LANES):
            right = min(left + LANES, N - LANES)
            s0 = s1 = s2 = s3 = (splat(0.0), splat(0.0))
            for k in range(K):
                b_row = load(b.values + (k * b.stride + left)), load(b.values + (k * b.stride + right))
                a_column = a + k * k_step
                s0 = _add_products(s0, a_column[r0 * row_step], b_row)
                s1 = _add_products(s1, a_column[r1 * row_step], b_row)
                s2 = _add_products(s2, a_column[r2 * row_step], b_row)
                s3 = _add_products(s3, a_column[r3 * row_step], b_row)
            _scale_and_store(s0, scale, out.values + r0 * out.stride, left, right)
            _scale_and_store(s1, scale, out.values + r1 * out.stride, left, right)
            _scale_and_store(s2, scale, out.values + r2 * out.stride, left, right)
            _scale_and_store(s3, scale, out.values + r3 * out.stride, left, right)


@inline
def _add_products(sums: PanelRow, a_value: float, b_row: PanelRow) -> PanelRow:
    return sums[0] + b_row[0] * a_value, sums[1] + b_row[1] * a_value


@inline
def _scale_and_store(sums: PanelRow, scale: float, row: Pointer, left: int, right: int) -> None:
    store(row + left, sums[0] * scale)
    store(row + right, sums[1] * scale)
