"""Runs a recorded program (see recording.py) without returning to Python."""

import enum
import math

import numpy as np
from numba import prange

from vanilla_transformer.kernels.float_product import linear
from vanilla_transformer.kernels.integer_product import multiply, quantize_to_bytes
from vanilla_transformer.kernels.panel_product import panel_linear
from vanilla_transformer.kernels.rows import attend, normalize
from vanilla_transformer.kernels.simd import (
    LANES,
    Pointer,
    bfloats_at,
    compare_and_swap,
    exp,
    floats_at,
    int8s_at,
    int32s_at,
    int64s_at,
    kernel,
    load,
    maximum,
    parallel_kernel,
    read_shared,
    routine,
    share,
    splat,
    store,
    write_shared,
)


class Operation(enum.IntEnum):
    """An instruction is one of these, four registers (the output's first), then five constants."""

    LINEAR_FP32 = 0  # x; columns, length, weight, bias
    LINEAR_BF16 = 1  # the same
    LINEAR_PANELS = 2  # the same
    LINEAR_INT8 = 3  # quantized x, its scales; columns, length, weight, bias, the weight's scales
    QUANTIZE = 4  # x, a second output for the scales; width
    ADD_NORM = 5  # x, sublayer output; width, gain, bias, epsilon's address
    ATTEND = 6  # queries, keys, values; heads, d_k, d_v, which of the two kinds of `spans`
    RELU = 7  # x; width
    SWISH = 8
    GELU = 9


PATIENCE = 2000  # polls, about a microsecond, before a thread offers to do another's part
COUNTER_SPACING = 16  # keeps each counter in a cache line of its own


@kernel
def run(
    thread: int,
    program: np.ndarray,
    registers: np.ndarray,
    rows: int,
    spans: tuple,
    scratch: np.ndarray,
    progress: np.ndarray,
) -> None:
    """`registers` holds addresses. In each kind of `spans`, (slots, ranges), row r attends to ranges[1, r]
    keys, listed in `slots` from ranges[0, r] on.

    Each instruction has a part for each row of `scratch`, and `progress` counts for each part the
    instructions begun and done. A thread does its own part, then any that nobody has begun. So any number
    of threads, even one, completes the program.
    """
    parts = len(scratch)
    for index in range(len(program)):
        instruction = int64s_at(program.ctypes.data) + index * program.shape[1]
        for offset in range(parts):
            part, polls = (thread + offset) % parts, 0
            begun = int64s_at(progress.ctypes.data) + 2 * part * COUNTER_SPACING
            done = begun + COUNTER_SPACING
            while read_shared(done) <= index:
                polls += 1
                if (
                    (offset == 0 or polls > PATIENCE)
                    and read_shared(begun) == index
                    and compare_and_swap(begun, index, index + 1)
                ):
                    scores = floats_at(scratch.ctypes.data) + part * scratch.shape[1]
                    _execute(instruction, int64s_at(registers.ctypes.data), rows, spans, scores, part, parts)
                    write_shared(done, index + 1)


@parallel_kernel
def run_together(
    threads: int,
    program: np.ndarray,
    registers: np.ndarray,
    rows: int,
    spans: tuple,
    scratch: np.ndarray,
    progress: np.ndarray,
) -> None:
    (source_slots, source_ranges), (target_slots, target_ranges) = spans  # prange takes no nested tuples
    for thread in prange(threads):
        run(
            np.int64(thread),
            program,
            registers,
            rows,
            ((source_slots, source_ranges), (target_slots, target_ranges)),
            scratch,
            progress,
        )


@routine
def _execute(
    instruction: Pointer, registers: Pointer, rows: int, spans: tuple, scores: Pointer, part: int, parts: int
) -> None:
    operation, constants = instruction[0], instruction + 5
    out, x = floats_at(registers[instruction[1]]), floats_at(registers[instruction[2]])
    y, z = floats_at(registers[instruction[3]]), floats_at(registers[instruction[4]])
    start, stop = share(rows, part, parts)
    width = constants[0]
    if operation <= Operation.LINEAR_INT8:
        shape, weight, bias = (rows, width, constants[1]), constants[2], floats_at(constants[3])
        if operation == Operation.LINEAR_FP32:
            linear(x, floats_at(weight), bias, shape, out, part, parts)
        elif operation == Operation.LINEAR_PANELS:
            panel_linear(x, floats_at(weight), bias, shape, out, part, parts)
        elif operation == Operation.LINEAR_BF16:
            linear(x, bfloats_at(weight), bias, shape, out, part, parts)
        else:
            words, scales, in_panels = int32s_at(registers[instruction[2]]), floats_at(constants[4]), False
            multiply(words, y, in_panels, int8s_at(weight), scales, shape, bias, 0, out, part, parts)
    elif operation == Operation.QUANTIZE:
        quantize_to_bytes(x, rows, width, int8s_at(registers[instruction[1]]), y, part, parts)
    elif operation == Operation.ADD_NORM:
        gain, bias, epsilon = floats_at(constants[1]), floats_at(constants[2]), floats_at(constants[3])[0]
        for row in range(start, stop):
            for k in range(row * width, (row + 1) * width, LANES):
                store(out + k, load(x + k) + load(y + k))
            normalize(out + row * width, width, gain, bias, epsilon, out + row * width)
    elif operation == Operation.ATTEND:
        heads, d_k, d_v = sizes = constants[0], constants[1], constants[2]
        slots, ranges = spans[constants[3]]
        for row in range(start, stop):
            seen, count = int32s_at(slots.ctypes.data) + ranges[0, row], np.int64(ranges[1, row])
            attend(x + row * heads * d_k, y, z, seen, count, sizes, scores, out + row * heads * d_v)
    else:
        _activate(operation, x + start * width, (stop - start) * width, out + start * width)


@routine
def _activate(operation: int, x: Pointer, count: int, out: Pointer) -> None:
    if operation == Operation.RELU:
        for k in range(0, count, LANES):
            store(out + k, maximum(load(x + k), 0.0))
    elif operation == Operation.SWISH:
        for k in range(0, count, LANES):
            store(out + k, load(x + k) / (exp(splat(0.0) - maximum(load(x + k), -80.0)) + 1.0))
    else:
        for k in range(count):
            out[k] = 0.5 * x[k] * (1 + math.erf(x[k] / math.sqrt(2)))
