"""Forward and backward passes over packed rows. Arrays are passed as addresses; see training.py."""

import numpy as np
from numba import prange

from .rows import attend, dot_products, exponentiate, normalize, score_room, weighted_sum
from .simd import (
    LANES,
    Pointer,
    floats_at,
    int32s_at,
    int64s_at,
    keep_mask,
    load,
    load_first,
    parallel_kernel,
    routine,
    share,
    splat,
    store,
    store_first,
    total,
)


@parallel_kernel
def add_norm_forward(parts: int, shape: tuple, dropout: tuple, epsilon: float, arrays: tuple) -> None:
    for part in prange(parts):
        _add_norm_forward(np.int64(part), parts, shape, dropout, epsilon, arrays)


@routine
def _add_norm_forward(
    part: int, parts: int, shape: tuple, dropout: tuple, epsilon: float, arrays: tuple
) -> None:
    (rows, width), (seed, dropped) = shape, dropout
    x, update, gain, bias, normalized, factors, out = arrays
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        for k in range(row * width, (row + 1) * width, LANES):
            kept = keep_mask(k, seed, dropped) * (65536 / (65536 - dropped))
            store(floats_at(normalized) + k, load(floats_at(x) + k) + load(floats_at(update) + k) * kept)
        floats_at(factors)[row] = normalize(
            floats_at(normalized) + row * width,
            width,
            floats_at(gain),
            floats_at(bias),
            epsilon,
            floats_at(out) + row * width,
        )


@parallel_kernel
def add_norm_backward(parts: int, shape: tuple, dropout: tuple, arrays: tuple) -> None:
    for part in prange(parts):
        _add_norm_backward(np.int64(part), parts, shape, dropout, arrays)


@routine
def _add_norm_backward(part: int, parts: int, shape: tuple, dropout: tuple, arrays: tuple) -> None:
    (rows, width), (seed, dropped) = shape, dropout
    gradient, gain, normalized, factors, x_gradient, update_gradient, part_sums = arrays
    gain_gradient = floats_at(part_sums) + 2 * part * width
    bias_gradient = gain_gradient + width
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        incoming, unit = floats_at(gradient) + row * width, floats_at(normalized) + row * width
        sums = projections = splat(0.0)
        for k in range(0, width, LANES):
            store(gain_gradient + k, load(gain_gradient + k) + load(incoming + k) * load(unit + k))
            store(bias_gradient + k, load(bias_gradient + k) + load(incoming + k))
            scaled = load(incoming + k) * load(floats_at(gain) + k)
            sums, projections = sums + scaled, projections + scaled * load(unit + k)
        mean, projection = total(sums) / width, total(projections) / width
        for k in range(0, width, LANES):
            scaled = load(incoming + k) * load(floats_at(gain) + k)
            result = (scaled - mean - load(unit + k) * projection) * floats_at(factors)[row]
            index = row * width + k
            store(floats_at(x_gradient) + index, result)
            kept = keep_mask(index, seed, dropped) * (65536 / (65536 - dropped))
            store(floats_at(update_gradient) + index, result * kept)


@parallel_kernel
def attention(parts: int, batch: tuple, sizes: tuple, inputs: tuple, out: int, gradients: tuple) -> None:
    """Forward into `out`; or, given somewhere to put `gradients`, backward from the gradient in `out`."""
    for part in prange(parts):
        _attention(np.int64(part), parts, batch, sizes, inputs, out, gradients)


@routine
def _attention(
    part: int, parts: int, batch: tuple, sizes: tuple, inputs: tuple, out: int, gradients: tuple
) -> None:
    sentences, causal, query_starts, key_starts, counting, scratch, scratch_size = batch
    heads, d_k, d_v = sizes
    slots, scores = int32s_at(counting), floats_at(scratch) + part * scratch_size
    for sentence in range(part, sentences, parts):
        first_query, first_key = int64s_at(query_starts)[sentence], int64s_at(key_starts)[sentence]
        query_count = int64s_at(query_starts)[sentence + 1] - first_query
        key_count = int64s_at(key_starts)[sentence + 1] - first_key
        offsets = first_query * heads * d_k, first_key * heads * d_k, first_key * heads * d_v
        queries, keys, values = _move(inputs, offsets)
        heads_out = floats_at(out) + first_query * heads * d_v
        if gradients[0]:
            counts = query_count, key_count, causal
            _attention_backward(
                counts, sizes, (queries, keys, values), heads_out, _move(gradients, offsets), slots, scores
            )
        else:
            for i in range(query_count):
                seen = i + 1 if causal else key_count
                attend(
                    queries + i * heads * d_k,
                    keys,
                    values,
                    slots,
                    seen,
                    sizes,
                    scores,
                    heads_out + i * heads * d_v,
                )


