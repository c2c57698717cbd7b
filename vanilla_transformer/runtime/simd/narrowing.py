"""Rounding vectors of float32 to the narrow types of a product's operands."""

from typing import Any

from llvmlite import ir
from numba import types

from vanilla_transformer.runtime.simd.emitting import FLOATS, INTS, LANES, floats, instruction, ints, spread
from vanilla_transformer.runtime.simd.floats import ROUNDER
from vanilla_transformer.runtime.simd.llvm_ir import I8, I16, I32, on_floats, pick_lanes, read, write


def _in_lowest_bits(builder: Any, vector: Any, factor: Any, offset: int = 0) -> Any:
    """vector * factor + offset, rounded to an integer."""
    rounded = on_floats(builder, "fmuladd", vector, spread(builder, factor), FLOATS(ROUNDER + offset))
    return builder.bitcast(rounded, INTS)


def _in_highest_bits(builder: Any, vector: Any) -> Any:
    """Rounded to the nearest bfloat16, with a tie going away from zero."""
    return builder.add(builder.bitcast(vector, INTS), INTS(2**15))


def _interleaved(builder: Any, first: Any, second: Any, half: int) -> Any:
    """Each word holds this half (0 for the lower) of the word of `first`, and then of `second`."""
    first, second = (builder.bitcast(words, ir.VectorType(I16, 2 * LANES)) for words in (first, second))
    lanes = [2 * lane + half + offset for lane in range(LANES) for offset in (0, 2 * LANES)]
    return builder.bitcast(pick_lanes(builder, first, second, lanes), INTS)


@instruction(ints)
def int16_pairs(builder: Any, first: Any, first_factor: Any, second: Any, second_factor: Any) -> Any:
    """Lane i of the result holds first[i] and second[i], each times its factor."""
    low, high = _in_lowest_bits(builder, first, first_factor), _in_lowest_bits(builder, second, second_factor)
    return _interleaved(builder, low, high, 0)


@instruction(ints)
def bf16_pairs(builder: Any, first: Any, second: Any) -> Any:
    return _interleaved(builder, _in_highest_bits(builder, first), _in_highest_bits(builder, second), 1)


@instruction(types.none)
def store_bfloats(builder: Any, pointer: Any, vector: Any) -> None:
    upper = builder.lshr(_in_highest_bits(builder, vector), INTS(16))
    write(builder, pointer, builder.trunc(upper, ir.VectorType(I16, LANES)))


def byte_writer(offset: int) -> Any:
    """An instruction that stores vector * factor + offset as bytes."""

    def store_bytes(builder: Any, pointer: Any, vector: Any, factor: Any) -> None:
        rounded = _in_lowest_bits(builder, vector, factor, offset)
        write(builder, pointer, builder.trunc(rounded, ir.VectorType(I8, LANES)))

    return instruction(types.none)(store_bytes)


@instruction(floats)
def where_nonzero(builder: Any, pointer: Any, bits: Any, vector: Any) -> Any:
    """Keeps the lanes of `vector` whose word in memory has any of these bits, and zeroes the others."""
    chosen = builder.and_(read(builder, pointer, INTS), spread(builder, builder.trunc(bits, I32)))
    return builder.select(builder.icmp_unsigned("!=", chosen, INTS(0)), vector, FLOATS(0))
