"""Dot products of words: each lane of `sums` gains the dot product of that lane's word in `a` and in `b`."""

from typing import Any

from llvmlite import ir

from vanilla_transformer.runtime.products.packed import Kind, reads_floats
from vanilla_transformer.runtime.products.processors import Processor
from vanilla_transformer.runtime.simd.llvm_ir import I8, I16, I32, call_llvm, on_floats, pick_lanes


class BFloat(ir.Type):
    """llvmlite has no class for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    __hash__ = ir.Type.__hash__


# By its name in assembly: LLVM's name for an instruction that adds to the sums, and its operands.
ACCUMULATING = {
    "vpdpbusd": ("x86.avx512.vpdpbusd.{bits}", I8, 4),
    "vpdpwssd": ("x86.avx512.vpdpwssd.{bits}", I16, 2),
    "vdpbf16ps": ("x86.avx512bf16.dpbf16ps.{bits}", BFloat(), 2),
    "sdot": ("aarch64.neon.sdot.v4i32.v16i8", I8, 4),
}
# The same, by the number of lanes, for those that only multiply, and add neighbouring products.
PAIRS_OF_BYTES = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
PAIRS_OF_INT16 = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


def add_dots(builder: Any, processor: Processor, kind: Kind, sums: Any, a: Any, b: Any) -> Any:
    lanes, instruction = processor.lanes, None if processor.is_emulated else processor.dots.get(kind)

    def split(element: Any, per_word: int) -> list[Any]:
        return [builder.bitcast(words, ir.VectorType(element, per_word * lanes)) for words in (a, b)]

    if reads_floats(kind):
        return on_floats(builder, "fmuladd", a, b, sums)
    if instruction in ACCUMULATING:
        name, element, per_word = ACCUMULATING[instruction]
        return call_llvm(builder, name.format(bits=32 * lanes), sums.type, sums, *split(element, per_word))
    if instruction == "vpmaddwd":
        return builder.add(sums, call_llvm(builder, PAIRS_OF_INT16[lanes], sums.type, *split(I16, 2)))
    if instruction == "vpmaddubsw":
        pairs = call_llvm(builder, PAIRS_OF_BYTES[lanes], ir.VectorType(I16, 2 * lanes), *split(I8, 4))
        return builder.add(sums, call_llvm(builder, PAIRS_OF_INT16[lanes], sums.type, pairs, pairs.type(1)))

    # Portable code, which also says what those instructions do.
    if kind == Kind.BF16:
        for upper_half in (builder.shl, a.type(16)), (builder.and_, a.type(-(2**16))):
            move, amount = upper_half
            halves = (builder.bitcast(move(words, amount), sums.type) for words in (a, b))
            sums = on_floats(builder, "fmuladd", *halves, sums)
        return sums
    left, right = split(I8, 4) if kind == Kind.INT8 else split(I16, 2)
    wide = ir.VectorType(I32, left.type.count)
    widen_left = builder.zext if kind == Kind.INT8 and processor.byte_offset else builder.sext
    products = builder.mul(widen_left(left, wide), builder.sext(right, wide))
    while (count := products.type.count) > lanes:  # add neighbours until one sum is left in each lane
        even, odd = (pick_lanes(builder, products, products, range(start, count, 2)) for start in (0, 1))
        products = builder.add(even, odd)
    return builder.add(sums, products)
