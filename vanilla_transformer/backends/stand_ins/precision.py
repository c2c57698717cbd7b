"""When linear layers train on our own matrix product, and in which type."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from vanilla_transformer.runtime import native
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.products.selecting import processor

_in_int16: ContextVar[bool] = ContextVar("in_int16", default=False)


def int16_suits_this_cpu() -> bool:
    """It has an instruction for them, which makes them 1.5 to 2 times as fast as float32."""
    return Kind.INT16 in processor().dots


@contextmanager
def int16_products() -> Iterator[None]:
    """Inside, linear layers train in int16 on a CPU. Evaluation stays in float32."""
    token = _in_int16.set(True)
    try:
        yield
    finally:
        _in_int16.reset(token)


def kind_of_products(model: Any) -> Kind | None:
    """None leaves them to torch."""
    if not model.training or model.device.type != "cpu":
        return None
    if _in_int16.get():
        return Kind.INT16
    if not torch.is_autocast_enabled("cpu"):
        return Kind.FP32 if beats_torch_in_fp32() else None
    # With AMX, torch has a faster instruction than ours.
    has_bf16 = Kind.BF16 in processor().dots and "+amx-bf16" not in native.host()[2]
    return Kind.BF16 if has_bf16 and torch.get_autocast_dtype("cpu") == torch.bfloat16 else None


def beats_torch_in_fp32() -> bool:
    """torch calls Intel's library, which does not use the whole of an AMD processor."""
    return native.host()[1].startswith("znver") and bool(processor().dots)
