"""Pointers and short vectors for Numba, in LLVM instructions that any processor can run.

Numba's own vectorizer will not hold a tile of sums in registers, which a fast matrix product needs.
Nothing here checks bounds: the Python code that hands out addresses checks shapes and types.
"""

import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
HAS_AVX2 = "+avx2" in cpu_target.target_context.codegen().magic_tuple()[2]
Pointer = Any  # to an element type; `p + n` is n elements further, `p[n]` that element
Vector = Any  # LANES values; +, - and * also take a scalar on the right

I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
# Numba's cache notices changes to a kernel's own file only. In the kernel's name, this covers the others.
SOURCE_CHECKSUM = zlib.crc32(
    b"".join(
        text
        for path in sorted(Path(__file__).parent.glob("*.py"))
        if b"@routine" in (text := path.read_bytes())
    )
)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    function.__qualname__ += f"_{SOURCE_CHECKSUM:x}"
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # nowhere to write a cache
        return numba.njit(function, **options)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    return kernel(function, parallel=True)


def routine(function: Callable[..., Any]) -> Any:
    """Called by kernels only, and cached as part of them."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(
        function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )


class VectorType(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"Vector({element})")
        self.element = element


floats, ints = VectorType("float32"), VectorType("int32")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, FLOATS if vector == floats else INTS)


def instruction(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba function of `emit(builder, *arguments)`. Scalars arrive as float32 or int64."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pairs = zip(cgutils.unpack_tuple(builder, values[0]), arguments, strict=True)
                result = emit(builder, *(context.cast(builder, v, kind, _widened(kind)) for v, kind in pairs))
                return context.get_dummy_value() if returns is types.none else result

            return returns(types.StarArgTuple.from_types(arguments)), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _widened(kind: Any) -> Any:
    if isinstance(kind, types.Float):
        return types.float32
    return types.int64 if isinstance(kind, types.Integer) else kind


def _llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _spread(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, I32(0))
    return _pick(builder, first, first, [0] * LANES)


def _read(builder: Any, pointer: Any, element: Any, count: int = LANES) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), _spread(builder, builder.trunc(count, I32)))


def _pointer_to(element: Any, llvm_element: Any) -> Any:
    def at(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, llvm_element.as_pointer())

    return instruction(types.CPointer(element))(at)


floats_at = _pointer_to(types.float32, F32)
bfloats_at = _pointer_to(types.uint16, I16)
int8s_at = _pointer_to(types.int8, I8)
int16s_at = _pointer_to(types.int16, I16)
int32s_at = _pointer_to(types.int32, I32)
int64s_at = _pointer_to(types.int64, ir.IntType(64))


def _define_operator(symbol: Any, name: str) -> None:
    @type_callable(symbol)
    def result_type(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            moves_pointer = symbol is operator.add and isinstance(left, types.CPointer)
            return left if left == floats or moves_pointer else None

        return typer

    @lower_builtin(symbol, VectorType, types.Any)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = context.cast(builder, values[1], signature.args[1], _widened(signature.args[1]))
        return getattr(builder, name)(values[0], _spread(builder, right), flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _move_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@instruction(floats)
def splat(builder: Any, value: Any) -> Any:
    return _spread(builder, value)


@instruction(floats)
def load(builder: Any, pointer: Any) -> Any:
    """From float32, or from bfloat16, which is its upper half."""
    if pointer.type.pointee == F32:
        return _read(builder, pointer, F32)
    return builder.bitcast(builder.shl(builder.zext(_read(builder, pointer, I16), INTS), INTS(16)), FLOATS)


@instruction(floats)
def load_first(builder: Any, pointer: Any, count: Any, filler: Any) -> Any:
    """Reads at most `count` values, for the end of a row."""
    lanes = _first_lanes(builder, count)
    return _llvm(builder, "masked.load.v8f32.p0", FLOATS, pointer, I32(4), lanes, _spread(builder, filler))


@instruction(floats)
def fill_first(builder: Any, vector: Any, count: Any, filler: Any) -> Any:
    return builder.select(_first_lanes(builder, count), _spread(builder, filler), vector)


@instruction(types.none)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@instruction(types.none)
def store_first(builder: Any, pointer: Any, count: Any, vector: Any) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:  # a masked store is slow on AMD processors
            builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=1)
        with part:
            lanes = _first_lanes(builder, count)
            _llvm(builder, "masked.store.v8f32.p0", ir.VoidType(), vector, pointer, I32(4), lanes)


@instruction(types.none)
def store_spaced(builder: Any, pointer: Any, step: Any, vector: Any) -> None:
    for lane in range(LANES):
        builder.store(builder.extract_element(vector, I32(lane)), pointer)
        pointer = builder.gep(pointer, [step])


@instruction(types.none)
def transpose_square(builder: Any, source: Any, step: Any, rows: Any, target: Any, target_step: Any) -> None:
    """Of LANES x LANES values. Past `rows`, the last row stands in."""
    last = builder.sub(rows, rows.type(1))
    places = (_llvm(builder, "smin.i64", last.type, last, last.type(row)) for row in range(LANES))
    lines = [_read(builder, builder.gep(source, [builder.mul(place, step)]), F32) for place in places]
    for bit in (1, 2, 4):  # swap this bit of the row's number with that of the lane's
        upper = [lane ^ bit ^ LANES if lane & bit else lane for lane in range(LANES)]
        lower = [lane + bit for lane in upper]
        lines = [
            _pick(builder, lines[row & ~bit], lines[row | bit], lower if row & bit else upper)
            for row in range(LANES)
        ]
    for line in lines:
        builder.store(line, builder.bitcast(target, FLOATS.as_pointer()), align=1)
        target = builder.gep(target, [target_step])


@instruction(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    _llvm(builder, "prefetch.p0", ir.VoidType(), byte, I32(0), I32(3), I32(1))


@instruction(floats)
def maximum(builder: Any, vector: Any, other: Any) -> Any:
    """A NaN in `vector` stays."""
    other = _spread(builder, other)
    return builder.select(builder.fcmp_ordered(">", other, vector), other, vector)


@instruction(floats)
def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """first * second + addend, rounded alike wherever it is inlined."""
    return _llvm(builder, "fmuladd.v8f32", FLOATS, first, second, addend)


@instruction(floats)
def square_root(builder: Any, vector: Any) -> Any:
    return _llvm(builder, "sqrt.v8f32", FLOATS, vector)


@instruction(types.boolean)
def any_above(builder: Any, vector: Any, threshold: Any) -> Any:
    above = builder.bitcast(builder.fcmp_ordered(">", vector, _spread(builder, threshold)), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", above, above.type(0))


@instruction(types.float32)
def largest(builder: Any, vector: Any) -> Any:
    for step in (4, 2, 1):
        other = _pick(builder, vector, vector, [lane ^ step for lane in range(LANES)])
        vector = builder.select(builder.fcmp_ordered(">", other, vector), other, vector)
    return builder.extract_element(vector, I32(0))


@instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    for step in (4, 2, 1):
        vector = builder.fadd(vector, _pick(builder, vector, vector, [lane ^ step for lane in range(LANES)]))
    return builder.extract_element(vector, I32(0))


@instruction(types.UniTuple(types.float32, 4))
def totals(builder: Any, *vectors: Any) -> Any:
    """`total` of four vectors, in a third of the instructions."""

    def fold(first: Any, second: Any, lanes: list[int], step: int) -> Any:
        return builder.fadd(
            *(_pick(builder, first, second, [n + offset for n in lanes]) for offset in (0, step))
        )

    halves = [
        fold(first, second, [0, 1, 2, 3, 8, 9, 10, 11], 4) for first, second in (vectors[:2], vectors[2:])
    ]
    quarters = fold(halves[0], halves[1], [0, 1, 8, 9, 4, 5, 12, 13], 2)
    sums = fold(quarters, quarters, [0, 2, 0, 2, 4, 6, 4, 6], 1)
    return cgutils.pack_array(builder, [builder.extract_element(sums, I32(lane)) for lane in (0, 4, 1, 5)])


@instruction(floats)
def _nearest(builder: Any, vector: Any) -> Any:
    return _llvm(builder, "rint.v8f32", FLOATS, vector)


@instruction(floats)
def _two_to_the(builder: Any, whole: Any) -> Any:
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(whole, INTS), INTS(127)), INTS(23)), FLOATS)


@inline
def exp(x: Vector) -> Vector:
    """For x below 88, to float32's precision. It stops at exp(-50), well clear of slow denormals."""
    x = maximum(x, -50.0)
    whole = _nearest(x * np.log2(np.e))
    r = x - whole * 0.693359375 + whole * 2.12194440e-4  # x - whole * ln 2, with ln 2 in two parts
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _two_to_the(whole)


