"""From one row's logits to its next tokens. The logits are overwritten.

A row that has no allowed token, or a logit that is NaN, gets log-probabilities of minus infinity.
"""

import numpy as np
from numba import float32, int64

from vanilla_transformer.runtime.decoding_kernels.drawing import draw
from vanilla_transformer.runtime.decoding_kernels.operands import lengths_in_bytes
from vanilla_transformer.runtime.products.multiply import NO_FLOOR, Output, multiply_range, plain
from vanilla_transformer.runtime.products.packed import WORD_BYTES
from vanilla_transformer.runtime.records import GIVEN, POSITION, STATE_SIZE, Ban, Job, Wanted
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES
from vanilla_transformer.runtime.simd.floats import (
    float_of_bits,
    lanes_above,
    largest,
    load,
    load_first,
    lowest_bit,
    maximum,
    splat,
    where_at_least,
)
from vanilla_transformer.runtime.simd.pointers import (
    Pointer,
    address_of,
    floats_at,
    int32s_at,
    local_floats,
    record_reader,
)
from vanilla_transformer.runtime.simd.rows import exponentiate, peak_of

STRETCH = 4 * LANES  # logits that are looked over at once
BAN_BYTES, EPSILON = 8 * len(Ban._fields), float(np.finfo(np.float32).eps)

ban_at, _vector_memory = record_reader(Ban), local_floats(LANES)


@routine
def choose(job: Job, row: int, scores: Pointer, vocabulary: int) -> None:
    best, tokens = (
        floats_at(job.log_probs) + row * job.candidates,
        int32s_at(job.tokens) + row * job.candidates,
    )
    given = int64(int32s_at(job.states)[row * STATE_SIZE + GIVEN])
    if job.wanted == Wanted.LOG_PROB:
        best[0] = scores[given] - _log_sum_exp(scores, vocabulary, peak_of(scores, vocabulary))
        return
    log_banned = _ban(job, row, scores, vocabulary)
    _top(scores, vocabulary, job.candidates, best, tokens)
    if best[0] == -np.inf:
        return
    if job.wanted == Wanted.SAMPLE:
        tokens[0] = draw(job, scores, vocabulary, int64(tokens[0]), float_of_bits(given))
    if job.wanted >= Wanted.ONLY_THE_BEST:
        best[0] = 0
        return
    log_mass = _log_sum_exp(scores, vocabulary, best[0])
    if job.wanted == Wanted.BEST:
        log_mass = np.logaddexp(log_mass, log_banned)
    for rank in range(job.candidates):
        best[rank] -= log_mass


@routine
def screen(
    job: Job, row: int, rough: Pointer, x: Pointer, shape: tuple[int, int], layer: tuple[int, int, int, int]
) -> None:
    """The best token, just as `choose` would find it, from logits that were computed in bytes.

    By the Cauchy-Schwarz inequality, none is off by more than `error`. So only the few that come that close
    to the best need computing properly. `layer` is the kind, the weight, the bias and the `Bounds`.
    """
    (vocabulary, K), bounds = shape, floats_at(layer[3])
    best, token = floats_at(job.log_probs) + row, int32s_at(job.tokens) + row
    _ban(job, row, rough, vocabulary)
    _top(rough, vocabulary, int64(1), best, token)
    length, rounding = lengths_in_bytes(x, K)
    error = length * bounds[0] + rounding * bounds[1]
    # Of float32 itself, in both products.
    error += 4 * EPSILON * ((K + 8) * length * bounds[1] + abs(best[0]))
    if best[0] == -np.inf or not error < np.inf:
        best[0] = -np.inf
        return
    exact, leader = _vector_memory(), int64(token[0])
    first = leader - leader % LANES
    _exact_logits(x, shape, layer, first, exact)
    highest = exact[leader - first]
    for start in range(0, vocabulary, STRETCH):
        close, computed = _above(rough, start, vocabulary, np.float32(highest - error)), -1
        while close:
            other, close = start + lowest_bit(close), close ^ (1 << lowest_bit(close))
            if other == leader:
                continue
            if computed != other - other % LANES:
                computed = other - other % LANES
                _exact_logits(x, shape, layer, computed, exact)
            logit = exact[other - computed]
            if logit > highest or (logit == highest and other < leader):
                highest, leader = logit, other
    best[0], token[0] = 0, leader


