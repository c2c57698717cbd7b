"""Attention and its gradients, one sentence and one head at a time.

The batch is packed: the sentences' tokens follow each other without padding, as [tokens, heads, d_head].
Scores are kept as [keys, queries], so that a vector holds several queries and the softmax needs no
sum across lanes. A head's width is a multiple of LANES.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from vanilla_transformer.runtime.alignment import CACHE_LINE
from vanilla_transformer.runtime.products.multiply import multiply_small
from vanilla_transformer.runtime.products.packed import WORD_BYTES
from vanilla_transformer.runtime.simd.compiling import inline, parallel_kernel, routine
from vanilla_transformer.runtime.simd.emitting import LANES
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
from vanilla_transformer.runtime.simd.pointers import Matrix, floats_at, int64s_at
from vanilla_transformer.runtime.simd.sharing import share


class AttentionSettings(NamedTuple):
    sentences: int
    heads: int
    d_k: int
    d_v: int
    scale: float  # of the scores
    causal: int  # 1 if a query may not see later keys, else 0
    scratch_per_part: int  # floats
    query_stride: int  # from one token to the next, in floats. The gradients have the same.
    key_stride: int
    value_stride: int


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
        _attention(int64(part), parts, settings, arrays)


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
            queries = _head(arrays.queries, query_rows, head * d_k, settings.query_stride, d_k)
            keys = _head(arrays.keys, key_rows, head * d_k, settings.key_stride, d_k)
            values = _head(arrays.values, key_rows, head * d_v, settings.value_stride, d_v)
            out = _head(arrays.out, query_rows, head * d_v, heads * d_v, d_v)
            # The backward pass computes the weights again, which is cheaper than storing them.
            _transpose(queries, query_count, d_k, transposed)
            _product(keys, False, transposed, (key_count, padded_queries, d_k), scale, weights)
            _softmax(weights, key_count, settings.causal)
            if not arrays.query_gradient:
                _product(weights, True, values, (query_count, d_v, key_count), 1.0, out)
                continue
            _transpose(out, query_count, d_v, transposed)
            _product(values, False, transposed, (key_count, padded_queries, d_v), 1.0, score_gradients)
            _softmax_backward(weights, score_gradients, key_count)
            target = _head(arrays.query_gradient, query_rows, head * d_k, queries.stride, d_k)
            _product(score_gradients, True, keys, (query_count, d_k, key_count), scale, target)
            target = _head(arrays.key_gradient, key_rows, head * d_k, keys.stride, d_k)
            _product(score_gradients, False, queries, (key_count, d_k, query_count), scale, target)
            target = _head(arrays.value_gradient, key_rows, head * d_v, values.stride, d_v)
            _product(weights, False, out, (key_count, d_v, query_count), 1.0, target)


@inline
def _rows_of(starts: int, sentence: int) -> Rows:
    first = int64s_at(starts)[sentence]
    return Rows(first, int64s_at(starts)[sentence + 1] - first)


@routine
def _head(address: int, rows: Rows, column: int, stride: int, d_head: int) -> Matrix:
    """One head of one sentence, as [tokens, d_head].

    Its rows lie apart, so the processor does not foresee the reads. Instead this prefetches the same head of
    the next sentence, taking that to be as long as this one.
    """
    head = floats_at(address) + (rows.first * stride + column)
    for row in range(rows.length, 2 * rows.length):
        for k in range(0, d_head, CACHE_LINE // WORD_BYTES):
            prefetch(head + (row * stride + k))
    return Matrix(head, stride)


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
    """Numba would compile `multiply_small` again for each constant that it is called with."""
    multiply_small(a, bool(transpose_a), b, shape, np.float32(scale), out)
