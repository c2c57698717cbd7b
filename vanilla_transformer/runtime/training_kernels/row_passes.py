"""Add-and-norm and the loss. Each row is computed by itself, and the threads divide the rows."""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from vanilla_transformer.runtime.simd.compiling import inline, parallel_kernel, routine
from vanilla_transformer.runtime.simd.emitting import LANES, Vector
from vanilla_transformer.runtime.simd.floats import (
    keep_mask,
    load,
    load_first,
    splat,
    store,
    store_first,
    total,
)
from vanilla_transformer.runtime.simd.pointers import Pointer, floats_at, int64s_at
from vanilla_transformer.runtime.simd.rows import exponentiate, normalize, peak_of
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import DROPOUT_LEVELS


class DropoutMask(NamedTuple):
    """All that is needed to draw the same mask in both passes."""

    seed: int
    dropped_levels: int  # the rate, in units of 1 / DROPOUT_LEVELS


class AddNormAddresses(NamedTuple):
    x: int
    update: int
    gain: int
    bias: int
    normalized: int  # written for the backward pass: the rows before the gain and the bias
    inverse_deviations: int  # likewise: 1 over each row's standard deviation
    out: int


class AddNormGradientAddresses(NamedTuple):
    out_gradient: int
    gain: int
    normalized: int
    inverse_deviations: int
    x_gradient: int
    update_gradient: int
    gain_gradient: int
    bias_gradient: int
    part_sums: int  # scratch, [parts, 2, width]: each part adds up those two here


class LossAddresses(NamedTuple):
    logits: int
    labels: int  # int64
    losses: int


@inline
def _dropout_factors(mask: DropoutMask, index: int) -> Vector:
    """For the values from `index` on: 0 where one is dropped, and 1 / (1 - rate) where it is kept."""
    dropped = mask.dropped_levels
    return keep_mask(index, mask.seed, dropped) * (DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped))


@parallel_kernel
def add_norm_forward(
    parts: int, rows: int, width: int, mask: DropoutMask, epsilon: float, arrays: AddNormAddresses
) -> None:
    """out = LayerNorm(x + Dropout(update))."""
    for part in prange(parts):
        _add_norm_forward(int64(part), parts, rows, width, mask, epsilon, arrays)


@routine
def _add_norm_forward(
    part: int, parts: int, rows: int, width: int, mask: DropoutMask, epsilon: float, arrays: AddNormAddresses
) -> None:
    x, update, normalized = floats_at(arrays.x), floats_at(arrays.update), floats_at(arrays.normalized)
    gain, bias, out = floats_at(arrays.gain), floats_at(arrays.bias), floats_at(arrays.out)
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        end = (row + 1) * width
        for k in range(row * width, end, LANES):
            kept = load_first(update + k, end - k, 0.0) * _dropout_factors(mask, k)
            store_first(normalized + k, end - k, load_first(x + k, end - k, 0.0) + kept)
        floats_at(arrays.inverse_deviations)[row] = normalize(
            normalized + row * width, width, gain, bias, epsilon, out + row * width
        )


@parallel_kernel
def add_norm_backward(
    parts: int, rows: int, width: int, mask: DropoutMask, arrays: AddNormGradientAddresses
) -> None:
    for part in prange(parts):
        _add_norm_backward(int64(part), parts, rows, width, mask, arrays)
    _add_up_parts(floats_at(arrays.part_sums), parts, width, floats_at(arrays.gain_gradient))
    _add_up_parts(floats_at(arrays.part_sums) + width, parts, width, floats_at(arrays.bias_gradient))


@routine
def _add_up_parts(sums: Pointer, parts: int, width: int, out: Pointer) -> None:
    for k in range(width):
        out[k] = 0
        for part in range(parts):
            out[k] += sums[2 * part * width + k]


@routine
def _add_norm_backward(
    part: int, parts: int, rows: int, width: int, mask: DropoutMask, arrays: AddNormGradientAddresses
) -> None:
    """With g = the output's gradient * gain, and n the normalized row, the gradient of x + Dropout(update)
    is (g - mean(g) - n * mean(g * n)) / the row's standard deviation.
    """
    gain, inverse_deviations = floats_at(arrays.gain), floats_at(arrays.inverse_deviations)
    gain_gradient = floats_at(arrays.part_sums) + 2 * part * width
    bias_gradient = gain_gradient + width
    for k in range(2 * width):
        gain_gradient[k] = 0
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        gradient = floats_at(arrays.out_gradient) + row * width
        normalized = floats_at(arrays.normalized) + row * width
        sums = projections = splat(0.0)
        for k in range(0, width, LANES):
            left = width - k
            g, n = load_first(gradient + k, left, 0.0), load_first(normalized + k, left, 0.0)
            scaled = g * load_first(gain + k, left, 0.0)
            for_gain, for_bias = (
                load_first(gain_gradient + k, left, 0.0),
                load_first(bias_gradient + k, left, 0.0),
            )
            store_first(gain_gradient + k, left, for_gain + g * n)
            store_first(bias_gradient + k, left, for_bias + g)
            sums, projections = sums + scaled, projections + scaled * n
        mean, projection = total(sums) / width, total(projections) / width
        for k in range(0, width, LANES):
            left, index = width - k, row * width + k
            scaled = load_first(gradient + k, left, 0.0) * load_first(gain + k, left, 0.0)
            result = (
                scaled - mean - load_first(normalized + k, left, 0.0) * projection
            ) * inverse_deviations[row]
            store_first(floats_at(arrays.x_gradient) + index, left, result)
            store_first(
                floats_at(arrays.update_gradient) + index, left, result * _dropout_factors(mask, index)
            )


@parallel_kernel
def smoothed_loss(parts: int, rows: int, vocabulary: int, smoothing: float, arrays: LossAddresses) -> None:
    """Writes each row's cross-entropy with label smoothing, and replaces its logits by their gradient."""
    for part in prange(parts):
        _smoothed_loss(int64(part), parts, rows, vocabulary, smoothing, arrays)


@routine
def _smoothed_loss(
    part: int, parts: int, rows: int, vocabulary: int, smoothing: float, arrays: LossAddresses
) -> None:
    whole = vocabulary - vocabulary % LANES  # this many logits fill whole vectors
    start, stop = share(rows, part, parts)
    for row in range(start, stop):
        logits, label = floats_at(arrays.logits) + row * vocabulary, int64s_at(arrays.labels)[row]
        sums, other_sums = load_first(logits + whole, vocabulary - whole, 0.0), splat(0.0)
        for k in range(0, whole, LANES):  # two sums take turns, so that no addition waits for the last
            sums, other_sums = other_sums, sums + load(logits + k)
        # The loss is log(sum(exp(logits))) minus the logit that the target distribution expects.
        expected_logit = (1 - smoothing) * logits[label] + smoothing * total(sums + other_sums) / vocabulary
        peak = peak_of(logits, vocabulary)
        mass = exponentiate(logits, vocabulary, peak, 1.0, True)
        floats_at(arrays.losses)[row] = peak + np.log(mass) - expected_logit
        # The gradient is the predicted distribution minus the target one.
        for k in range(0, whole, LANES):
            store(logits + k, load(logits + k) * (1 / mass) - smoothing / vocabulary)
        last = load_first(logits + whole, vocabulary - whole, 0.0)
        store_first(logits + whole, vocabulary - whole, last * (1 / mass) - smoothing / vocabulary)
        logits[label] -= 1 - smoothing
