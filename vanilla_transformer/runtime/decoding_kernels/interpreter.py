"""Runs a job's instructions (see records.py) without returning to Python."""

from numba import int64

from vanilla_transformer.runtime.decoding_kernels.attending import attend, keep_weights
from vanilla_transformer.runtime.decoding_kernels.elementwise import activate, combine
from vanilla_transformer.runtime.decoding_kernels.next_tokens import choose, screen
from vanilla_transformer.runtime.decoding_kernels.operands import look_up, pack_row
from vanilla_transformer.runtime.products.multiply import Output, multiply, packed, plain
from vanilla_transformer.runtime.products.packed import reads_floats
from vanilla_transformer.runtime.records import (
    COUNTER_SPACING,
    POSITION,
    SLOT,
    SOURCE_LIST,
    STATE_SIZE,
    TOKEN,
    Instruction,
    Job,
    Opcode,
)
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.floats import float_of_bits
from vanilla_transformer.runtime.simd.pointers import Matrix, floats_at, int32s_at, int64s_at, record_reader
from vanilla_transformer.runtime.simd.rows import copy, normalize
from vanilla_transformer.runtime.simd.sharing import (
    compare_and_swap,
    read_shared,
    share,
    write_shared,
)

PATIENCE = 2000  # polls, about a microsecond, before a thread offers to do another's part
INSTRUCTION_BYTES, ADD = 8 * len(Instruction._fields), Opcode.ADD.value

job_at, instruction_at = record_reader(Job), record_reader(Instruction)


@routine
def work(job_address: int, thread: int) -> None:
    """Each phase is cut into parts. A thread does its own, then any that nobody has begun.

    So any number of threads, even one, completes the job.
    """
    job, first, phase = job_at(job_address), 0, 0
    while first < job.instruction_count:
        stop = first + 1
        while stop < job.instruction_count and _at(job, stop).phase == _at(job, first).phase:
            stop += 1
        for offset in range(job.parts):
            part, polls = (thread + offset) % job.parts, 0
            begun = int64s_at(job.progress) + 2 * part * COUNTER_SPACING
            done = begun + COUNTER_SPACING
            while read_shared(done) <= phase:
                polls += 1
                if (
                    (offset == 0 or polls > PATIENCE)
                    and read_shared(begun) == phase
                    and compare_and_swap(begun, phase, phase + 1)
                ):
                    for index in range(first, stop):
                        _execute(_at(job, index), job, part)
                    write_shared(done, phase + 1)
        first, phase = stop, phase + 1


@inline
def _at(job: Job, index: int) -> Instruction:
    return instruction_at(job.instructions + index * INSTRUCTION_BYTES)


@inline
def _execute(instruction: Instruction, job: Job, part: int) -> None:
    places, opcode, kind = int64s_at(job.addresses), instruction.opcode, instruction.kind
    width, depth, number = instruction.width, instruction.depth, float_of_bits(instruction.number)
    out_address, first_address = places[instruction.out], places[instruction.first]
    if opcode == Opcode.LINEAR:
        x = (
            plain(first_address, depth)
            if reads_floats(kind)
            else packed(kind, first_address, job.rows, depth, False)
        )
        output = Output(out_address, places[instruction.third], int64(0), instruction.number)
        multiply(kind, x, places[instruction.second], (job.rows, width, depth), output, part, job.parts)
        return
    first, second, third = (
        floats_at(first_address),
        floats_at(places[instruction.second]),
        floats_at(places[instruction.third]),
    )
    start, stop = share(job.rows, part, job.parts)
    for row in range(start, stop):
        state, out = int32s_at(job.states) + row * STATE_SIZE, floats_at(out_address) + row * width
        if opcode == Opcode.NORM:
            if instruction.option:
                combine(
                    int64(ADD),
                    first + row * width,
                    floats_at(places[instruction.fourth]) + row * width,
                    width,
                    out,
                )
            else:
                copy(first + row * width, width, out)
            normalize(out, width, second, third, number, out)
        elif opcode == Opcode.PACK:
            pack_row(kind, first + row * depth, (job.rows, depth), row, out_address)
        elif opcode == Opcode.KEEP:
            copy(first + row * width, width, floats_at(out_address) + state[SLOT] * width)
        elif opcode == Opcode.ATTEND:
            slots, count = (
                int32s_at(job.lists) + int64(state[instruction.option]),
                int64(state[instruction.option + 1]),
            )
            heads, scores = instruction.heads, floats_at(job.scratch) + part * job.scratch_size
            attend(
                first + row * heads * depth,
                second,
                third,
                slots,
                count,
                (heads, depth, width // heads),
                number,
                scores,
                out,
            )
            if job.maps and instruction.option == SOURCE_LIST:
                maps = floats_at(job.maps) + (row * job.map_count + instruction.first_map) * job.map_width
                keep_weights(scores, heads, count, Matrix(maps, job.map_width))
        elif opcode == Opcode.TOKENS:
            look_up(kind, first_address, (depth, width), int64(state[TOKEN]), out)
        elif opcode == Opcode.POSITIONS:
            copy(first + state[POSITION] * width, width, out)
        elif opcode == Opcode.COLUMNS:
            copy(first + (row * depth + instruction.option), width, out)
        elif opcode == Opcode.CHOOSE:
            choose(job, row, first + row * width, width)
        elif opcode == Opcode.SCREEN:
            layer = kind, places[instruction.third], places[instruction.fourth], places[instruction.fifth]
            screen(job, row, first + row * width, second + row * depth, (width, depth), layer)
        elif opcode <= Opcode.MULTIPLY:
            combine(opcode, first + row * width, second + row * depth, width, out)
        else:
            activate(opcode, first + row * width, width, out)
