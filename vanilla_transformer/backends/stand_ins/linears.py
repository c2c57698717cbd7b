"""Linear layers in training, on our own matrix product: in float32, bfloat16 or int16.

Weights, activations and gradients stay float32. Only the operands of each product are rounded, and the
backward pass keeps a layer's input in that form.
"""

from typing import Any

from torch import Tensor

from vanilla_transformer.backends.stand_ins.functions import Differentiable, dense
from vanilla_transformer.backends.stand_ins.fused_loss import CrossEntropy
from vanilla_transformer.backends.stand_ins.launching import addresses, available_threads, launch
from vanilla_transformer.backends.stand_ins.memory import empty, scratch
from vanilla_transformer.runtime.products.packed import (
    WORD_BYTES,
    Kind,
    packed_bytes,
    reads_floats,
    scale_bytes,
)
from vanilla_transformer.runtime.training_kernels import linear_passes
from vanilla_transformer.runtime.training_kernels.both_forms import Packable
from vanilla_transformer.runtime.training_kernels.linear_passes import Layer

# Each thread gets a slice of the tokens and a weight gradient of its own, as long as those gradients hold
# at most this many values together. See runtime/training_kernels/linear_passes.py.
LARGEST_SLICED_WEIGHTS = 2**20


class KernelProducts(CrossEntropy):
    """The counterpart of `fused_loss.Products`. A ReLU takes no pass of its own.

    The layer `before_relu` applies it, and the layer `after_relu` sees to its gradient.
    With `is_reused`, it packs the weight once for many passes.
    """

    def __init__(
        self,
        kind: Kind,
        weight: Tensor,
        bias: Tensor | None,
        before_relu: bool = False,
        after_relu: bool = False,
        is_reused: bool = False,
    ) -> None:
        (self.outputs, self.inputs), self.trains_weight = weight.shape, weight.requires_grad
        if bias is not None and bias.shape != (self.outputs,):
            raise ValueError(
                f"A layer with {self.outputs} outputs cannot add a bias of shape {list(bias.shape)}."
            )
        self.kind, self.relu = int(kind), (int(before_relu), int(after_relu))
        self.weight, self.bias = dense(weight), None if bias is None else dense(bias)
        # By whether it is transposed.
        self.packed_weight: dict[bool, Tensor] | None = {} if is_reused else None

    def output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and the packed `x`, which `gradients` takes as `kept`."""
        x, (tokens, inputs), outputs = dense(x), x.shape, self.outputs
        if inputs != self.inputs:
            raise ValueError(f"A layer with {self.inputs} inputs cannot take rows of {inputs} values.")
        threads = available_threads()
        is_sliced = threads <= tokens and threads * outputs * inputs <= LARGEST_SLICED_WEIGHTS
        layer = Layer(self.kind, tokens, inputs, outputs, threads if is_sliced else 1, *self.relu)
        (rows, columns), is_filled = _packed_input(x, layer)
        out = empty(tokens, outputs)
        arrays = linear_passes.ForwardAddresses(x.data_ptr(), _address(self.bias), out.data_ptr())
        x_operand = Packable(0 if is_filled else arrays.x, _address(rows), columns.data_ptr())
        (room,) = scratch(packed_bytes(self.kind, outputs, inputs))
        launch(linear_passes.forward, layer, x_operand, self._weight_operand(False, room), arrays)
        return out, columns

    def gradients(
        self, gradient: Tensor, kept: Tensor, so_far: Tensor | None = None, onto: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Those of the input (added to `onto`), the weight (added to `so_far`) and the bias."""
        gradient, tokens, inputs, outputs = dense(gradient), gradient.shape[0], self.inputs, self.outputs
        accumulate, slices = so_far is not None, kept.shape[0]
        x_gradient, bias_gradient = empty(tokens, inputs) if onto is None else onto, empty(outputs)
        weight_gradient = empty(outputs, inputs) if so_far is None and self.trains_weight else so_far
        if not tokens:  # a product of no terms would write nothing
            if weight_gradient is not None and not accumulate:
                weight_gradient.zero_()
            return x_gradient, weight_gradient, bias_gradient.zero_()
        layer = Layer(self.kind, tokens, inputs, outputs, slices, *self.relu)
        room, column_sums, later_weight_gradients, rows, columns = scratch(
            packed_bytes(self.kind, inputs, outputs),
            slices * scale_bytes(outputs, -(-tokens // slices)),
            (slices - 1) * outputs * inputs * WORD_BYTES,
            *(slices * size for size in _sizes_of_a_slice(layer, outputs)),
        )
        results = x_gradient.data_ptr(), _address(weight_gradient), bias_gradient.data_ptr()
        arrays = linear_passes.BackwardAddresses(
            addresses(kept)[0], column_sums, later_weight_gradients, *results
        )
        operand = Packable(gradient.data_ptr(), 0 if reads_floats(self.kind) else rows, columns)
        weight, adds = self._weight_operand(True, room), (onto is not None, accumulate)
        launch(linear_passes.backward, layer, operand, weight, arrays, adds)
        return x_gradient, weight_gradient, bias_gradient

    def _weight_operand(self, is_transposed: bool, room: int) -> Packable:
        values = self.weight.data_ptr()
        if self.packed_weight is not None:
            if is_transposed in self.packed_weight:
                values = 0
            else:
                shape = self.weight.shape[::-1] if is_transposed else self.weight.shape
                self.packed_weight[is_transposed] = empty(packed_bytes(self.kind, *shape) // WORD_BYTES)
            room = self.packed_weight[is_transposed].data_ptr()
        return Packable(values, 0, room) if is_transposed else Packable(values, room, 0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _sizes_of_a_slice(layer: Layer, width: int) -> tuple[int, int]:
    """The bytes of its packed rows and of its packed columns. Rows of float32 are read where they lie."""
    kind, tokens = layer.kind, -(-layer.tokens // layer.slices)
    return 0 if reads_floats(kind) else packed_bytes(kind, tokens, width), packed_bytes(kind, width, tokens)


def _packed_input(x: Tensor, layer: Layer) -> tuple[Any, bool]:
    """The memory for both packed forms of `x`, each [slices, size], and whether it is filled already.

    The layers for queries, keys and values read the same tensor. So that it is packed and saved only once,
    its packed forms are kept as an attribute of it, and are freed when it is. The key holds all that they
    depend on: torch raises `_version` whenever a tensor is changed in place.
    """
    known = vars(x).setdefault("packed_forms", {})
    key = x._version, layer.slices, layer.kind
    is_filled = key in known
    if not is_filled:
        rows, columns = _sizes_of_a_slice(layer, layer.inputs)
        known[key] = (
            empty(layer.slices, rows // WORD_BYTES) if rows else None,
            empty(layer.slices, columns // WORD_BYTES),
        )
    return known[key], is_filled


class LinearPasses:
    """One layer, or two with a ReLU between them. `parameters` are each one's weight and bias."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def forward(self, x: Tensor, *parameters: Any) -> tuple[Tensor, list[Tensor]]:
        self.layers, kept, last = [], [], len(parameters) - 2
        for index in range(0, len(parameters), 2):
            self.layers.append(
                KernelProducts(self.kind, parameters[index], parameters[index + 1], index < last, index > 0)
            )
            x, packed_x = self.layers[-1].output(x)
            kept.append(packed_x)
        return x, [*kept, *parameters[::2]]  # the weights, so that torch notices a change to them

    def backward(self, gradient: Tensor, *kept: Tensor, onto: Tensor | None = None) -> list[Any]:
        """The input's gradient is added `onto` one that it has from elsewhere."""
        results: list[Tensor | None] = []
        for index, layer in reversed(list(enumerate(self.layers))):
            gradient, for_weight, for_bias = layer.gradients(
                gradient, kept[index], onto=None if index else onto
            )
            results[:0] = for_weight, None if layer.bias is None else for_bias
        return [gradient, *results]


def linears(kind: Kind, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """x weight^T + bias. With a second weight and bias, the feed-forward network of the two."""
    return Differentiable.apply(LinearPasses(kind), x, *parameters)
