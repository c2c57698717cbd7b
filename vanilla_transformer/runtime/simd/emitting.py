"""Defining an instruction: a Python function that writes LLVM code, and that kernels can call."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.simd.llvm_ir import F32, I32, repeated

LANES, PANEL = processor().lanes, processor().panel
Vector = Any  # LANES values; +, -, * and / also take a scalar on the right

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


def spread(builder: Any, value: Any) -> Any:
    return repeated(builder, value, LANES)


def first_lanes(builder: Any, count: Any) -> Any:
    """A mask that is true in the first `count` lanes."""
    return builder.icmp_signed("<", INTS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))
