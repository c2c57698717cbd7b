"""Operations on one token's row, of any width."""

import numpy as np

from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES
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
)
from vanilla_transformer.runtime.simd.pointers import Pointer


@inline
def copy(source: Pointer, count: int, target: Pointer) -> None:
    for k in range(0, count, LANES):
        store_first(target + k, count - k, load_first(source + k, count - k, 0.0))


@routine
def normalize(row: Pointer, width: int, gain: Pointer, bias: Pointer, epsilon: float, out: Pointer) -> float:
    """LayerNorm into `out`. Leaves `row` with mean 0 and variance 1, and returns 1 / its deviation."""
    sums = squares = splat(0.0)
    for k in range(0, width, LANES):
        sums += load_first(row + k, width - k, 0.0)
    mean = total(sums) / np.float32(width)
    for k in range(0, width, LANES):
        centred = load_first(row + k, width - k, mean) - mean
        squares += centred * centred
    factor = np.float32(1) / np.sqrt(total(squares) / np.float32(width) + np.float32(epsilon))
    for k in range(0, width, LANES):
        left = width - k
        normalized = (load_first(row + k, left, 0.0) - mean) * factor
        result = normalized * load_first(gain + k, left, 0.0) + load_first(bias + k, left, 0.0)
        store_first(row + k, left, normalized)
        store_first(out + k, left, result)
    return factor


@inline
def peak_of(scores: Pointer, count: int) -> float:
    whole = count - count % LANES
    peaks = other_peaks = load_first(scores + whole, count - whole, -np.inf)
    for k in range(0, whole, LANES):  # two maxima take turns, so that no comparison waits for the last
        peaks, other_peaks = other_peaks, maximum(peaks, load(scores + k))
    return largest(maximum(peaks, other_peaks))


@inline
def exponentiate(scores: Pointer, count: int, peak: float, factor: float, keep: bool) -> float:
    """The sum of exp((score - peak) * factor). With `keep`, each score is replaced by its term."""
    whole, sums = count - count % LANES, splat(0.0)
    for k in range(0, whole, LANES):
        terms = exp(load(scores + k) - peak, factor)
        sums += terms
        if keep:
            store(scores + k, terms)
    if whole < count:
        terms = exp(load_first(scores + whole, count - whole, -np.inf) - peak, factor)
        sums += terms
        if keep:
            store_first(scores + whole, count - whole, terms)
    return total(sums)
