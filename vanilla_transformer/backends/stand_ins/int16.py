"""Mixed-precision training for processors without bfloat16: linear layers multiply in 16-bit integers.

Weights, activations and gradients stay float32. Only the operands of each product are rounded, and the
backward pass keeps a layer's input in that form, at half the size.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vanilla_transformer.backends.stand_ins.functions import dense
from vanilla_transformer.backends.stand_ins.launching import addresses, available_threads, launch
from vanilla_transformer.backends.stand_ins.memory import empty
from vanilla_transformer.runtime.sizes import stored_shape
from vanilla_transformer.runtime.training_kernels import int16_passes
from vanilla_transformer.runtime.training_kernels.int16_rounding import Packable, packed_size

# Each thread gets a slice of the tokens and a weight gradient of its own, as long as those gradients hold
# at most this many values together. See runtime/training_kernels/int16_passes.py.
LARGEST_SLICED_WEIGHTS = 2**21


class Packed(NamedTuple):
    """The memory for a matrix's two packed forms, each [slices, size]. Only the kernels can read it."""

    rows: Tensor
    columns: Tensor

    @classmethod
    def allocate(cls, rows: int, columns: int, slices: int = 1) -> "Packed":
        rows = -(-rows // slices)
        return cls(empty(slices, packed_size(rows, columns)), empty(slices, packed_size(columns, rows)))

    def to_fill_from(self, matrix: Tensor | None) -> Packable:
        """Tells a kernel to pack a `dense` matrix into this memory or, with None, to use what is there."""
        values = 0 if matrix is None else matrix.data_ptr()
        return Packable(values, self.rows.data_ptr(), self.columns.data_ptr())


class Int16Products:
    """The counterpart of `fused_loss.Products`. With `rectify`, the layer reads max(0, x)."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rectify: bool = False) -> None:
        self.outputs, self.inputs = weight.shape
        self.weight, self.rectify = dense(weight), rectify
        self.bias = _zeros(self.outputs) if bias is None else dense(bias)
        self.packed_weight: Packed | None = None

    def output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and the packed columns of `x`, which `gradients` takes as `kept`."""
        x, (tokens, inputs) = dense(x), x.shape
        if inputs != self.inputs:
            raise ValueError(f"A layer with {self.inputs} inputs cannot take rows of {inputs} values.")
        threads = available_threads()
        is_sliced = threads <= tokens and threads * self.outputs * inputs <= LARGEST_SLICED_WEIGHTS
        layer = int16_passes.Layer(tokens, inputs, self.outputs, threads if is_sliced else 1, self.rectify)
        packed_x, is_filled = _packed_input(x, layer)
        out = empty(tokens, self.outputs)
        arrays = int16_passes.ForwardAddresses(*addresses(self.bias, out))
        x_operand = packed_x.to_fill_from(None if is_filled else x)
        launch(int16_passes.forward, layer, x_operand, self._weight_operand(), arrays)
        return out, packed_x.columns

    def gradients(
        self, gradient: Tensor, kept: Tensor, so_far: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the input, the weight (added to `so_far`) and the bias."""
        gradient, tokens, inputs, outputs = dense(gradient), gradient.shape[0], self.inputs, self.outputs
        accumulate, slices = so_far is not None, kept.shape[0]
        x_gradient = empty(tokens, inputs)
        weight_gradient, bias_gradient = empty(outputs, inputs) if so_far is None else so_far, empty(outputs)
        if not tokens:  # a product of no terms would write nothing
            if not accumulate:
                weight_gradient.zero_()
            return x_gradient, weight_gradient, bias_gradient.zero_()
        packed_gradient = Packed.allocate(tokens, outputs, slices)
        blocks, padded_outputs, _ = stored_shape(outputs, -(-tokens // slices))
        column_sums = empty(slices, blocks, padded_outputs)
        later_weight_gradients = empty(slices - 1, outputs, inputs)
        results = x_gradient, weight_gradient, bias_gradient
        arrays = int16_passes.BackwardAddresses(
            *addresses(kept, _zeros(inputs), column_sums, later_weight_gradients, *results)
        )
        layer = int16_passes.Layer(tokens, inputs, outputs, slices, self.rectify)
        gradient_operand = packed_gradient.to_fill_from(gradient)
        launch(int16_passes.backward, layer, gradient_operand, self._weight_operand(), arrays, accumulate)
        return results

    def _weight_operand(self) -> Packable:
        """The first pass packs the weight, and later ones reuse that. The fused loss makes many passes."""
        if self.packed_weight is not None:
            return self.packed_weight.to_fill_from(None)
        self.packed_weight = Packed.allocate(self.outputs, self.inputs)
        return self.packed_weight.to_fill_from(self.weight)


def _packed_input(x: Tensor, layer: int16_passes.Layer) -> tuple[Packed, bool]:
    """The memory for the packed `x`, and whether an earlier layer has filled it.

    The layers for queries, keys and values read the same tensor. So that it is packed and saved only once,
    its packed forms are kept as an attribute of it, and are freed when it is. The key holds all that they
    depend on: torch raises `_version` whenever a tensor is changed in place.
    """
    known = vars(x).setdefault("packed_in_int16", {})
    key = x._version, layer.slices, layer.rectify
    is_filled = key in known
    if not is_filled:
        known[key] = Packed.allocate(layer.tokens, layer.inputs, layer.slices)
    return known[key], is_filled


@functools.cache
def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float32, device="cpu")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool) -> Tensor:
        out, kept = Int16Products(weight, bias, rectify).output(x)
        ctx.save_for_backward(weight, kept)  # to save memory, the backward pass packs the weight again
        ctx.rectify = rectify
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept = ctx.saved_tensors
        products = Int16Products(weight, None, ctx.rectify)
        x_gradient, weight_gradient, bias_gradient = products.gradients(gradient, kept)
        return x_gradient, weight_gradient, bias_gradient if ctx.needs_input_grad[2] else None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool = False) -> Tensor:
    """x weight^T + bias. With `rectify`, the layer reads max(0, x)."""
    return _Linear.apply(x, weight, bias, rectify)
