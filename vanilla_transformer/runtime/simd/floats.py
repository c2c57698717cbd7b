"""Vectors of float32, in LLVM instructions that any processor can run."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from vanilla_transformer.runtime.simd.compiling import inline
from vanilla_transformer.runtime.simd.emitting import (
    FLOATS,
    INTS,
    LANES,
    Vector,
    VectorType,
    first_lanes,
    floats,
    instruction,
    spread,
    widened,
)
from vanilla_transformer.runtime.simd.llvm_ir import (
    F32,
    I32,
    I64,
    ask_for,
    call_llvm,
    larger,
    on_floats,
    pick_lanes,
    read,
    write,
)

HALVINGS = [LANES >> n for n in range(1, LANES.bit_length())]  # such as 4, 2 and 1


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
    return read(builder, pointer, FLOATS)


@instruction(floats)
def _load_masked(builder: Any, pointer: Any, count: Any, filler: Any) -> Any:
    lanes, name = first_lanes(builder, count), f"masked.load.v{LANES}f32.p0"
    return call_llvm(builder, name, FLOATS, pointer, I32(4), lanes, spread(builder, filler))


@inline
def load_first(pointer: Any, count: int, filler: float) -> Vector:
    """Reads at most `count` values, for the end of a row. The other lanes get `filler`."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count, filler)


@instruction(floats)
def fill_first(builder: Any, vector: Any, count: Any, filler: Any) -> Any:
    """Replaces the first `count` lanes by `filler`. A count below 1 changes nothing."""
    return builder.select(first_lanes(builder, count), spread(builder, filler), vector)


@instruction(types.none)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    write(builder, pointer, vector)


@instruction(types.none)
def store_first(builder: Any, pointer: Any, count: Any, vector: Any) -> None:
    """Writes at most `count` values, for the end of a row."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:  # a masked store is slow on AMD processors
            write(builder, pointer, vector)
        with part:
            lanes = first_lanes(builder, count)
            call_llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, I32(4), lanes)


@instruction(types.none)
def store_spaced(builder: Any, pointer: Any, step: Any, vector: Any) -> None:
    """Writes the lanes `step` elements apart."""
    for lane in range(LANES):
        write(builder, pointer, builder.extract_element(vector, I32(lane)))
        pointer = builder.gep(pointer, [step])


@instruction(types.none)
def transpose_square(builder: Any, source: Any, step: Any, rows: Any, target: Any, target_step: Any) -> None:
    """Transposes LANES x LANES values. If the source has fewer `rows`, its last row is repeated."""
    last = builder.sub(rows, rows.type(1))
    places = (call_llvm(builder, "smin.i64", last.type, last, last.type(row)) for row in range(LANES))
    vectors = [read(builder, builder.gep(source, [builder.mul(place, step)]), FLOATS) for place in places]
    for bit in reversed(HALVINGS):  # swap this bit of the row's number with that of the lane's
        upper = [lane ^ bit ^ LANES if lane & bit else lane for lane in range(LANES)]
        lower = [lane + bit for lane in upper]
        vectors = [
            pick_lanes(builder, vectors[row & ~bit], vectors[row | bit], lower if row & bit else upper)
            for row in range(LANES)
        ]
    for vector in vectors:
        write(builder, target, vector)
        target = builder.gep(target, [target_step])


@instruction(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    ask_for(builder, pointer)


@instruction(floats)
def maximum(builder: Any, vector: Any, other: Any) -> Any:
    """The larger value in each lane. A NaN in `vector` is kept."""
    return larger(builder, vector, spread(builder, other))


@instruction(floats)
def square_root(builder: Any, vector: Any) -> Any:
    return on_floats(builder, "sqrt", vector)


@instruction(floats)
def magnitude(builder: Any, vector: Any) -> Any:
    return on_floats(builder, "fabs", vector)


@instruction(floats)
def nearest_whole(builder: Any, vector: Any) -> Any:
    return on_floats(builder, "rint", vector)


@instruction(floats)
def where_at_least(builder: Any, vector: Any, threshold: Any, chosen: Any) -> Any:
    """`chosen` in the lanes where the vector reaches the threshold, and 0 in the others."""
    reaches = builder.fcmp_ordered(">=", vector, spread(builder, threshold))
    return builder.select(reaches, spread(builder, chosen), FLOATS(0))


@instruction(types.int64)
def lanes_above(builder: Any, vector: Any, threshold: Any) -> Any:
    """A bit for each lane, which is set if the lane is above the threshold or is NaN."""
    above = builder.fcmp_unordered(">", vector, spread(builder, threshold))
    return builder.zext(builder.bitcast(above, ir.IntType(LANES)), I64)


@instruction(types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


def _swapped(builder: Any, vector: Any, step: int) -> Any:
    return pick_lanes(builder, vector, vector, [lane ^ step for lane in range(LANES)])


@instruction(types.float32)
def largest(builder: Any, vector: Any) -> Any:
    """The largest of the lanes."""
    for step in HALVINGS:
        vector = larger(builder, vector, _swapped(builder, vector, step))
    return builder.extract_element(vector, I32(0))


@instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    for step in HALVINGS:
        vector = builder.fadd(vector, _swapped(builder, vector, step))
    return builder.extract_element(vector, I32(0))


@instruction(types.none)
def store_totals(builder: Any, pointer: Any, *vectors: Any) -> None:
    """Writes the `total` of each of four vectors, in a third of the instructions."""

    def fold(first: Any, second: Any, step: int) -> Any:
        """Adds lanes that lie `step` apart. Lanes with that bit get the sums of `second`."""
        own = [lane + (LANES if lane & step else 0) for lane in range(LANES)]
        parts = (pick_lanes(builder, first, second, [lane ^ flip for lane in own]) for flip in (0, step))
        return builder.fadd(*parts)

    sums = fold(fold(vectors[0], vectors[1], 1), fold(vectors[2], vectors[3], 1), 2)
    for step in HALVINGS[:-2]:
        sums = builder.fadd(sums, _swapped(builder, sums, step))
    write(builder, pointer, pick_lanes(builder, sums, sums, range(4)))


# A float32 near this has no bits for a fraction. So adding it rounds a value, and leaves the integer in the
# lowest bits.
ROUNDER = 1.5 * 2**23


@instruction(floats)
def _times_two_to_the(builder: Any, vector: Any, rounded: Any) -> Any:
    """Adds the integer in the lowest bits of `rounded` straight to the exponent's bits."""
    exponent = builder.shl(builder.bitcast(rounded, INTS), INTS(23))
    return builder.bitcast(builder.add(builder.bitcast(vector, INTS), exponent), FLOATS)


@inline
def exp(x: Vector, factor: float = 1.0) -> Vector:
    """Of x * factor, which is below 88. It is 2^whole * 2^r, with a polynomial for the small r.

    The polynomial's largest relative error is 1e-7. The result is at least 2^-72, which keeps it well clear
    of slow denormal numbers.
    """
    power = maximum(x * (factor * np.log2(np.e)), -72.0)
    rounded = power + ROUNDER
    r = power - (rounded - ROUNDER)
    series = (
        (((r * 0.00132647269 + 0.00967151266) * r + 0.0555073374) * r + 0.240222421) * r + 0.693146978
    ) * r + 1.0
    return _times_two_to_the(series, rounded)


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


@instruction(types.int64)
def bits_of_float(builder: Any, number: Any) -> Any:
    return builder.zext(builder.bitcast(number, I32), I64)
