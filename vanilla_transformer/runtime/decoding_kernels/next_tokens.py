"""Between two steps of a search: choosing the best tokens, and following the chosen hypotheses."""

import numpy as np

from vanilla_transformer.runtime.records import ANCESTORS, POSITION, TOKEN
from vanilla_transformer.runtime.simd.compiling import routine
from vanilla_transformer.runtime.simd.floats import any_above, exp, load, load_first, maximum, splat, total
from vanilla_transformer.runtime.simd.pointers import Pointer, floats_at, int32s_at, int64s_at
from vanilla_transformer.runtime.simd.rows import exponentiate
from vanilla_transformer.runtime.sizes import LANES

BLOCK = 4 * LANES


@routine
def best_tokens(
    logits: int,
    rows: int,
    vocabulary: int,
    count: int,
    bans: int,
    banned_count: int,
    pair_count: int,
    renormalize: int,
    results: int,
) -> None:
    """See `search.Steps`. Banned logits are overwritten.

    `bans` lists the tokens banned in all rows, then (row, token) pairs sorted by row.
    `results` gets the log-probabilities, [rows, count], then the tokens.
    """
    banned, pair = int64s_at(bans), 0
    pairs = banned + banned_count
    for row in range(rows):
        scores = floats_at(logits) + row * vocabulary
        best, tokens = floats_at(results) + row * count, int32s_at(results) + (rows + row) * count
        log_banned = -np.inf
        for index in range(banned_count):
            log_banned = _ban(scores, vocabulary, banned[index], log_banned)
        while pair < pair_count and pairs[2 * pair] == row:
            log_banned = _ban(scores, vocabulary, pairs[2 * pair + 1], log_banned)
            pair += 1
        _top(scores, vocabulary, count, best, tokens)
        if best[0] > -np.inf:
            log_mass = _log_sum_exp(scores, vocabulary, best[0])
            if not renormalize:
                log_mass = np.logaddexp(log_mass, log_banned)
            for rank in range(count):
                best[rank] -= log_mass


@routine
def log_probs(logits: int, rows: int, vocabulary: int, tokens: int, results: int) -> None:
    """Of one token in each row. The logits are overwritten."""
    for row in range(rows):
        scores = floats_at(logits) + row * vocabulary
        chosen = scores[int64s_at(tokens)[row]]
        peak, mass = exponentiate(scores, vocabulary)
        floats_at(results)[row] = chosen - (np.float64(peak) + np.log(mass))


@routine
def follow_parents(
    choices: int, rows: int, old_states: int, new_states: int, state_size: int, position: int, first_slot: int
) -> None:
    """Each new row takes its parent's state, with its own token and slot. `choices`: parents, then tokens."""
    for row in range(rows):
        parent = int32s_at(old_states) + int64s_at(choices)[row] * state_size
        state = int32s_at(new_states) + row * state_size
        for field in range(ANCESTORS + position):
            state[field] = parent[field]
        state[TOKEN], state[POSITION] = int64s_at(choices)[rows + row], position
        state[ANCESTORS + position] = first_slot + row


@routine
def _ban(scores: Pointer, vocabulary: int, token: int, log_banned: float) -> float:
    if not 0 <= token < vocabulary:
        return log_banned
    score, scores[token] = scores[token], -np.inf
    return np.logaddexp(log_banned, score)


@routine
def _top(scores: Pointer, vocabulary: int, count: int, best: Pointer, tokens: Pointer) -> None:
    last = count - 1
    for rank in range(last + 1):
        best[rank], tokens[rank] = -np.inf, 0
    for start in range(0, vocabulary, BLOCK):
        if start + BLOCK <= vocabulary:
            block = scores + start
            peaks = maximum(
                maximum(load(block), load(block + LANES)),
                maximum(load(block + 2 * LANES), load(block + 3 * LANES)),
            )
            if not any_above(peaks, best[last]):
                continue
        for token in range(start, min(start + BLOCK, vocabulary)):
            if scores[token] > best[last]:
                rank = last
                while rank and scores[token] > best[rank - 1]:
                    best[rank], tokens[rank] = best[rank - 1], tokens[rank - 1]
                    rank -= 1
                best[rank], tokens[rank] = scores[token], token


@routine
def _log_sum_exp(scores: Pointer, vocabulary: int, peak: float) -> float:
    whole = vocabulary - vocabulary % LANES
    sums = splat(0.0)
    for k in range(0, whole, LANES):
        sums += exp(load(scores + k) - peak)
    sums += exp(load_first(scores + whole, vocabulary - whole, -np.inf) - peak)
    return np.float64(peak) + np.log(total(sums))
