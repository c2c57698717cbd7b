"""What Python hands to the decoding kernels. Every field is an int64; most are addresses."""

import enum
import struct
from typing import NamedTuple


def float_bits(number: float) -> int:
    """A float32 as a field."""
    return int.from_bytes(struct.pack(">f", number))


class Command(enum.IntEnum):
    """With what the address that comes with it points to."""

    RUN = 0  # a `Job`
    SEARCH = 1  # a `Search`
    HELP = 2  # a board


class Opcode(enum.IntEnum):
    """With the operands and sizes of each. All but LINEAR compute each row by itself."""

    LINEAR = 0  # first: x, second: weight, third: bias; depth: x's width; number: the floor of its results
    TOKENS = 1  # first: a packed table; depth: its rows
    POSITIONS = 2  # first: a plain table
    PACK = 3  # first: x; depth: its width
    NORM = 4  # first: x, second: gain, third: bias, fourth: added to x if option is 1; number: epsilon
    KEEP = 5  # first: a row, which goes to its slot
    ATTEND = (
        6  # first: queries, second: keys, third: values; depth: d_k; option: the keys' field of the state
    )
    COLUMNS = 7  # first: x; depth: its width; option: the first column
    CHOOSE = 8  # first: logits. It writes the job's `log_probs` and `tokens`.
    SCREEN = 9  # the same from rough logits; second: x, third: weight, fourth: bias, fifth: `Bounds`
    ADD = 10  # first, second; depth: the distance between the second's rows, which is 0 for a vector
    MULTIPLY = 11  # the same
    RELU = 12  # first
    SILU = 13
    GELU = 14
    GELU_TANH = 15
    SIGMOID = 16
    TANH = 17


class Instruction(NamedTuple):
    """Operands are places in `Job.addresses`, so an instruction does not depend on where anything lies."""

    opcode: int
    width: int  # of the output
    out: int = 0
    first: int = 0
    second: int = 0
    third: int = 0
    fourth: int = 0
    fifth: int = 0
    kind: int = 0  # of a packed operand
    depth: int = 0
    heads: int = 0
    option: int = 0
    first_map: int = 0  # of attention to the source: how many such heads come before its own
    number: int = 0  # the bits of a float32
    phase: int = 0  # threads wait for each other between two phases


class Bounds(NamedTuple):
    """How far rough logits can be off. These are float32, and each is the largest among all the tokens."""

    rounding: float  # the length of the difference between a row of weights and its rounded form
    length: float  # of the rounded form


# A row's state is int32. A slot is a place for one token's keys and values, in every layer. A row attends to
# tokens of its own side and to those of the source. Of each, it has a count and the start of a list of slots
# in `Job.lists`. GIVEN is the token to score, the bits of a random float32 to sample with, or else the
# rank of the row's parent in its beam.
TOKEN, POSITION, SLOT, OWN_LIST, OWN_COUNT, SOURCE_LIST, SOURCE_COUNT, GIVEN, STATE_SIZE = range(9)


class Wanted(enum.IntEnum):
    """What is to be made of each row's logits."""

    BEST = 0  # the likeliest tokens, with their log-probabilities
    RENORMALIZED = 1  # the same, with the probability of banned tokens shared among the rest
    ONLY_THE_BEST = 2  # one token, without its log-probability
    SAMPLE = 3  # likewise
    LOG_PROB = 4  # of the given token


class Ban(NamedTuple):
    """A token that may not follow those at these positions, in one row or in all (-1)."""

    token: int
    row: int = -1
    first_position: int = 0
    last_position: int = 2**31


class Job(NamedTuple):
    """One pass over some instructions. A kernel may change the first four fields between two passes."""

    instructions: int
    instruction_count: int
    rows: int
    states: int

    interpreter: int
    addresses: int
    lists: int  # int32
    scratch: int  # `scratch_size` floats for each part
    scratch_size: int
    progress: int  # for each part, the phases begun and those done
    parts: int
    board: int  # where the job is offered to helper threads; 0 if it is not

    log_probs: int  # float32, [rows, candidates]
    tokens: int  # int32, the same
    wanted: int
    candidates: int
    bans: int
    ban_count: int
    temperature: int  # the bits of a float32
    top_k: int
    top_p: int  # the bits of a float32

    maps: int  # 0, or float32 [rows, map_count, map_width] for the weights of attention to the source
    map_count: int
    map_width: int


COUNTER_SPACING = 16  # int64 values; keeps each shared counter in a cache line of its own
# The board on which a job is offered to helper threads. The job is open while TURN is odd.
TURN, JOB, HELPERS_INSIDE, BOARD_SIZE = 0, 1, COUNTER_SPACING, 2 * COUNTER_SPACING


class Search(NamedTuple):
    """One thread's search. It works on a few sentences at a time, each in a seat, and shares their queue."""

    job: int
    encoder: int  # instructions
    encoder_count: int
    decoder: int
    decoder_count: int
    counters: int  # see below
    seats: int  # `Seat` records
    seat_count: int
    states: int  # for the decoder, [2, seat_count * beams, STATE_SIZE]: of this step's rows and of the next's
    totals: int  # float64, [2, seat_count * beams]: their summed log-probabilities
    ranks: int  # int32, [beams]: scratch
    encoder_states: int
    encoder_rows: int  # at most; `Job.lists` begins with the numbers up to this
    source_lists: int  # where in `Job.lists` each seat's slots begin, [seat_count, longest_source]
    longest_source: int
    own_lists: int  # likewise each row's, [2, seat_count * beams, positions]
    positions: int
    source_links: (
        int  # int32: for each slot, the next in its chain. A seat has a chain, as have the free slots.
    )
    past_links: int
    past_tokens: int  # int32: the token in each slot
    rows_before_a_pause: int

    queue: int  # the number of sentences taken, by all threads
    sentences: int  # `Sentence` records
    sentence_count: int
    source_tokens: int  # int32
    draws: int  # float32, for sampling
    last_penalties: int  # float64, [sentence_count]: at each sentence's limit
    found_scores: int  # float64, [sentence_count, beams], best first
    found_lengths: int  # int32, [sentence_count, results], zeroed
    found_tokens: int  # int32

    beams: int
    results: int
    start_token: int
    end_tokens: int  # int32
    end_count: int
    forced_first_token: int  # -1 for none
    forced_last_token: int
    early_stopping: int  # 0, 1 or NEVER
    penalties: int  # float64, by length. The first is the beam's margin instead.

    recorded: int  # 0, or by step the addresses of a `Record`'s scores and origins, which are 0 until needed
    records_log_probs: int  # and not logits


class Sentence(NamedTuple):
    start: int  # in `source_tokens`
    length: int
    limit: int  # of its translation
    room: int  # the most tokens that it can get: the limit, or `positions`
    place: int  # of its first draw. Times `results`, of its first token found.


NEVER = 2
# A seat is int64. It is empty while it has no live hypothesis.
SENTENCE, FIRST_ROW, LIVE, FINISHED, SOURCE_CHAIN, PAST_CHAIN, SEAT_SIZE = range(7)
# A search's counters. HALF says which of the two halves of `states` holds the present step.
STATUS, ROWS, HALF, SEATED, SOURCE_HEAD, FREE_SOURCE, PAST_HEAD, FREE_PAST, STEPS = range(9)
WANTED_STEP, COUNTERS = 9, 10


class Status(enum.IntEnum):
    """Why a search has returned."""

    PAUSED = 0  # so that Python can notice Ctrl-C
    NEEDS_SLOTS = 1
    TOO_LONG = 2
    NEEDS_TABLE = 3  # for WANTED_STEP
    DONE = 4
