"""Mixed-precision training for processors without bfloat16: linear layers multiply in 16-bit integers.

Weights, activations and gradients stay float32. Only the operands of each product are rounded, and the
backward pass keeps a layer's input in that form, at half the size.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from vanilla_transformer.kernels import int16_passes
from vanilla_transformer.kernels.int16_rounding import stored_words
from vanilla_transformer.kernels.integer_product import stored_shape
from vanilla_transformer.kernels.memory import empty
from vanilla_transformer.kernels.threads import addresses, available_threads, launch
from vanilla_transformer.kernels.training import dense
from vanilla_transformer.model.shortcuts import training_kernels
from vanilla_transformer.model.transformer import FeedForward

LARGEST_SHARDED_WEIGHTS = 2**21  # values, over all threads; see int16_passes.py


def suits_this_cpu() -> bool:
    """AVX-512's float32 products are as fast as these, and other processors are unmeasured."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


class Int16Products:
    """The counterpart of `model.loss.Products`. With `rectify`, the layer reads max(0, x)."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rectify: bool = False) -> None:
        self.outputs, self.inputs = weight.shape
        self.weight, self.rectify = dense(weight), rectify
        self.bias = _zeros(self.outputs) if bias is None else dense(bias)
        self.weight_lines: list[Tensor] = []

    def output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, (tokens, inputs) = dense(x), x.shape
        if inputs != self.inputs:
            raise ValueError(f"A layer with {self.inputs} inputs cannot take rows of {inputs} values.")
        threads = available_threads()
        shards = (
            threads if threads <= tokens and threads * self.outputs * inputs <= LARGEST_SHARDED_WEIGHTS else 1
        )
        # Queries, keys and values come from the same rows, which carry their rounded form with them.
        form, known = (x._version, shards, self.rectify), vars(x).setdefault("int16_lines", {})
        unrounded = 0 if form in known else x.data_ptr()
        x_lines = known[form] = known.get(form) or _room_for_lines(tokens, inputs, shards)
        out = empty(tokens, self.outputs)
        arrays = (unrounded, *addresses(*x_lines, self.bias, out))
        sizes = tokens, inputs, self.outputs, shards
        launch(int16_passes.forward, sizes, self.rectify, self._weight_addresses(), arrays)
        return out, x_lines[1]

    def gradients(
        self, gradient: Tensor, kept: Tensor, so_far: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradient, tokens, inputs, outputs = dense(gradient), gradient.shape[0], self.inputs, self.outputs
        results = empty(tokens, inputs), empty(outputs, inputs) if so_far is None else so_far, empty(outputs)
        if not tokens:  # a product of no terms would write nothing
            return results[0], results[1].zero_() if so_far is None else so_far, results[2].zero_()
        shards = kept.shape[0]
        lines = _room_for_lines(tokens, outputs, shards)
        sums = empty(shards, *stored_shape(outputs, -(-tokens // shards))[:2])
        shard_gradients = empty(shards - 1, outputs, inputs)
        arrays = addresses(gradient, *lines, sums, shard_gradients, kept, _zeros(inputs), *results)
        sizes = tokens, inputs, outputs, shards
        launch(
            int16_passes.backward, sizes, self.rectify, so_far is not None, self._weight_addresses(), arrays
        )
        return results

    def _weight_addresses(self) -> tuple[int, ...]:
        """Of the weight, or 0 once a pass has rounded it, and of its lines."""
        unrounded = 0 if self.weight_lines else self.weight.data_ptr()
        self.weight_lines = self.weight_lines or _room_for_lines(self.outputs, self.inputs, shards=1)
        return unrounded, *addresses(*self.weight_lines)


def _room_for_lines(rows: int, columns: int, shards: int) -> list[Tensor]:
    rows = -(-rows // shards)
    return [empty(shards, stored_words(rows, columns)), empty(shards, stored_words(columns, rows))]


@functools.cache
def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float32, device="cpu")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool) -> Tensor:
        out, kept = Int16Products(weight, bias, rectify).output(x)
        ctx.save_for_backward(weight, kept)  # the weight is rounded again, to save memory
        ctx.rectify = rectify
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept = ctx.saved_tensors
        for_x, for_weight, for_bias = Int16Products(weight, None, ctx.rectify).gradients(gradient, kept)
        return for_x, for_weight, for_bias if ctx.needs_input_grad[2] else None, None


def _suits(module: nn.Module, x: Tensor) -> bool:
    plain_rows = x.dim() == 2 and x.dtype == torch.float32 and not x.is_inference()
    return module.training and plain_rows and training_kernels(x) is not None


class Int16Linear(nn.Linear):
    products = Int16Products  # for the fused loss

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self.weight, self.bias, False) if _suits(self, x) else super().forward(x)


class Int16FeedForward(FeedForward):
    """The second linear applies the ReLU as it rounds, so the widest activations are kept in int16 only."""

    def forward(self, x: Tensor) -> Tensor:
        if type(self.activation) is nn.ReLU and type(self.fc2) is Int16Linear and _suits(self, x):
            return _Linear.apply(self.fc1(x), self.fc2.weight, self.fc2.bias, True)
        return super().forward(x)


STAND_INS: dict[type, type] = {nn.Linear: Int16Linear, FeedForward: Int16FeedForward}


@contextlib.contextmanager
def int16_products(model: nn.Module) -> Iterator[None]:
    """Inside, the model's plain linear layers train in int16. Evaluation stays in float32."""
    swapped = [(module, type(module)) for module in model.modules() if type(module) in STAND_INS]
    for module, kind in swapped:
        module.__class__ = STAND_INS[kind]
    try:
        yield
    finally:
        for module, kind in swapped:
            module.__class__ = kind
