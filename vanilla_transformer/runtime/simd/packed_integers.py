"""Vectors for integer products. Each 32-bit lane holds one group: two int16 values, or four bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from vanilla_transformer.runtime.simd.emitting import (
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    call_llvm,
    floats,
    instruction,
    ints,
    pick_lanes,
    read_vector,
    spread,
)
from vanilla_transformer.runtime.sizes import LANES

HAS_AVX2 = "+avx2" in cpu_target.target_context.codegen().magic_tuple()[2]


def _rounded(builder: Any, vector: Any) -> Any:
    return builder.fptosi(call_llvm(builder, "rint.v8f32", FLOATS, vector), INTS)


@instruction(ints)
def round_to_pairs(builder: Any, first: Any, first_factor: Any, second: Any, second_factor: Any) -> Any:
    """Lane i of the result holds first[i] and second[i], each times its factor and rounded to an int16."""
    halves = ir.VectorType(I16, 2 * LANES)
    # A float32 near 1.5 * 2^23 has no bits for a fraction. So adding that number rounds a value, and leaves
    # the integer in the lowest bits.
    low, high = (
        builder.bitcast(call_llvm(builder, "fmuladd.v8f32", FLOATS, *pair, FLOATS(1.5 * 2**23)), halves)
        for pair in ((first, first_factor), (second, second_factor))
    )
    lanes = [2 * lane + offset for lane in range(LANES) for offset in (0, 2 * LANES)]
    return builder.bitcast(pick_lanes(builder, low, high, lanes), INTS)


@instruction(floats)
def where_nonzero(builder: Any, pairs: Any, half: Any, vector: Any) -> Any:
    """Keeps the lanes of `vector` in which `pairs` has a nonzero int16, and zeroes the others.

    `half` says which int16 of each pair counts: 0 for the first, 1 for the second.
    """
    bits = builder.shl(I32(0xFFFF), builder.mul(builder.trunc(half, I32), I32(16)))
    is_nonzero = builder.icmp_unsigned("!=", builder.and_(pairs, spread(builder, bits)), INTS(0))
    return builder.select(is_nonzero, vector, FLOATS(0))


@instruction(types.none)
def store_bytes(builder: Any, pointer: Any, first: Any, second: Any) -> None:
    """Rounds the values of both vectors, and stores them in order as sixteen bytes."""
    both = pick_lanes(builder, _rounded(builder, first), _rounded(builder, second), range(2 * LANES))
    narrow = builder.trunc(both, ir.VectorType(I8, 2 * LANES))
    builder.store(narrow, builder.bitcast(pointer, narrow.type.as_pointer()), align=1)


@instruction(types.int64)
def values_per_group(builder: Any, pointer: Any) -> Any:
    """2 if the pointer is to int16, and 4 if to int8. It is a constant in the compiled code."""
    return ir.IntType(64)(32 // pointer.type.pointee.width)


@instruction(ints)
def load_groups(builder: Any, pointer: Any) -> Any:
    return read_vector(builder, pointer, I32)


@instruction(ints)
def splat_group(builder: Any, group: Any) -> Any:
    return spread(builder, builder.trunc(group, I32))


@instruction(ints)
def add_group_products(builder: Any, sums: Any, groups: Any, others: Any) -> Any:
    """Adds to each lane of `sums` the dot product of that lane's group with its group in memory at `others`.

    If `others` points to int8, `groups` holds unsigned bytes. The processor then adds each two neighbouring
    products in 16 bits, so their sum must fit.
    """
    element = others.type.pointee
    count = 32 * LANES // element.width
    left, right = (
        builder.bitcast(groups, ir.VectorType(element, count)),
        read_vector(builder, others, element, count),
    )
    # From the portable code below, LLVM finds AVX2's instruction for int16, but not the two for bytes.
    if element == I8 and HAS_AVX2:
        pairs = call_llvm(builder, "x86.avx2.pmadd.ub.sw", ir.VectorType(I16, count // 2), left, right)
        return builder.add(sums, call_llvm(builder, "x86.avx2.pmadd.wd", INTS, pairs, pairs.type(1)))
    wide = ir.VectorType(I32, count)
    products = builder.mul(
        (builder.zext if element == I8 else builder.sext)(left, wide), builder.sext(right, wide)
    )
    while (count := products.type.count) > LANES:  # add neighbours until one sum is left in each lane
        products = builder.add(
            *(pick_lanes(builder, products, products, range(start, count, 2)) for start in (0, 1))
        )
    return builder.add(sums, products)


@instruction(floats)
def to_floats(builder: Any, vector: Any) -> Any:
    return builder.sitofp(vector, FLOATS)
