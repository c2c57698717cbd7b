"""Draws a token, as `drawn_tokens` in model/steps.py does, but without sorting the vocabulary."""

import numpy as np
from numba import float32, int64

from vanilla_transformer.runtime.records import Job, float_bits
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES
from vanilla_transformer.runtime.simd.floats import (
    float_of_bits,
    load,
    load_first,
    splat,
    total,
    where_at_least,
)
from vanilla_transformer.runtime.simd.pointers import Pointer
from vanilla_transformer.runtime.simd.rows import exponentiate

STRETCH = 16 * LANES  # weights that are passed over at once
# The best token's weight is 1. `exp` gives a banned one less than the least here.
LEAST_WEIGHT, ABOVE_ALL = float_bits(1e-21), float_bits(1) + 1


@routine
def draw(job: Job, scores: Pointer, vocabulary: int, best: int, uniform: float) -> int:
    """The first token at which the kept tokens' probabilities add up to more than `uniform`."""
    weights, top_p, least = scores, float_of_bits(job.top_p), int64(LEAST_WEIGHT)
    mass = exponentiate(scores, vocabulary, scores[best], 1 / float_of_bits(job.temperature), True)
    if 0 < job.top_k < vocabulary:
        least, mass = _least_kept(weights, vocabulary, least, job.top_k, float32(np.inf))
    if top_p < 1:
        least, mass = _least_kept(weights, vocabulary, least, vocabulary, top_p * mass)
    threshold, left = float_of_bits(least), np.float64(uniform) * mass
    for start in range(0, vocabulary, STRETCH):
        count = min(STRETCH, vocabulary - start)
        passed = _kept(weights + start, count, threshold)[1]
        if passed <= left:
            left -= passed
            continue
        for token in range(start, start + count):
            if weights[token] >= threshold:
                left -= weights[token]
                if left < 0:
                    return token
    return best  # rounding has left a sliver of the probability over


@routine
def _least_kept(weights: Pointer, count: int, low: int, enough: int, enough_mass: float) -> tuple[int, float]:
    """A threshold that keeps the fewest best weights that are enough in number or in mass, and their mass.

    It is found by bisection on its bits, whose order is that of the numbers.
    """
    high, low_count, high_count, mass = int64(ABOVE_ALL), count, 0, float32(-1)
    while high - low > 1 and low_count - high_count > 1:
        middle = (low + high) >> 1
        middle_count, middle_mass = _kept(weights, count, float_of_bits(middle))
        if middle_count >= enough or (middle_count and middle_mass >= enough_mass):
            low, low_count, mass = middle, middle_count, middle_mass
            if middle_count == enough:
                break
        else:
            high, high_count = middle, middle_count
    return low, mass if mass >= 0 else _kept(weights, count, float_of_bits(low))[1]


@inline
def _kept(weights: Pointer, count: int, threshold: float) -> tuple[int, float]:
    """How many weights reach the threshold, and their sum."""
    whole = count - count % LANES
    last = load_first(weights + whole, count - whole, 0.0)
    numbers, sums = where_at_least(last, threshold, 1.0), where_at_least(last, threshold, last)
    other_numbers = other_sums = splat(0.0)  # two of each take turns, so that no addition waits for the last
    for k in range(0, whole, LANES):
        vector = load(weights + k)
        numbers, other_numbers = other_numbers, numbers + where_at_least(vector, threshold, 1.0)
        sums, other_sums = other_sums, sums + where_at_least(vector, threshold, vector)
    return int64(total(numbers + other_numbers)), total(sums + other_sums)
