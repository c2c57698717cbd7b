"""Pointers for kernels. Nothing here checks bounds: the Python code that hands out addresses does."""

import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from vanilla_transformer.runtime.simd.emitting import instruction
from vanilla_transformer.runtime.simd.llvm_ir import F32, I8, I16, I32, I64

Pointer = Any  # to an element type; `p + n` is n elements further, and `p[n]` is that element


class Matrix(NamedTuple):
    """Rows of float32. The element [row, column] is `values[row * stride + column]`."""

    values: Pointer
    stride: int


class PointerType(types.CPointer):
    """A type of our own, so that `+` on it changes nothing for other users of Numba."""

    def __init__(self, element: Any) -> None:
        super().__init__(element)
        self.name = f"Pointer({element})"


register_model(PointerType)(models.PointerModel)


@type_callable(operator.add)
def _type_of_sum(_: Any) -> Any:
    return lambda left, right: left if isinstance(left, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _move_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


def _pointer_to(element: Any, llvm_element: Any) -> Any:
    """An instruction that turns an address, which is an integer, into a pointer to such elements."""

    def at(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, llvm_element.as_pointer())

    return instruction(PointerType(element))(at)


floats_at = _pointer_to(types.float32, F32)
doubles_at = _pointer_to(types.float64, ir.DoubleType())
bfloats_at = _pointer_to(types.uint16, I16)
int8s_at = _pointer_to(types.int8, I8)
int32s_at = _pointer_to(types.int32, I32)
int64s_at = _pointer_to(types.int64, I64)


@instruction(types.int64)
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


def local_floats(count: int) -> Any:
    """An instruction that gives memory which lasts until the calling function returns."""

    def allocate(builder: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(F32, count)), F32.as_pointer())

    return instruction(PointerType(types.float32))(allocate)


def record_reader(record: Any) -> Any:
    """An instruction that reads a named tuple of int64 fields from an address."""
    count = len(record._fields)

    def at(builder: Any, address: Any) -> Any:
        return builder.load(builder.inttoptr(address, ir.ArrayType(I64, count).as_pointer()))

    return instruction(types.NamedUniTuple(types.int64, count, record))(at)