@instruction(floats)
def keep_mask(builder: Any, index: Any, seed: Any, dropped: Any) -> Any:
    """0 with probability `dropped` / 65,536, else 1: a hash of each value's index, so it can be redrawn."""
    index, seed, dropped = (_spread(builder, builder.trunc(value, I32)) for value in (index, seed, dropped))
    bits = builder.add(builder.mul(builder.add(index, INTS(list(range(LANES)))), INTS(0x2C9277B5)), seed)
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, INTS(shift))), INTS(factor))
    return builder.select(
        builder.icmp_signed("<", builder.lshr(bits, INTS(16)), dropped), FLOATS(0), FLOATS(1)
    )


# Integer products. Each lane holds a 32-bit "word" of two int16 or four 8-bit values.


def _rounded(builder: Any, vector: Any) -> Any:
    return builder.fptosi(_llvm(builder, "rint.v8f32", FLOATS, vector), INTS)


@instruction(ints)
def pair_up(builder: Any, first: Any, first_factor: Any, second: Any, second_factor: Any) -> Any:
    """Lane i holds first[i] and second[i], each times its factor and rounded."""
    halves = ir.VectorType(I16, 2 * LANES)
    low, high = (  # adding 1.5 * 2^23 leaves a float32 no fraction, and the integer in its lowest bits
        builder.bitcast(_llvm(builder, "fmuladd.v8f32", FLOATS, *pair, FLOATS(1.5 * 2**23)), halves)
        for pair in ((first, first_factor), (second, second_factor))
    )
    lanes = [2 * lane + offset for lane in range(LANES) for offset in (0, 2 * LANES)]
    return builder.bitcast(_pick(builder, low, high, lanes), INTS)