@routine
def _move(addresses: tuple, offsets: tuple) -> tuple:
    return (
        floats_at(addresses[0]) + offsets[0],
        floats_at(addresses[1]) + offsets[1],
        floats_at(addresses[2]) + offsets[2],
    )


@routine
def _attention_backward(
    counts: tuple,
    sizes: tuple,
    inputs: tuple,
    incoming: Pointer,
    gradients: tuple,
    slots: Pointer,
    scratch: Pointer,
) -> None:
    """One sentence. The weights are computed again, which is cheaper than storing them."""
    (query_count, key_count, causal), (heads, d_k, d_v) = counts, sizes
    room, scale = score_room(key_count), 1 / np.sqrt(d_k)
    k_stride, v_stride = heads * d_k, heads * d_v
    weights, score_gradients = scratch, scratch + query_count * room  # each [queries, room]
    for head in range(heads):
        queries, keys, values = inputs[0] + head * d_k, inputs[1] + head * d_k, inputs[2] + head * d_v
        output_gradient = incoming + head * d_v
        for i in range(query_count):
            seen = i + 1 if causal else key_count
            dot_products(queries + i * k_stride, keys, k_stride, slots, seen, d_k, scale, weights + i * room)
            dot_products(
                output_gradient + i * v_stride,
                values,
                v_stride,
                slots,
                seen,
                d_v,
                1.0,
                score_gradients + i * room,
            )
        for i in range(query_count):
            _softmax_backward(weights + i * room, score_gradients + i * room, i + 1 if causal else key_count)
        for i in range(query_count):
            seen, target = i + 1 if causal else key_count, gradients[0] + (i * k_stride + head * d_k)
            weighted_sum(score_gradients + i * room, 1, keys, k_stride, slots, seen, d_k, scale, target)
        for j in range(key_count):
            first = j if causal else 0  # the first query that sees key j
            column, seen_by, count = first * room + j, slots + first, query_count - first
            target = gradients[1] + (j * k_stride + head * d_k)
            weighted_sum(
                score_gradients + column, room, queries, k_stride, seen_by, count, d_k, scale, target
            )
            target = gradients[2] + (j * v_stride + head * d_v)
            weighted_sum(weights + column, room, output_gradient, v_stride, seen_by, count, d_v, 1.0, target)


@routine
def _softmax_backward(scores: Pointer, gradient: Pointer, count: int) -> None:
    """Turns scores into weights, and the weights' gradient into the scores'."""
    inverse = 1 / exponentiate(scores, count)[1]
    sums = splat(0.0)
    for k in range(0, count, LANES):
        weights = load_first(scores + k, count - k, 0.0) * inverse
        store(scores + k, weights)
        sums += weights * load_first(gradient + k, count - k, 0.0)
    expected = total(sums)
    for k in range(0, count, LANES):
        store(gradient + k, load(scores + k) * (load_first(gradient + k, count - k, 0.0) - expected))


@parallel_kernel
def smoothed_loss(parts: int, shape: tuple, smoothing: float, arrays: tuple) -> None:
    """Writes each row's loss, and replaces its logits by their gradient."""
    for part in prange(parts):
        _smoothed_loss(np.int64(part), parts, shape, smoothing, arrays)


@routine
def _smoothed_loss(part: int, parts: int, shape: tuple, smoothing: float, arrays: tuple) -> None:
    (rows, vocabulary), (all_logits, labels, losses) = shape, arrays
    whole = vocabulary - vocabulary % LANES
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        logits, label = floats_at(all_logits) + row * vocabulary, int64s_at(labels)[row]
        sums, other_sums = load_first(logits + whole, vocabulary - whole, 0.0), splat(0.0)
        for k in range(0, whole, LANES):
            sums, other_sums = other_sums, sums + load(logits + k)
        expected_logit = (1 - smoothing) * logits[label] + smoothing * total(sums + other_sums) / vocabulary
        peak, mass = exponentiate(logits, vocabulary)
        floats_at(losses)[row] = peak + np.log(mass) - expected_logit
        for k in range(0, whole, LANES):
            store(logits + k, load(logits + k) * (1 / mass) - smoothing / vocabulary)
        last = load_first(logits + whole, vocabulary - whole, 0.0)
        store_first(logits + whole, vocabulary - whole, last * (1 / mass) - smoothing / vocabulary)
        logits[label] -= 1 - smoothing
