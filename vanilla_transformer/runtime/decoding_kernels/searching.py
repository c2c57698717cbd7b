"""The search of model/search.py as a kernel, which seats new sentences as others end.

Between two steps of a small model, Python would take a third of the time, and hold up the other threads.
records.py describes the arrays. tests/backends/test_kernel_search.py holds the two searches to one result.
"""

import numpy as np
from numba import int64

from vanilla_transformer.runtime.decoding_kernels.interpreter import INSTRUCTION_BYTES, instruction_at
from vanilla_transformer.runtime.decoding_kernels.offering import job_at, run
from vanilla_transformer.runtime.records import (
    FINISHED,
    FIRST_ROW,
    FREE_PAST,
    FREE_SOURCE,
    GIVEN,
    HALF,
    LIVE,
    NEVER,
    OWN_COUNT,
    OWN_LIST,
    PAST_CHAIN,
    PAST_HEAD,
    POSITION,
    ROWS,
    SEAT_SIZE,
    SEATED,
    SENTENCE,
    SLOT,
    SOURCE_CHAIN,
    SOURCE_COUNT,
    SOURCE_HEAD,
    SOURCE_LIST,
    STATE_SIZE,
    STATUS,
    STEPS,
    TOKEN,
    WANTED_STEP,
    Job,
    Search,
    Sentence,
    Status,
)
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES
from vanilla_transformer.runtime.simd.floats import load_first, store_first
from vanilla_transformer.runtime.simd.pointers import (
    Pointer,
    doubles_at,
    floats_at,
    int32s_at,
    int64s_at,
    record_reader,
)
from vanilla_transformer.runtime.simd.sharing import compare_and_swap, read_shared

SEATED_AT_REFILL = 0.75  # of the seats; the encoder then has several sentences at once
SENTENCE_BYTES, END_OF_CHAIN = 8 * len(Sentence._fields), -1

search_at, sentence_at = record_reader(Search), record_reader(Sentence)


@inline
def search(address: int) -> None:
    """Goes on from where the last call has left off. Its counters then hold a `Status`."""
    s = search_at(address)
    job, counters, rows_done = job_at(s.job), int64s_at(s.counters), 0
    while rows_done < s.rows_before_a_pause:
        tokens = _seat_sentences(s, job) if counters[SEATED] <= SEATED_AT_REFILL * s.seat_count else 0
        while tokens:
            _run(s, s.encoder, s.encoder_count, tokens, s.encoder_states)
            rows_done, tokens = rows_done + tokens, _seat_sentences(s, job)
        rows, states = counters[ROWS], s.states + 4 * STATE_SIZE * _row(s, counters[HALF], 0)
        if rows == 0 or rows > counters[FREE_PAST]:
            counters[STATUS] = Status.NEEDS_SLOTS.value if rows else Status.DONE.value
            return
        if s.recorded and _lacks_a_table(s, rows, states):
            counters[STATUS] = Status.NEEDS_TABLE.value
            return
        if not _give_slots(s, job):
            counters[STATUS] = Status.TOO_LONG.value
            return
        _run(s, s.decoder, s.decoder_count, rows, states)
        counters[ROWS] = 0
        for number in range(s.seat_count):
            if _seat(s, number)[LIVE]:
                if s.recorded:
                    _record(s, job, _seat(s, number), states)
                _extend(s, job, _seat(s, number))
        counters[HALF] ^= 1
        counters[STEPS] += 1
        rows_done += rows
    counters[STATUS] = Status.PAUSED.value


@inline
def _run(s: Search, instructions: int, count: int, rows: int, states: int) -> None:
    fields = int64s_at(s.job)
    fields[0], fields[1], fields[2], fields[3] = instructions, count, rows, states
    run(s.job)


@inline
def _seat(s: Search, number: int) -> Pointer:
    return int64s_at(s.seats) + number * SEAT_SIZE


@inline
def _sentence(s: Search, number: int) -> Sentence:
    return sentence_at(s.sentences + number * SENTENCE_BYTES)


@inline
def _row(s: Search, half: int, row: int) -> int:
    """A row's place in the arrays that have two halves."""
    return half * s.seat_count * s.beams + row


@inline
def _new_row(s: Search, half: int, token: int, position: int, total: float) -> Pointer:
    counters = int64s_at(s.counters)
    place = _row(s, half, counters[ROWS])
    counters[ROWS] += 1
    state = int32s_at(s.states) + place * STATE_SIZE
    state[TOKEN], state[POSITION] = token, position
    state[OWN_LIST], state[OWN_COUNT] = s.own_lists + place * s.positions, position + 1
    doubles_at(s.totals)[place] = total
    return state


