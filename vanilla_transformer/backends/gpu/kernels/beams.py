"""A step of model/search.py with nothing read back to the host.

Each sentence has a seat, with one row for each of its beams. Its keys and values are never moved: those that
beam b computes at position p stay in slot p * beams + b. A beam's path says, for each position, which token
it took there and from which beam: token * beams + beam.
"""

import triton
import triton.language as tl

from vanilla_transformer.backends.gpu.kernels.spans import LOWEST, load_head, of_head, product, take_in

NEVER = tl.constexpr(-float("inf"))
# The fields of a seat.
IS_LIVE, POSITION, LIMIT, SENTENCE, FIRST_SLOT, SOURCE_FIRST, SOURCE_STOP = map(tl.constexpr, range(7))
SEAT_SIZE = tl.constexpr(8)
# The settings. A forced token is -1 if there is none.
MIN_LENGTH, FORCED_FIRST, FORCED_LAST, RENORMALIZE, RANKS, RESULTS, STOPPING = map(tl.constexpr, range(7))
WHEN_OUTSCORED, WHEN_FULL, WHEN_CERTAIN = map(
    tl.constexpr, range(3)
)  # `early_stopping`: False, True, "never"
# The bits of a token's kind.
BANNED, BANNED_FIRST, END = map(tl.constexpr, (1, 2, 4))
FOUND = tl.constexpr(
    2
)  # the table of paths that holds finished ones; the live ones alternate between 0 and 1


