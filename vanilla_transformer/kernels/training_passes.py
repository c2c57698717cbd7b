"""Add-and-norm and the loss, row by row. Arrays are passed as addresses; see training.py."""

import numpy as np
from numba import prange

from vanilla_transformer.kernels.rows import exponentiate, normalize
from vanilla_transformer.kernels.simd import (
    LANES,
    floats_at,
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
from vanilla_transformer.model.dropout import LEVELS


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
            kept = keep_mask(k, seed, dropped) * (LEVELS / (LEVELS - dropped))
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
            kept = keep_mask(index, seed, dropped) * (LEVELS / (LEVELS - dropped))
            store(floats_at(update_gradient) + index, result * kept)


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
