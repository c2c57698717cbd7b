"""Between two steps of a search: choosing the best tokens, and following the chosen hypotheses."""

import numpy as np

from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    any_above,
    exp,
    floats_at,
    kernel,
    load,
    load_first,
    maximum,
    routine,
    splat,
    total,
)

BLOCK = 4 * LANES


@kernel
def best_tokens(
    logits: np.ndarray, count: int, banned: np.ndarray, banned_in_row: np.ndarray, renormalize: bool
) -> tuple[np.ndarray, np.ndarray]:
    """See `search.Steps`. `banned_in_row` is sorted by row. Banned logits are overwritten."""
    rows, vocabulary = logits.shape
    log_probs, tokens = np.empty((rows, count), np.float32), np.empty((rows, count), np.int64)
    pair = 0
    for row in range(rows):
        scores = floats_at(logits.ctypes.data) + row * vocabulary
        log_banned = -np.inf
        for token in banned:
            log_banned = _ban(scores, vocabulary, token, log_banned)
        while pair < len(banned_in_row) and banned_in_row[pair, 0] == row:
            log_banned = _ban(scores, vocabulary, banned_in_row[pair, 1], log_banned)
            pair += 1
        _top(scores, vocabulary, log_probs[row], tokens[row])
        if log_probs[row, 0] > -np.inf:
            log_mass = _log_sum_exp(scores, vocabulary, log_probs[row, 0])
            if not renormalize:
                log_mass = np.logaddexp(log_mass, log_banned)
            for rank in range(count):
                log_probs[row, rank] -= log_mass
    return log_probs, tokens


@kernel
def follow_parents(
    parents: np.ndarray, ancestry: np.ndarray, source_spans: np.ndarray, first_slot: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The new rows' ancestry, each with a new slot at its end, and their spans of source and target keys."""
    rows, length = len(parents), ancestry.shape[1] + 1
    extended = np.empty((rows, length), np.int32)
    source, target = np.empty((2, rows), np.int32), np.empty((2, rows), np.int32)
    for row, parent in enumerate(parents):
        for position in range(length - 1):
            extended[row, position] = ancestry[parent, position]
        extended[row, length - 1] = first_slot + row
        source[0, row], source[1, row] = source_spans[0, parent], source_spans[1, parent]
        target[0, row], target[1, row] = row * length, length
    return extended, source, target


@routine
def _ban(scores: Pointer, vocabulary: int, token: int, log_banned: float) -> float:
    if not 0 <= token < vocabulary:
        return log_banned
    score, scores[token] = scores[token], -np.inf
    return np.logaddexp(log_banned, score)


@routine
def _top(scores: Pointer, vocabulary: int, best: np.ndarray, tokens: np.ndarray) -> None:
    last = len(best) - 1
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
