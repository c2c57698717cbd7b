"""A linear layer's forward and backward pass in int16. backends/stand_ins/int16.py allocates the arrays.

The passes take three products, and each needs its operands packed along the dimension that it sums over:

    out             = x weight^T + bias    from the rows of x and the rows of the weight
    x's gradient    = gradient weight      from the rows of the gradient and the columns of the weight
    weight gradient = gradient^T x         from the columns of the gradient and the columns of x

In a large layer, the threads divide each product between them. In a small layer they would spend too long
fetching operands from each other's caches. There the tokens are cut into slices, one for each thread.
Each slice is packed and multiplied by itself, and the slices' weight gradients are added up at the end.
A large layer counts as a single slice.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from vanilla_transformer.runtime.products.integers import multiply
from vanilla_transformer.runtime.simd.compiling import inline, parallel_kernel, routine
from vanilla_transformer.runtime.simd.pointers import Matrix, Pointer, floats_at, int16s_at, int32s_at
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.sizes import stored_shape
from vanilla_transformer.runtime.training_kernels.int16_rounding import (
    ITEM_BYTES,
    Packable,
    groups_address,
    pack_matrix,
    packed_size,
    relu_backward,
)

PACK, MULTIPLY, FINISH = range(3)  # the phases of a pass; all threads end one before any begins the next
NO_FLOOR, NO_SUMS = -np.inf, 0  # arguments of `pack_matrix`


class Layer(NamedTuple):
    tokens: int
    inputs: int
    outputs: int
    slices: int
    rectify: bool  # the layer reads max(0, x)


class ForwardAddresses(NamedTuple):
    bias: int
    out: int


class BackwardAddresses(NamedTuple):
    x_packed_columns: int  # as the forward pass left them
    zeros: int  # `inputs` of them: the addend of a product that adds to nothing
    column_sums: int  # scratch for the bias's gradient, [slices, blocks of tokens, padded outputs]
    later_weight_gradients: int  # scratch for every slice but the first, [slices - 1, outputs, inputs]
    x_gradient: int
    weight_gradient: int
    bias_gradient: int


class Slice(NamedTuple):
    """The tokens on which a thread works."""

    number: int
    first_token: int
    tokens: int
    capacity: int  # the tokens of the longest slice; each slice's arrays are allocated for this many
    part: int  # the thread's place among those that work on this slice
    parts: int  # how many do


@parallel_kernel
def forward(threads: int, layer: Layer, x: Packable, weight: Packable, arrays: ForwardAddresses) -> None:
    """If the `values` of x or of the weight are at address 0, that matrix is packed already."""
    parts = layer.slices if layer.slices > 1 else threads
    for phase in range(MULTIPLY + 1):
        for part in prange(parts):
            _forward(phase, np.int64(part), parts, layer, x, weight, arrays)


@routine
def _forward(
    phase: int, part: int, parts: int, layer: Layer, x: Packable, weight: Packable, arrays: ForwardAddresses
) -> None:
    own = _slice_of(layer, part, parts)
    own_x = _sliced(x, layer.inputs, own)
    if phase == PACK:
        if x.values:
            floor = 0.0 if layer.rectify else NO_FLOOR
            pack_matrix(own_x, own.tokens, layer.inputs, floor, False, NO_SUMS, own.part, own.parts)
        _pack_weight(weight, layer, part, parts)
    else:
        shape, bias = (own.tokens, layer.outputs, layer.inputs), Matrix(floats_at(arrays.bias), 0)
        out = floats_at(arrays.out) + own.first_token * layer.outputs
        _multiply(own_x.packed_rows, False, weight.packed_rows, shape, bias, out, own)


@parallel_kernel
def backward(
    threads: int,
    layer: Layer,
    gradient: Packable,
    weight: Packable,
    arrays: BackwardAddresses,
    accumulate: bool,
) -> None:
    """`gradient` is the output's. With `accumulate`, the weight's gradient is added to what is there."""
    parts = layer.slices if layer.slices > 1 else threads
    for phase in range(FINISH + 1):
        for part in prange(parts):
            _backward(phase, np.int64(part), parts, layer, gradient, weight, arrays, accumulate)


@routine
def _backward(
    phase: int,
    part: int,
    parts: int,
    layer: Layer,
    gradient: Packable,
    weight: Packable,
    arrays: BackwardAddresses,
    accumulate: bool,
) -> None:
    inputs, outputs, own = layer.inputs, layer.outputs, _slice_of(layer, part, parts)
    own_gradient = _sliced(gradient, outputs, own)
    x_columns = arrays.x_packed_columns + ITEM_BYTES * own.number * packed_size(inputs, own.capacity)
    x_gradient = floats_at(arrays.x_gradient) + own.first_token * inputs
    if phase == PACK:
        sums = _column_sums_address(layer, arrays, own)
        pack_matrix(own_gradient, own.tokens, outputs, NO_FLOOR, False, sums, own.part, own.parts)
        _pack_weight(weight, layer, part, parts)
    elif phase == MULTIPLY:
        shape, zeros = (own.tokens, inputs, outputs), Matrix(floats_at(arrays.zeros), 0)
        _multiply(own_gradient.packed_rows, False, weight.packed_columns, shape, zeros, x_gradient, own)
        shape, target = (outputs, inputs, own.tokens), _weight_gradient_of(layer, arrays, own.number)
        addend = Matrix(target, inputs) if accumulate and own.number == 0 else zeros
        _multiply(own_gradient.packed_columns, True, x_columns, shape, addend, target, own)
    else:
        if layer.rectify:
            relu_backward(x_gradient, x_columns, own.tokens, inputs, own.part, own.parts)
        start, stop = share(outputs * inputs, part, parts)
        for number in range(1, layer.slices):
            _add(_weight_gradient_of(layer, arrays, number), floats_at(arrays.weight_gradient), start, stop)
        _sum_bias_gradient(layer, arrays, part, parts)


@inline
def _slice_of(layer: Layer, part: int, parts: int) -> Slice:
    number = part % layer.slices
    start, stop = share(layer.tokens, number, layer.slices)
    return Slice(
        number=number,
        first_token=start,
        tokens=stop - start,
        capacity=-(-layer.tokens // layer.slices),
        part=part // layer.slices,
        parts=parts // layer.slices,
    )


@inline
def _sliced(matrix: Packable, width: int, own: Slice) -> Packable:
    """One slice of a matrix of shape [tokens, width]."""
    return Packable(
        values=matrix.values + ITEM_BYTES * own.first_token * width,
        packed_rows=matrix.packed_rows + ITEM_BYTES * own.number * packed_size(own.capacity, width),
        packed_columns=matrix.packed_columns + ITEM_BYTES * own.number * packed_size(width, own.capacity),
    )


@inline
def _weight_gradient_of(layer: Layer, arrays: BackwardAddresses, slice_number: int) -> Pointer:
    """The first slice writes straight into the result."""
    if slice_number == 0:
        return floats_at(arrays.weight_gradient)
    return floats_at(arrays.later_weight_gradients) + (slice_number - 1) * layer.outputs * layer.inputs


@inline
def _column_sums_address(layer: Layer, arrays: BackwardAddresses, own: Slice) -> int:
    blocks, padded_outputs, _ = stored_shape(layer.outputs, own.capacity)
    return arrays.column_sums + ITEM_BYTES * own.number * blocks * padded_outputs


@routine
def _pack_weight(weight: Packable, layer: Layer, part: int, parts: int) -> None:
    """All slices use the same packed weight, so all threads help to pack it."""
    if weight.values:
        # The last part tends to get most tiles of the other operand, so here the parts are reversed.
        pack_matrix(weight, layer.outputs, layer.inputs, NO_FLOOR, True, NO_SUMS, parts - 1 - part, parts)


@routine
def _multiply(
    a: int, a_in_panels: bool, b: int, shape: tuple[int, int, int], addend: Matrix, out: Pointer, own: Slice
) -> None:
    """out = addend + a b^T, for the packed matrices at the addresses `a` and `b`."""
    M, N, K = shape
    multiply(
        a=int32s_at(groups_address(a, M, K)),
        a_scales=floats_at(a),
        a_in_panels=a_in_panels,
        b=int16s_at(groups_address(b, N, K)),
        b_scales=floats_at(b),
        shape=shape,
        addend=addend.values,
        addend_stride=addend.stride,
        out=out,
        part=own.part,
        parts=own.parts,
    )


@inline
def _sum_bias_gradient(layer: Layer, arrays: BackwardAddresses, part: int, parts: int) -> None:
    """It is the sum of the gradient over the tokens. Packing has summed each block of them already."""
    bias_gradient = floats_at(arrays.bias_gradient)
    start, stop = share(layer.outputs, part, parts)
    for column in range(start, stop):
        bias_gradient[column] = 0
    for number in range(layer.slices):
        each = _slice_of(layer, number, parts)
        sums = floats_at(_column_sums_address(layer, arrays, each))
        blocks, padded_outputs, _ = stored_shape(layer.outputs, each.tokens)
        for block in range(blocks):
            _add(sums + block * padded_outputs, bias_gradient, start, stop)


@routine
def _add(source: Pointer, target: Pointer, start: int, stop: int) -> None:
    for index in range(start, stop):
        target[index] += source[index]