@inline
def _exact_logits(
    x: Pointer, shape: tuple[int, int], layer: tuple[int, int, int, int], first: int, out: Pointer
) -> None:
    """A vector of them, with the same bits as in the whole product."""
    (vocabulary, K), (kind, weight, bias, _), zero, one = shape, layer, int64(0), int64(1)
    output = Output(address_of(out) - first * WORD_BYTES, bias, zero, int64(NO_FLOOR))
    columns = first, min(first + LANES, vocabulary)
    multiply_range(kind, plain(address_of(x), K), weight, (one, vocabulary, K), output, (zero, one), columns)


@routine
def _ban(job: Job, row: int, scores: Pointer, vocabulary: int) -> float:
    """Returns the logarithm of the sum of exp(score) over the banned tokens."""
    position, log_banned = int32s_at(job.states)[row * STATE_SIZE + POSITION], -np.inf
    for index in range(job.ban_count):
        ban = ban_at(job.bans + index * BAN_BYTES)
        applies = (ban.row < 0 or ban.row == row) and ban.first_position <= position <= ban.last_position
        if applies and 0 <= ban.token < vocabulary:
            if job.wanted == Wanted.BEST:
                log_banned = np.logaddexp(log_banned, scores[ban.token])
            scores[ban.token] = -np.inf
    return log_banned


@routine
def _top(scores: Pointer, vocabulary: int, count: int, best: Pointer, tokens: Pointer) -> None:
    """The highest scores, in order. Of two equal ones, the lower token comes first."""
    last = count - 1
    for rank in range(count):
        best[rank], tokens[rank] = -np.inf, 0
    floor = _floor_of_top(scores, vocabulary, count)
    for start in range(0, vocabulary, STRETCH):
        higher = _above(scores, start, vocabulary, max(floor, best[last]))
        while higher:
            token, higher = start + lowest_bit(higher), higher ^ (1 << lowest_bit(higher))
            score, rank = scores[token], last
            if not score < np.inf:
                for rank in range(count):
                    best[rank] = -np.inf
                return
            if score > best[last]:
                while rank and score > best[rank - 1]:
                    best[rank], tokens[rank] = best[rank - 1], tokens[rank - 1]
                    rank -= 1
                best[rank], tokens[rank] = score, token


@inline
def _floor_of_top(scores: Pointer, vocabulary: int, count: int) -> float:
    """Just under a score that `count` others reach, so that few are looked at one by one.

    Each lane's maximum is a different token's score, so the `count`-th highest of them will do.
    """
    if not 1 < count <= LANES:
        return float32(-np.inf)
    peaks = other_peaks = splat(-np.inf)
    for k in range(0, vocabulary - LANES + 1, LANES):  # two maxima take turns, as in `peak_of`
        peaks, other_peaks = other_peaks, maximum(peaks, load(scores + k))
    peaks = maximum(peaks, other_peaks)
    for _ in range(count - 1):  # a tie only lowers the floor
        peaks = peaks - where_at_least(peaks, largest(peaks), 1e30)
    floor = largest(peaks)
    return float32(floor - 1e-3 * abs(floor) - 1e-3) if floor > -1e29 else float32(-np.inf)


@inline
def _above(scores: Pointer, start: int, vocabulary: int, threshold: float) -> int:
    """A bit for each score in a stretch that is above the threshold, or is NaN."""
    bits = 0
    if start + STRETCH <= vocabulary:
        for k in range(0, STRETCH, LANES):
            bits |= lanes_above(load(scores + (start + k)), threshold) << k
    else:
        for k in range(0, vocabulary - start, LANES):
            bits |= (
                lanes_above(load_first(scores + (start + k), vocabulary - start - k, -np.inf), threshold) << k
            )
    return bits


@routine
def _log_sum_exp(scores: Pointer, vocabulary: int, peak: float) -> float:
    return np.float64(peak) + np.log(exponentiate(scores, vocabulary, peak, 1.0, False))
