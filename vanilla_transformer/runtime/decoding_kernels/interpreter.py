"""Runs a job's instructions (see records.py) without returning to Python."""

import numpy as np

from vanilla_transformer.runtime.decoding_kernels.elementwise import activate, combine, copy_columns
from vanilla_transformer.runtime.decoding_kernels.lookup import look_up
from vanilla_transformer.runtime.products.in_place import linear
from vanilla_transformer.runtime.products.integers import multiply, quantize_to_bytes
from vanilla_transformer.runtime.products.panels import panel_linear
from vanilla_transformer.runtime.program import SOURCE
from vanilla_transformer.runtime.records import (
    ANCESTORS,
    COUNTER_SPACING,
    HELPERS_INSIDE,
    JOB,
    POSITION,
    SOURCE_LENGTH,
    SOURCE_START,
    TURN,
    Instruction,
    Job,
    Layout,
    Opcode,
)
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.floats import float_of_bits, load, store
from vanilla_transformer.runtime.simd.pointers import (
    Pointer,
    bfloats_at,
    floats_at,
    int8s_at,
    int32s_at,
    int64s_at,
    record_reader,
)
from vanilla_transformer.runtime.simd.rows import attend, normalize
from vanilla_transformer.runtime.simd.sharing import (
    add_shared,
    compare_and_swap,
    read_shared,
    share,
    write_shared,
)
from vanilla_transformer.runtime.sizes import LANES, stored_shape

PATIENCE = 2000  # polls, about a microsecond, before a thread offers to do another's part
IDLE_POLLS = 2_000_000  # about a millisecond, before a helper leaves
INSTRUCTION_BYTES = 8 * len(Instruction._fields)

job_at, instruction_at = record_reader(Job), record_reader(Instruction)


@routine
def run(job: int, board_address: int, thread: int) -> None:
    """Thread 0 does the job, and offers it on the board if there is one. Other threads help from there."""
    board = int64s_at(board_address)
    if thread:
        _help(board, thread)
    elif board_address:
        write_shared(board + JOB, job)
        add_shared(board + TURN, 1)
        _work(job, thread)
        add_shared(board + TURN, 1)
        while read_shared(board + HELPERS_INSIDE):  # they still read the job's memory
            pass
    else:
        _work(job, thread)


@inline
def _help(board: Pointer, thread: int) -> None:
    last_turn = polls = 0
    while polls < IDLE_POLLS:
        turn = read_shared(board + TURN)
        polls += 1
        if turn % 2 and turn != last_turn:
            add_shared(board + HELPERS_INSIDE, 1)
            if read_shared(board + TURN) == turn:  # it is still open, so its owner will wait for us
                _work(read_shared(board + JOB), thread)
            add_shared(board + HELPERS_INSIDE, -1)
            last_turn, polls = turn, 0


@routine
def _work(job_address: int, thread: int) -> None:
    """Each instruction is cut into parts. A thread does its own, then any that nobody has begun.

    So any number of threads, even one, completes the job.
    """
    job = job_at(job_address)
    for index in range(job.instruction_count):
        for offset in range(job.parts):
            part, polls = (thread + offset) % job.parts, 0
            begun = int64s_at(job.progress) + 2 * part * COUNTER_SPACING
            done = begun + COUNTER_SPACING
            while read_shared(done) <= index:
                polls += 1
                if (
                    (offset == 0 or polls > PATIENCE)
                    and read_shared(begun) == index
                    and compare_and_swap(begun, index, index + 1)
                ):
                    _execute(instruction_at(job.instructions + index * INSTRUCTION_BYTES), job, part)
                    write_shared(done, index + 1)


@inline
def _execute(instruction: Instruction, job: Job, part: int) -> None:
    addresses, opcode, width = int64s_at(job.addresses), instruction.opcode, instruction.width
    out, first = floats_at(addresses[instruction.out]), floats_at(addresses[instruction.first])
    second, third = floats_at(addresses[instruction.second]), floats_at(addresses[instruction.third])
    start, stop = share(job.rows, part, job.parts)
    if opcode == Opcode.LINEAR:
        _linear(instruction, job, part)
    elif opcode == Opcode.QUANTIZE:
        values = int8s_at(_after_scales(addresses[instruction.out], job.rows, instruction.depth))
        quantize_to_bytes(first, job.rows, instruction.depth, values, out, part, job.parts)
    elif opcode == Opcode.NORM:
        addend, epsilon = floats_at(addresses[instruction.fourth]), float_of_bits(instruction.number)
        for row in range(start, stop):
            for k in range(row * width, (row + 1) * width, LANES):
                store(out + k, load(first + k) + load(addend + k) if instruction.option else load(first + k))
            normalize(out + row * width, width, second, third, epsilon, out + row * width)
    elif opcode == Opcode.ATTEND:
        heads, d_k, scale = instruction.heads, instruction.depth, float_of_bits(instruction.number)
        scores = floats_at(job.scratch) + part * job.scratch_size
        for row in range(start, stop):
            state = int32s_at(job.states) + row * job.state_size
            slots, count = state + ANCESTORS, np.int64(state[POSITION] + 1)
            if instruction.option == SOURCE:
                slots = int32s_at(job.source_slots) + np.int64(state[SOURCE_START])
                count = np.int64(state[SOURCE_LENGTH])
            query, sizes = first + row * heads * d_k, (heads, d_k, width // heads)
            attend(query, second, third, slots, count, sizes, scale, scores, out + row * width)
    elif opcode == Opcode.LOOK_UP:
        table, scales = addresses[instruction.first], second
        for row in range(start, stop):
            index = np.int64(int32s_at(job.states)[row * job.state_size + instruction.option])
            look_up(table, scales, instruction.layout, instruction.depth, width, index, out + row * width)
    elif opcode == Opcode.COLUMNS:
        for row in range(start, stop):
            copy_columns(first + (row * instruction.depth + instruction.option), width, out + row * width)
    elif opcode <= Opcode.MULTIPLY:
        for row in range(start, stop):
            combine(opcode, first + row * width, second + row * instruction.depth, width, out + row * width)
    else:
        activate(opcode, first + start * width, (stop - start) * width, out + start * width)


@inline
def _linear(instruction: Instruction, job: Job, part: int) -> None:
    addresses, shape = int64s_at(job.addresses), (job.rows, instruction.width, instruction.depth)
    x, weight = addresses[instruction.first], addresses[instruction.second]
    bias, out = floats_at(addresses[instruction.third]), floats_at(addresses[instruction.out])
    if instruction.layout == Layout.IN_PLACE:
        linear(floats_at(x), floats_at(weight), bias, shape, out, part, job.parts)
    elif instruction.layout == Layout.PANELS:
        panel_linear(floats_at(x), floats_at(weight), bias, shape, out, part, job.parts)
    elif instruction.layout == Layout.BF16:
        linear(floats_at(x), bfloats_at(weight), bias, shape, out, part, job.parts)
    else:
        values, scales = (
            int32s_at(_after_scales(x, job.rows, instruction.depth)),
            addresses[instruction.fourth],
        )
        multiply(
            values,
            floats_at(x),
            False,
            int8s_at(weight),
            floats_at(scales),
            shape,
            bias,
            0,
            out,
            part,
            job.parts,
        )


@inline
def _after_scales(address: int, rows: int, length: int) -> int:
    blocks, stored_rows, _ = stored_shape(rows, length)
    return address + 4 * blocks * stored_rows
