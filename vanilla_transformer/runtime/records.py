"""What Python hands to the decoding kernels. Every field is an int64; most are addresses."""

import enum
from typing import NamedTuple


class Layout(enum.IntEnum):
    """How a weight matrix is stored."""

    IN_PLACE = 0  # float32, as torch has it
    PANELS = 1  # float32, in the order in which the product reads it
    BF16 = 2
    INT8 = 3


class Opcode(enum.IntEnum):
    """With the operands and sizes of each."""

    LOOK_UP = 0  # first: table, second: its scales; depth: its rows; option: a field of the row's state
    LINEAR = 1  # first: x, second: weight, third: bias, fourth: the weight's scales; depth: x's width
    QUANTIZE = 2  # first: x; depth: its width
    NORM = 3  # first: x, second: gain, third: bias, fourth: added to x if option is 1; number: epsilon
    ATTEND = 4  # first: queries, second: keys, third: values; depth: d_k; option: the keys' side
    COLUMNS = 5  # first: x; depth: its width; option: the first column
    ADD = 6  # first, second; depth: the distance between the second's rows, which is 0 for a vector
    MULTIPLY = 7  # the same
    RELU = 8  # first
    SILU = 9
    GELU = 10
    GELU_TANH = 11
    SIGMOID = 12
    TANH = 13


class Instruction(NamedTuple):
    """Operands are places in `Job.addresses`, so an instruction does not depend on where anything lies."""

    opcode: int
    width: int  # of the output
    out: int = 0
    first: int = 0
    second: int = 0
    third: int = 0
    fourth: int = 0
    layout: int = 0
    depth: int = 0
    heads: int = 0
    option: int = 0
    number: int = 0  # the bits of a float32


# A row's state is int32: its token and position, and the first slot and the length of its source sentence.
# A target row then lists the slots in which its ancestors, and last itself, put their keys and values.
TOKEN, POSITION, SOURCE_START, SOURCE_LENGTH, ANCESTORS = range(5)


class Job(NamedTuple):
    """One run of the encoder's or the decoder's instructions."""

    instructions: int
    instruction_count: int
    addresses: int
    rows: int
    states: int
    state_size: int
    source_slots: int  # 0, 1, 2 and so on
    scratch: int  # for attention's scores: `scratch_size` floats for each part
    scratch_size: int
    progress: int  # for each part, the instructions begun and those done
    parts: int


COUNTER_SPACING = 16  # int64 values; keeps each shared counter in a cache line of its own
# The board on which a job is offered to helper threads. The job is open while TURN is odd.
TURN, JOB, HELPERS_INSIDE, BOARD_SIZE = 0, 1, COUNTER_SPACING, 2 * COUNTER_SPACING
