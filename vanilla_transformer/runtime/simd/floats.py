"""Vectors of float32, in LLVM instructions that any processor can run."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from vanilla_transformer.runtime.simd.compiling import inline
from vanilla_transformer.runtime.simd.emitting import (
    F32,
    FLOATS,
    I16,
    I32,
    INTS,
    Vector,
    VectorType,
    call_llvm,
    first_lanes,
    floats,
    instruction,
    pick_lanes,
    read_vector,
    spread,
    widened,
)
from vanilla_transformer.runtime.sizes import LANES


def _define_operator(symbol: Any, name: str) -> None:
    """Lets kernels use a Python operator on a vector, as the LLVM instruction of this name."""

    @type_callable(symbol)
    def result_type(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            return left if left == floats else None

        return typer

    @lower_builtin(symbol, VectorType, types.Any)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = context.cast(builder, values[1], signature.args[1], widened(signature.args[1]))
        return getattr(builder, name)(values[0], spread(builder, right), flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@instruction(floats)
def splat(builder: Any, value: Any) -> Any:
    """A vector with this value in every lane."""
    return spread(builder, value)


@instruction(floats)
def load(builder: Any, pointer: Any) -> Any:
    """Reads float32, or bfloat16, which is the upper half of a float32."""
    if pointer.type.pointee == F32:
        return read_vector(builder, pointer, F32)
    return builder.bitcast(
        builder.shl(builder.zext(read_vector(builder, pointer, I16), INTS), INTS(16)), FLOATS
    )


@instruction(floats)
def load_first(builder: Any, pointer: Any, count: Any, filler: Any) -> Any:
    """Reads at most `count` values, for the end of a row. The other lanes get `filler`."""
    lanes = first_lanes(builder, count)
    return call_llvm(builder, "masked.load.v8f32.p0", FLOATS, pointer, I32(4), lanes, spread(builder, filler))


@instruction(floats)
def fill_first(builder: Any, vector: Any, count: Any, filler: Any) -> Any:
    """Replaces the first `count` lanes by `filler`. A count below 1 changes nothing."""
    return builder.select(first_lanes(builder, count), spread(builder, filler), vector)


@instruction(types.none)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@instruction(types.none)
def store_first(builder: Any, pointer: Any, count: Any, vector: Any) -> None:
    """Writes at most `count` values, for the end of a row."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:  # a masked store is slow on AMD processors
            builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=1)
        with part:
            lanes = first_lanes(builder, count)
            call_llvm(builder, "masked.store.v8f32.p0", ir.VoidType(), vector, pointer, I32(4), lanes)


@instruction(types.none)
def store_spaced(builder: Any, pointer: Any, step: Any, vector: Any) -> None:
    """Writes the lanes `step` elements apart."""
    for lane in range(LANES):
        builder.store(builder.extract_element(vector, I32(lane)), pointer)
        pointer = builder.gep(pointer, [step])


@instruction(types.none)
def transpose_square(builder: Any, source: Any, step: Any, rows: Any, target: Any, target_step: Any) -> None:
    """Transposes LANES x LANES values. If the source has fewer `rows`, its last row is repeated."""
    last = builder.sub(rows, rows.type(1))
    places = (call_llvm(builder, "smin.i64", last.type, last, last.type(row)) for row in range(LANES))
    vectors = [read_vector(builder, builder.gep(source, [builder.mul(place, step)]), F32) for place in places]
    for bit in (1, 2, 4):  # swap this bit of the row's number with that of the lane's
        upper = [lane ^ bit ^ LANES if lane & bit else lane for lane in range(LANES)]
        lower = [lane + bit for lane in upper]
        vectors = [
            pick_lanes(builder, vectors[row & ~bit], vectors[row | bit], lower if row & bit else upper)
            for row in range(LANES)
        ]
    for vector in vectors:
        builder.store(vector, builder.bitcast(target, FLOATS.as_pointer()), align=1)
        target = builder.gep(target, [target_step])


@instruction(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), byte, I32(0), I32(3), I32(1))


