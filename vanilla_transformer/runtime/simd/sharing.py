"""How threads share work, and the counters through which they tell each other of it."""

from typing import Any

from numba import types

from vanilla_transformer.runtime.simd.compiling import inline
from vanilla_transformer.runtime.simd.emitting import instruction


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of several parts."""
    return count * part // parts, count * (part + 1) // parts


@instruction(types.boolean)
def compare_and_swap(builder: Any, pointer: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@instruction(types.none)
def write_shared(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@instruction(types.int64)
def read_shared(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "seq_cst", 8)


@instruction(types.none)
def add_shared(builder: Any, pointer: Any, value: Any) -> None:
    """No later read of a shared counter can overtake this."""
    builder.atomic_rmw("add", pointer, value, "seq_cst")