@inline
def _take_slot(links: Pointer, pool: Pointer, chain: Pointer) -> int:
    """Moves the first free slot to the front of a chain. `pool` points to that slot and to the free count."""
    slot = pool[0]
    pool[0], pool[1] = links[slot], pool[1] - 1
    links[slot], chain[0] = chain[0], slot
    return slot


@inline
def _free_slots(links: Pointer, pool: Pointer, slot: int) -> None:
    """They are the next to be taken, while they are still in the cache."""
    while slot != END_OF_CHAIN:
        following = int64(links[slot])
        links[slot], pool[0], pool[1] = pool[0], slot, pool[1] + 1
        slot = following


@routine
def _seat_sentences(s: Search, job: Job) -> int:
    """Takes as many from the queue as the encoder has room for. Returns the rows that it is to encode."""
    counters, queue, rows = int64s_at(s.counters), int64s_at(s.queue), 0
    for number in range(s.seat_count):
        seat = _seat(s, number)
        while not seat[LIVE]:
            taken = read_shared(queue)
            if taken == s.sentence_count:
                return rows
            sentence = _sentence(s, taken)
            if sentence.length > min(counters[FREE_SOURCE], s.encoder_rows - rows):
                return rows
            if not compare_and_swap(queue, taken, taken + 1):
                continue
            seat[SENTENCE], seat[FIRST_ROW], seat[LIVE], seat[FINISHED] = taken, counters[ROWS], 1, 0
            seat[SOURCE_CHAIN] = seat[PAST_CHAIN] = END_OF_CHAIN
            counters[SEATED] += 1
            slots = s.source_lists + number * s.longest_source
            state = _new_row(s, counters[HALF], s.start_token, 0, 0.0)
            state[SOURCE_LIST], state[SOURCE_COUNT] = slots, sentence.length
            for position in range(sentence.length):
                state = int32s_at(s.encoder_states) + (rows + position) * STATE_SIZE
                state[TOKEN], state[POSITION] = (
                    int32s_at(s.source_tokens)[sentence.start + position],
                    position,
                )
                state[OWN_LIST], state[OWN_COUNT] = rows, sentence.length
                state[SLOT] = _take_slot(
                    int32s_at(s.source_links), counters + SOURCE_HEAD, seat + SOURCE_CHAIN
                )
                int32s_at(job.lists)[slots + position] = state[SLOT]
            rows += sentence.length
    return rows


@routine
def _give_slots(s: Search, job: Job) -> bool:
    """To this step's rows, with their draws. False if one has outgrown the program."""
    counters = int64s_at(s.counters)
    for number in range(s.seat_count):
        seat = _seat(s, number)
        for row in range(seat[FIRST_ROW], seat[FIRST_ROW] + seat[LIVE]):
            state = int32s_at(s.states) + _row(s, counters[HALF], row) * STATE_SIZE
            if state[POSITION] == s.positions:
                return False
            slot = state[SLOT] = _take_slot(int32s_at(s.past_links), counters + PAST_HEAD, seat + PAST_CHAIN)
            int32s_at(job.lists)[state[OWN_LIST] + state[POSITION]] = slot
            int32s_at(s.past_tokens)[slot] = state[TOKEN]
            if s.draws:
                state[GIVEN] = int32s_at(s.draws)[_sentence(s, seat[SENTENCE]).place + state[POSITION]]
    return True


@inline
def _lacks_a_table(s: Search, rows: int, states: int) -> bool:
    step = 0
    for row in range(rows):
        step = max(step, int32s_at(states)[row * STATE_SIZE + POSITION])
    int64s_at(s.counters)[WANTED_STEP] = step
    return step < s.positions and not read_shared(int64s_at(s.recorded) + 2 * step)


@routine
def _record(s: Search, job: Job, seat: Pointer, states: int) -> None:
    """Copies a seat's rows of scores, and notes their origins: see model/recording.py."""
    choice = instruction_at(s.decoder + (s.decoder_count - 1) * INSTRUCTION_BYTES)
    vocabulary = choice.width
    for rank in range(seat[LIVE]):
        row, place = seat[FIRST_ROW] + rank, seat[SENTENCE] * s.beams + rank
        state = int32s_at(states) + row * STATE_SIZE
        tables = int64s_at(s.recorded) + 2 * int64(state[POSITION])
        int64s_at(tables[1])[place] = state[GIVEN] * vocabulary + state[TOKEN]
        logits = floats_at(int64s_at(job.addresses)[choice.first]) + row * vocabulary
        best, out = row * job.candidates, floats_at(tables[0]) + place * vocabulary
        offset = logits[int32s_at(job.tokens)[best]] - floats_at(job.log_probs)[best]
        offset = offset if s.records_log_probs else np.float32(0)
        for k in range(0, vocabulary, LANES):
            store_first(out + k, vocabulary - k, load_first(logits + k, vocabulary - k, 0.0) - offset)