@instruction(floats)
def where_half_is_set(builder: Any, words: Any, half: Any, vector: Any) -> Any:
    """`vector`, with 0 in the lanes whose word has 0 as its first (0) or second (1) int16."""
    bits = builder.shl(I32(0xFFFF), builder.mul(builder.trunc(half, I32), I32(16)))
    is_set = builder.icmp_unsigned("!=", builder.and_(words, _spread(builder, bits)), INTS(0))
    return builder.select(is_set, vector, FLOATS(0))


@instruction(types.none)
def store_bytes(builder: Any, pointer: Any, first: Any, second: Any) -> None:
    """The sixteen values in order, rounded."""
    both = _pick(builder, _rounded(builder, first), _rounded(builder, second), range(2 * LANES))
    narrow = builder.trunc(both, ir.VectorType(I8, 2 * LANES))
    builder.store(narrow, builder.bitcast(pointer, narrow.type.as_pointer()), align=1)


@instruction(types.int64)
def values_in_word(builder: Any, pointer: Any) -> Any:
    return ir.IntType(64)(32 // pointer.type.pointee.width)


@instruction(ints)
def load_words(builder: Any, pointer: Any) -> Any:
    return _read(builder, pointer, I32)


@instruction(ints)
def splat_word(builder: Any, word: Any) -> Any:
    return _spread(builder, builder.trunc(word, I32))


@instruction(ints)
def add_word_products(builder: Any, sums: Any, words: Any, others: Any) -> Any:
    """Adds the dot product of each lane's word with the word that `others` points to for that lane.

    With int8 there, `words` hold unsigned bytes, and two neighbouring products must sum within 16 bits.
    """
    element = others.type.pointee
    count = 32 * LANES // element.width
    left, right = (
        builder.bitcast(words, ir.VectorType(element, count)),
        _read(builder, others, element, count),
    )
    if element == I8 and HAS_AVX2:  # LLVM finds the instruction for int16 by itself, but not these
        pairs = _llvm(builder, "x86.avx2.pmadd.ub.sw", ir.VectorType(I16, count // 2), left, right)
        return builder.add(sums, _llvm(builder, "x86.avx2.pmadd.wd", INTS, pairs, pairs.type(1)))
    wide = ir.VectorType(I32, count)
    products = builder.mul(
        (builder.zext if element == I8 else builder.sext)(left, wide), builder.sext(right, wide)
    )
    while (count := products.type.count) > LANES:
        products = builder.add(
            *(_pick(builder, products, products, range(start, count, 2)) for start in (0, 1))
        )
    return builder.add(sums, products)


@instruction(floats)
def to_floats(builder: Any, vector: Any) -> Any:
    return builder.sitofp(vector, FLOATS)


@instruction(types.boolean)
def compare_and_swap(builder: Any, pointer: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@instruction(types.none)
def write_shared(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@instruction(types.int64)
def read_shared(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8)


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of several parts."""
    return count * part // parts, count * (part + 1) // parts