@instruction(floats)
def maximum(builder: Any, vector: Any, other: Any) -> Any:
    """The larger value in each lane. A NaN in `vector` is kept."""
    other = spread(builder, other)
    return builder.select(builder.fcmp_ordered(">", other, vector), other, vector)


@instruction(floats)
def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """first * second + addend, rounded alike wherever it is inlined."""
    return call_llvm(builder, "fmuladd.v8f32", FLOATS, first, second, addend)


@instruction(floats)
def square_root(builder: Any, vector: Any) -> Any:
    return call_llvm(builder, "sqrt.v8f32", FLOATS, vector)


@instruction(types.boolean)
def any_above(builder: Any, vector: Any, threshold: Any) -> Any:
    above = builder.bitcast(builder.fcmp_ordered(">", vector, spread(builder, threshold)), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", above, above.type(0))


@instruction(types.float32)
def largest(builder: Any, vector: Any) -> Any:
    """The largest of the lanes."""
    for step in (4, 2, 1):
        other = pick_lanes(builder, vector, vector, [lane ^ step for lane in range(LANES)])
        vector = builder.select(builder.fcmp_ordered(">", other, vector), other, vector)
    return builder.extract_element(vector, I32(0))


@instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    for step in (4, 2, 1):
        vector = builder.fadd(
            vector, pick_lanes(builder, vector, vector, [lane ^ step for lane in range(LANES)])
        )
    return builder.extract_element(vector, I32(0))


@instruction(types.UniTuple(types.float32, 4))
def totals(builder: Any, *vectors: Any) -> Any:
    """The `total` of each of four vectors, in a third of the instructions."""

    def fold(first: Any, second: Any, lanes: list[int], step: int) -> Any:
        return builder.fadd(
            *(pick_lanes(builder, first, second, [n + offset for n in lanes]) for offset in (0, step))
        )

    halves = [
        fold(first, second, [0, 1, 2, 3, 8, 9, 10, 11], 4) for first, second in (vectors[:2], vectors[2:])
    ]
    quarters = fold(halves[0], halves[1], [0, 1, 8, 9, 4, 5, 12, 13], 2)
    sums = fold(quarters, quarters, [0, 2, 0, 2, 4, 6, 4, 6], 1)
    return cgutils.pack_array(builder, [builder.extract_element(sums, I32(lane)) for lane in (0, 4, 1, 5)])


@instruction(floats)
def _nearest(builder: Any, vector: Any) -> Any:
    return call_llvm(builder, "rint.v8f32", FLOATS, vector)


@instruction(floats)
def _two_to_the(builder: Any, whole: Any) -> Any:
    """Writes whole numbers straight into the exponent bits of a float32."""
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(whole, INTS), INTS(127)), INTS(23)), FLOATS)


@inline
def exp(x: Vector) -> Vector:
    """To float32's precision, for x below 88. It is 2^whole * exp(r), with a series for the small r.

    Anything below -50 counts as -50, which keeps results well clear of slow denormal numbers.
    """
    x = maximum(x, -50.0)
    whole = _nearest(x * np.log2(np.e))
    r = x - whole * 0.693359375 + whole * 2.12194440e-4  # x - whole * ln 2, with ln 2 in two parts
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _two_to_the(whole)


@instruction(floats)
def keep_mask(builder: Any, index: Any, seed: Any, dropped: Any) -> Any:
    """A dropout mask for the values from `index` on: 0 with probability `dropped` / 65,536, else 1.

    It is a hash of the seed and of each value's index, so the backward pass can draw it again.
    """
    index, seed, dropped = (spread(builder, builder.trunc(value, I32)) for value in (index, seed, dropped))
    bits = builder.add(builder.mul(builder.add(index, INTS(list(range(LANES)))), INTS(0x2C9277B5)), seed)
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, INTS(shift))), INTS(factor))
    return builder.select(
        builder.icmp_signed("<", builder.lshr(bits, INTS(16)), dropped), FLOATS(0), FLOATS(1)
    )


@instruction(types.float32)
def float_of_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), F32)