@triton.jit(do_not_specialize=["slots"])
def attend_in_step(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seats: tl.tensor,
    paths: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    BEAMS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D_K: tl.constexpr,
    D_V: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """One head of a seat's rows. Without paths it attends to the source. With them it attends to the past,
    and first stores the new keys and values, which lie beside the queries.
    """
    number, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    seat, beam = seats + number * SEAT_SIZE, tl.arange(0, TILE)
    if tl.load(seat + IS_LIVE) != 0:
        rows, stop, is_beam = number * BEAMS + beam, (number + 1) * BEAMS, beam[:, None] < BEAMS
        q = load_head(queries, rows, stop, head, QUERY_STRIDE, D_K, D)
        if paths is None:
            start, end = tl.load(seat + SOURCE_FIRST), tl.load(seat + SOURCE_STOP)
        else:
            start, position = tl.load(seat + FIRST_SLOT), tl.load(seat + POSITION)
            own_paths = paths + position % 2 * slots + start + beam[:, None] * tl.load(seat + LIMIT)
            end = start + (position + 1) * BEAMS
            new_key = load_head(queries + HEADS * D_K, rows, stop, head, QUERY_STRIDE, D_K, D)
            places, is_column = of_head(end - BEAMS + beam, head, KEY_STRIDE, D_K, D)
            tl.store(keys + places, new_key, is_beam & is_column)
            new_value = load_head(queries + 2 * HEADS * D_K, rows, stop, head, QUERY_STRIDE, D_V, D)
            places, is_column = of_head(end - BEAMS + beam, head, KEY_STRIDE, D_V, D)
            tl.store(values + places, new_value, is_beam & is_column)
            tl.debug_barrier()
        highest, total = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
        gathered = tl.zeros((TILE, D), tl.float32)
        for next_key in range(start, end, STEP):
            others = next_key + tl.arange(0, STEP)
            k = load_head(keys, others, end, head, KEY_STRIDE, D_K, D)
            v = load_head(values, others, end, head, KEY_STRIDE, D_V, D)
            may_attend = is_beam & (others[None, :] < end)
            if paths is not None:
                earlier, writer = (others[None, :] - start) // BEAMS, (others[None, :] - start) % BEAMS
                taken = tl.load(own_paths + earlier, is_beam & (earlier < position), 0)
                may_attend &= tl.where(earlier < position, taken % BEAMS, beam[:, None]) == writer
            scores = tl.where(may_attend, product(q, tl.trans(k)) * scale, NEVER)
            highest, total, gathered = take_in(scores, v, highest, total, gathered)
        places, is_column = of_head(rows, head, HEADS * D_V, D_V, D)
        tl.store(out + places, gathered / tl.where(total == 0, 1.0, total)[:, None], is_beam & is_column)


@triton.jit
def _rules(seat: tl.tensor, settings: tl.tensor) -> tuple:
    """For the next token: the kinds that are banned, and the one that is forced."""
    length, forced_first = tl.load(seat + POSITION) + 1, tl.load(settings + FORCED_FIRST)
    bans = BANNED + tl.where(length == tl.where(forced_first < 0, 1, 2), BANNED_FIRST, 0)
    bans += tl.where(length <= tl.load(settings + MIN_LENGTH), END, 0)
    forced, forced_last = tl.where(length == 1, forced_first, -1), tl.load(settings + FORCED_LAST)
    return bans, tl.where((length == tl.load(seat + LIMIT)) & (forced_last >= 0), forced_last, forced)


@triton.jit
def _read_logits(
    row: tl.tensor,
    tokens: tl.tensor,
    kinds: tl.tensor,
    bans: tl.tensor,
    forced: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple:
    """All of them, and those that are allowed. A forced token is certain."""
    x = tl.where(tokens < SIZE, tl.load(row + tokens).to(tl.float32), NEVER)
    x = tl.where(forced < 0, x, tl.where(tokens == forced, 0.0, NEVER))
    return x, tl.where((forced < 0) & (tl.load(kinds + tokens) & bans != 0), NEVER, x)


@triton.jit
def summarize_logits(
    tops: tl.tensor,
    log_sums: tl.tensor,
    logits: tl.tensor,
    seats: tl.tensor,
    settings: tl.tensor,
    kinds: tl.tensor,
    BEAMS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """For a group of chunks in one row: each one's best allowed logit, and the log of its softmax's sum."""
    row, chunks = tl.program_id(0), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    seat = seats + row // BEAMS * SEAT_SIZE
    if tl.load(seat + IS_LIVE) != 0:
        bans, forced = _rules(seat, settings)
        tokens = tl.minimum(chunks, CHUNKS - 1)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        x, allowed = _read_logits(
            logits + row.to(tl.int64) * (CHUNKS * CHUNK), tokens, kinds, bans, forced, VOCABULARY
        )
        tl.store(tops + row * CHUNKS + chunks, tl.max(allowed, 1), chunks < CHUNKS)
        x = tl.where(tl.load(settings + RENORMALIZE) != 0, allowed, x)
        tl.store(log_sums + row * CHUNKS + chunks, _log_sum_exp(x), chunks < CHUNKS)


@triton.jit
def _log_sum_exp(x: tl.tensor) -> tl.tensor:
    highest = tl.maximum(tl.max(x, 1), LOWEST)
    return highest + tl.log(tl.sum(tl.exp(x - highest[:, None]), 1))


@triton.jit
def _first(is_wanted: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(is_wanted, places, 2**30))


@triton.jit
def _extend_path(path: tl.tensor, parent_path: tl.tensor, position: tl.tensor, entry: tl.tensor) -> None:
    for first in range(0, position + 1, 128):
        places = first + tl.arange(0, 128)
        tl.store(
            path + places,
            tl.where(places < position, tl.load(parent_path + places, places < position), entry),
            places <= position,
        )


@triton.jit(do_not_specialize=["slots"])
def extend_beams(
    seats: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    totals: tl.tensor,
    paths: tl.tensor,
    found_scores: tl.tensor,
    found_lengths: tl.tensor,
    tops: tl.tensor,
    log_sums: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    kinds: tl.tensor,
    penalties: tl.tensor,
    slots: tl.tensor,
    BEAMS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BEAM_TILE: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
) -> None:
    """`Beam.extend` for one seat. `penalties` holds the beam's margin, and then each length's penalty."""
    seat, first_row = seats + tl.program_id(0) * SEAT_SIZE, tl.program_id(0) * BEAMS
    if tl.load(seat + IS_LIVE) != 0:
        position, limit = tl.load(seat + POSITION), tl.load(seat + LIMIT)
        bans, forced = _rules(seat, settings)
        own_paths, first_found = paths + tl.load(seat + FIRST_SLOT), tl.load(seat + SENTENCE) * BEAMS
        penalty, margin = tl.load(penalties + position + 1), tl.load(penalties)
        beam, chunk = tl.arange(0, BEAM_TILE), tl.arange(0, CHUNK_TILE)
        is_beam, cells = beam < BEAMS, beam[:, None] * CHUNKS + chunk[None, :]
        inside = is_beam[:, None] & (chunk[None, :] < CHUNKS)
        best_in_chunk = tl.load(tops + first_row * CHUNKS + cells, inside, NEVER)
        log_sum = _log_sum_exp(tl.load(log_sums + first_row * CHUNKS + cells, inside, NEVER))
        old_totals = tl.load(totals + first_row + beam, is_beam, NEVER)
        found = tl.load(found_scores + first_found + beam, is_beam, float("inf"))
        new_totals, new_ids = tl.full((BEAM_TILE,), NEVER, tl.float64), tl.zeros((BEAM_TILE,), tl.int32)
        last_logits, last_tokens = tl.full((BEAM_TILE,), NEVER, tl.float32), tl.zeros((BEAM_TILE,), tl.int32)
        too_low = tl.max(new_totals)
        ranks = tl.where(position + 1 < limit, tl.load(settings + RANKS), BEAMS)
        rank, live = 0, 0
        tl.debug_barrier()  # every thread has read the old state

        while (rank < ranks) & (live < BEAMS):  # the candidates, best first
            best_in_row = tl.max(best_in_chunk, 1)
            offers = old_totals + (best_in_row - log_sum).to(tl.float64)
            offers = tl.where(offers == offers, offers, NEVER)  # not NaN
            total = tl.max(offers)
            too_low = tl.where(rank == 0, total - margin, too_low)
            if total > too_low:
                parent = _first(offers == total, beam)
                is_parent = beam == parent
                logit = tl.max(tl.where(is_parent, best_in_row, NEVER))
                cell = _first(is_parent[:, None] & (best_in_chunk == logit) & inside, cells)
                tokens = (cell - parent * CHUNKS) * CHUNK + tl.arange(0, CHUNK)
                row = logits + (first_row + parent).to(tl.int64) * (CHUNKS * CHUNK)
                _, allowed = _read_logits(row, tokens, kinds, bans, forced, VOCABULARY)
                # Of tokens with equal logits, the lowest that has not had its turn.
                taken = tl.max(tl.where(is_parent & (last_logits == logit), last_tokens, -1))
                token = _first((allowed == logit) & (tokens > taken), tokens)
                is_left = (allowed < logit) | ((allowed == logit) & (tokens > token))
                next_best = tl.max(tl.where(is_left, allowed, NEVER))
                best_in_chunk = tl.where((cells == cell) & inside, next_best, best_in_chunk)
                last_logits = tl.where(is_parent, logit, last_logits)
                last_tokens = tl.where(is_parent, token, last_tokens)

                parent_path, entry = own_paths + position % 2 * slots + parent * limit, token * BEAMS + parent
                if (tl.load(kinds + token) & END == 0) & (position + 1 < limit):
                    path = own_paths + (position + 1) % 2 * slots + live * limit
                    _extend_path(path, parent_path, position, entry)
                    new_totals = tl.where(beam == live, total, new_totals)
                    new_ids = tl.where(beam == live, token, new_ids)
                    live += 1
                elif (rank < BEAMS) & (total / penalty > tl.min(found)):
                    worst = _first(found == tl.min(found), beam)
                    _extend_path(own_paths + FOUND * slots + worst * limit, parent_path, position, entry)
                    tl.store(found_lengths + first_found + worst, position + 1)
                    found = tl.where(beam == worst, total / penalty, found)
                rank += 1
            else:
                rank = ranks

        # `Beam._is_settled`
        best, worst_found, stopping = tl.max(new_totals), tl.min(found), tl.load(settings + STOPPING)
        ceiling = best / tl.maximum(penalty, tl.load(penalties + limit))
        is_certain = tl.sum((is_beam & (found >= ceiling)).to(tl.int32)) >= tl.load(settings + RESULTS)
        is_enough = (stopping == WHEN_FULL) | ((stopping == WHEN_OUTSCORED) & (best / penalty <= worst_found))
        goes_on = (live > 0) & (is_certain == 0) & ((is_enough & (worst_found > NEVER)) == 0)
        tl.store(found_scores + first_found + beam, found, is_beam)
        tl.store(seat + IS_LIVE, goes_on.to(tl.int32))
        if goes_on:
            tl.store(seat + POSITION, position + 1)
            tl.store(totals + first_row + beam, new_totals, is_beam)
            tl.store(ids + first_row + beam, new_ids, is_beam)
            tl.store(positions + first_row + beam, position + 1, is_beam)
