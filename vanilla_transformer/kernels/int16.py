"""Mixed-precision training for processors without bfloat16: linear layers multiply in 16-bit integers.

Weights, activations and gradients stay float32. Only the operands of each product are rounded.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from vanilla_transformer.kernels import integer_product
from vanilla_transformer.kernels.integer_product import multiply, quantize_columns, quantize_rows
from vanilla_transformer.kernels.simd import floats_at, int16s_at, int32s_at, parallel_kernel
from vanilla_transformer.kernels.threads import addresses, launch
from vanilla_transformer.kernels.training import dense
from vanilla_transformer.model.shortcuts import training_kernels


def suits_this_cpu() -> bool:
    """AVX-512's float32 products are as fast as these, and other processors are unmeasured."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@contextlib.contextmanager
def int16_products(model: nn.Module) -> Iterator[None]:
    """Inside, the model's plain linear layers train in int16. Evaluation stays in float32."""
    linears: list[nn.Module] = [module for module in model.modules() if type(module) is nn.Linear]
    for linear in linears:
        linear.__class__ = Int16Linear
    try:
        yield
    finally:
        for linear in linears:
            linear.__class__ = nn.Linear


class Lines(NamedTuple):
    """A matrix's rows or columns, quantized as integer_product.py describes."""

    values: Tensor
    scales: Tensor
    in_panels: bool
    lines: int
    length: int

    @classmethod
    def of(cls, matrix: Tensor, columns: bool = False, in_panels: bool = False) -> "Lines":
        matrix = dense(matrix)
        lines, length = matrix.shape[::-1] if columns else matrix.shape
        shape = integer_product.stored_shape(lines, length)
        values, scales = matrix.new_empty(shape, dtype=torch.int16), matrix.new_zeros(shape[:2])
        launch(_quantize, tuple(matrix.shape), columns, in_panels, addresses(matrix, values, scales))
        return cls(values, scales, columns or in_panels, lines, length)

    def times(self, other: "Lines", bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
        """The dot product of each of these lines with each of the other's, which are in panels."""
        if self.length != other.length:
            raise ValueError(f"Cannot multiply lines of {self.length} and {other.length} values.")
        if add_to is None:
            out, stride = self.scales.new_empty(self.lines, other.lines), 0
            addend = out.new_zeros(other.lines) if bias is None else dense(bias)
        else:
            out, addend, stride = add_to, add_to, other.lines
        arrays = addresses(self.values, self.scales, other.values, other.scales, addend, out)
        launch(_multiply, (self.lines, other.lines, self.length), self.in_panels, stride, arrays)
        return out


class Int16Products:
    """The counterpart of `model.loss.Products`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    @functools.cached_property
    def weight_rows(self) -> Lines:
        return Lines.of(self.weight, in_panels=True)

    @functools.cached_property
    def weight_columns(self) -> Lines:
        return Lines.of(self.weight, columns=True)

    def output(self, x: Tensor) -> Tensor:
        return Lines.of(x).times(self.weight_rows, self.bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return Lines.of(gradient).times(self.weight_columns)

    def weight_gradient(self, gradient: Tensor, x: Tensor, so_far: Tensor | None) -> Tensor:
        return Lines.of(gradient, columns=True).times(Lines.of(x, columns=True), add_to=so_far)


class Int16Linear(nn.Linear):
    products = Int16Products  # for the fused loss

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.dim() == 2 and x.dtype == torch.float32 and training_kernels(x):
            return _Linear.apply(x, self.weight, self.bias)
        return super().forward(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return Int16Products(weight, bias).output(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        products = Int16Products(weight, None)
        return (
            products.input_gradient(gradient) if for_x else None,
            products.weight_gradient(gradient, x, None) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )


@parallel_kernel
def _quantize(parts: int, shape: tuple, columns: bool, in_panels: bool, arrays: tuple) -> None:
    for part in prange(parts):
        x, pairs, scales = floats_at(arrays[0]), int32s_at(arrays[1]), floats_at(arrays[2])
        if columns:
            quantize_columns(x, shape[0], shape[1], pairs, scales, np.int64(part), parts)
        else:
            quantize_rows(x, shape[0], shape[1], pairs, scales, in_panels, np.int64(part), parts)


@parallel_kernel
def _multiply(parts: int, shape: tuple, a_in_panels: bool, addend_stride: int, arrays: tuple) -> None:
    for part in prange(parts):
        a, a_scales, b, b_scales = (
            int32s_at(arrays[0]),
            floats_at(arrays[1]),
            int16s_at(arrays[2]),
            floats_at(arrays[3]),
        )
        addend, out = floats_at(arrays[4]), floats_at(arrays[5])
        multiply(
            a, a_scales, a_in_panels, b, b_scales, shape, addend, addend_stride, out, np.int64(part), parts
        )
