"""Defining an instruction: a Python function that writes LLVM code, and that kernels can call."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from vanilla_transformer.runtime.sizes import LANES

Vector = Any  # LANES values; +, -, * and / also take a scalar on the right

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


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
                result = emit(builder, *(context.cast(builder, v, kind, widened(kind)) for v, kind in pairs))
                return context.get_dummy_value() if returns is types.none else result

            return returns(types.StarArgTuple.from_types(arguments)), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def widened(kind: Any) -> Any:
    """The type in which an instruction gets an argument of this Numba type."""
    if isinstance(kind, types.Float):
        return types.float32
    return types.int64 if isinstance(kind, types.Integer) else kind


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def pick_lanes(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """A vector of the listed lanes. Those of `second` are numbered after those of `first`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def spread(builder: Any, value: Any) -> Any:
    """Repeats a scalar in every lane. A vector is returned as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, I32(0))
    return pick_lanes(builder, first, first, [0] * LANES)


def read_vector(builder: Any, pointer: Any, element: Any, count: int = LANES) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def first_lanes(builder: Any, count: Any) -> Any:
    """A mask that is true in the first `count` lanes."""
    return builder.icmp_signed("<", INTS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))