@routine
def _extend(s: Search, job: Job, seat: Pointer) -> None:
    """`Beam.extend`. Each row's candidates are in order already, so they only need merging."""
    counters, lists, ranks = int64s_at(s.counters), int32s_at(job.lists), int32s_at(s.ranks)
    first, live, limit = seat[FIRST_ROW], seat[LIVE], _sentence(s, seat[SENTENCE]).limit
    states = int32s_at(s.states) + _row(s, counters[HALF], first) * STATE_SIZE
    totals, length = doubles_at(s.totals) + _row(s, counters[HALF], first), states[POSITION] + 1
    forced = s.forced_first_token if length == 1 else -1
    if length == limit and s.forced_last_token >= 0:
        forced = s.forced_last_token
    for row in range(live):
        ranks[row] = 0
    seat[FIRST_ROW], seat[LIVE] = counters[ROWS], 0
    rank, too_low, best_total = 0, -np.inf, 0.0
    while seat[LIVE] < s.beams:
        total, parent = -np.inf, -1
        for row in range(live):
            if ranks[row] < (job.candidates if forced < 0 else 1):
                log_prob = floats_at(job.log_probs)[(first + row) * job.candidates + ranks[row]]
                own = totals[row] + log_prob if forced < 0 else totals[row]
                if own > total:
                    total, parent = own, row
        if rank == 0:
            too_low = total - doubles_at(s.penalties)[0]
        if not total > too_low:
            break
        token = (
            int32s_at(job.tokens)[(first + parent) * job.candidates + ranks[parent]] if forced < 0 else forced
        )
        ranks[parent] += 1
        old = states + parent * STATE_SIZE
        if not _ends(s, token) and length < limit:
            best_total = best_total if seat[LIVE] else total
            seat[LIVE] += 1
            new = _new_row(s, counters[HALF] ^ 1, token, length, total)
            new[SOURCE_LIST], new[SOURCE_COUNT] = old[SOURCE_LIST], old[SOURCE_COUNT]
            new[GIVEN] = parent
            for position in range(length):
                lists[new[OWN_LIST] + position] = lists[old[OWN_LIST] + position]
        elif rank < s.beams:
            _finish(s, seat, lists + int64(old[OWN_LIST]), length, token, total)
        rank += 1
    if not seat[LIVE] or (seat[FINISHED] and _is_settled(s, seat, length, best_total)):
        counters[ROWS], counters[SEATED], seat[LIVE] = seat[FIRST_ROW], counters[SEATED] - 1, 0
        _free_slots(int32s_at(s.source_links), counters + SOURCE_HEAD, seat[SOURCE_CHAIN])
        _free_slots(int32s_at(s.past_links), counters + PAST_HEAD, seat[PAST_CHAIN])


@inline
def _ends(s: Search, token: int) -> bool:
    found = False
    for index in range(s.end_count):
        found |= int32s_at(s.end_tokens)[index] == token
    return found


@inline
def _finish(s: Search, seat: Pointer, slots: Pointer, length: int, token: int, total: float) -> None:
    """`Beam._finish`. Of the hypotheses beyond those asked for, only the scores are kept."""
    sentence, score = _sentence(s, seat[SENTENCE]), total / doubles_at(s.penalties)[length]
    scores = doubles_at(s.found_scores) + seat[SENTENCE] * s.beams
    lengths = int32s_at(s.found_lengths) + seat[SENTENCE] * s.results
    tokens, rank = int32s_at(s.found_tokens) + sentence.place * s.results, seat[FINISHED]
    seat[FINISHED] = min(rank + 1, s.beams)
    while rank and score > scores[rank - 1]:
        if rank < s.beams:
            scores[rank] = scores[rank - 1]
        if rank < s.results:
            lengths[rank] = lengths[rank - 1]
            for k in range(rank * sentence.room, rank * sentence.room + lengths[rank]):
                tokens[k] = tokens[k - sentence.room]
        rank -= 1
    if rank < s.beams:
        scores[rank] = score
    if rank < s.results:
        lengths[rank], own = length, tokens + rank * sentence.room
        for position in range(1, length):
            own[position - 1] = int32s_at(s.past_tokens)[slots[position]]
        own[length - 1] = token


@inline
def _is_settled(s: Search, seat: Pointer, length: int, best_total: float) -> bool:
    """`Beam._is_settled`."""
    scores, penalty = doubles_at(s.found_scores) + seat[SENTENCE] * s.beams, doubles_at(s.penalties)[length]
    ceiling = best_total / max(penalty, doubles_at(s.last_penalties)[seat[SENTENCE]])
    if seat[FINISHED] >= s.results and ceiling <= scores[s.results - 1]:
        return True
    if seat[FINISHED] < s.beams or s.early_stopping == NEVER:
        return False
    return s.early_stopping == 1 or best_total / penalty <= scores[s.beams - 1]
