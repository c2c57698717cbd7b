"""Helpers for writing LLVM code on vectors of any length."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    name = f"llvm.{name}"
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def on_floats(builder: Any, name: str, *vectors: Any) -> Any:
    """Calls an LLVM function that takes and gives vectors of float32, such as sqrt."""
    return call_llvm(builder, f"{name}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


def pick_lanes(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """A vector of the listed lanes. Those of `second` are numbered after those of `first`."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    """A scalar in every lane. A vector is returned as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return pick_lanes(builder, first, first, [0] * lanes)


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def read_bfloats(builder: Any, pointer: Any, lanes: int) -> Any:
    """As float32, of which a bfloat16 is the upper half."""
    words = ir.VectorType(I32, lanes)
    wide = builder.zext(read(builder, pointer, ir.VectorType(I16, lanes)), words)
    return builder.bitcast(builder.shl(wide, words(16)), ir.VectorType(F32, lanes))


def larger(builder: Any, vector: Any, other: Any) -> Any:
    """The larger value in each lane. A NaN in `vector` is kept."""
    return builder.select(builder.fcmp_ordered(">", other, vector), other, vector)


def ask_for(builder: Any, pointer: Any) -> None:
    """Starts to fetch a cache line. Any address will do."""
    byte = builder.bitcast(pointer, I8.as_pointer())
    call_llvm(builder, "prefetch.p0", ir.VoidType(), byte, I32(0), I32(3), I32(1))
