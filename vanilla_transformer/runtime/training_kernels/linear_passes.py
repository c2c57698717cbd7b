"""A linear layer's forward and backward pass. backends/stand_ins/linears.py allocates the arrays.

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
from numba import int64, prange

from vanilla_transformer.runtime.products.multiply import NO_FLOOR, Left, Output, multiply, packed, plain
from vanilla_transformer.runtime.products.packed import WORD_BYTES, packed_bytes, reads_floats, stored_shape
from vanilla_transformer.runtime.simd.compiling import inline, parallel_kernel, routine
from vanilla_transformer.runtime.simd.pointers import Pointer, floats_at
from vanilla_transformer.runtime.simd.sharing import share
from vanilla_transformer.runtime.training_kernels.both_forms import Packable, pack_matrix, relu_backward

PACK, MULTIPLY, FINISH = range(3)  # the phases of a pass; all threads end one before any begins the next


class Layer(NamedTuple):
    kind: int
    tokens: int
    inputs: int
    outputs: int
    slices: int
    before_relu: int  # 1 if it gives max(0, output). The layer that reads this sees to the gradient.
    after_relu: int  # 1 for that layer


class ForwardAddresses(NamedTuple):
    x: int
    bias: int
    out: int


class BackwardAddresses(NamedTuple):
    x_packed_columns: int  # as the forward pass left them
    column_sums: int  # scratch for the bias's gradient, [slices, blocks of tokens, padded outputs]
    later_weight_gradients: int  # scratch for every slice but the first, [slices - 1, outputs, inputs]
    x_gradient: int
    weight_gradient: int  # 0 if it is not wanted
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
            _forward(phase, int64(part), parts, layer, x, weight, arrays)


@routine
def _forward(
    phase: int, part: int, parts: int, layer: Layer, x: Packable, weight: Packable, arrays: ForwardAddresses
) -> None:
    own = _slice_of(layer, part, parts)
    own_x = _sliced(layer.kind, x, layer.inputs, own)
    if phase == PACK:
        if x.values:
            pack_matrix(
                layer.kind,
                own_x,
                (own.tokens, layer.inputs),
                np.bool_(False),
                int64(0),
                own.part,
                own.parts,
            )
        _pack_weight(weight, layer, part, parts)
    else:
        out = arrays.out + WORD_BYTES * own.first_token * layer.outputs
        output = Output(out, arrays.bias, int64(0), 0 if layer.before_relu else NO_FLOOR)
        rows = _rows(
            layer.kind, arrays.x + WORD_BYTES * own.first_token * layer.inputs, own_x, own, layer.inputs
        )
        shape = own.tokens, layer.outputs, layer.inputs
        multiply(layer.kind, rows, weight.packed_rows, shape, output, own.part, own.parts)


@parallel_kernel
def backward(
    threads: int,
    layer: Layer,
    gradient: Packable,
    weight: Packable,
    arrays: BackwardAddresses,
    adds: tuple[bool, bool],
) -> None:
    """`gradient` is the output's. `adds` says if x's and the weight's are added to what is there."""
    parts = layer.slices if layer.slices > 1 else threads
    for phase in range(FINISH + 1):
        for part in prange(parts):
            _backward(phase, int64(part), parts, layer, gradient, weight, arrays, adds)


@routine
def _backward(
    phase: int,
    part: int,
    parts: int,
    layer: Layer,
    gradient: Packable,
    weight: Packable,
    arrays: BackwardAddresses,
    adds: tuple[bool, bool],
) -> None:
    kind, inputs, outputs, own = layer.kind, layer.inputs, layer.outputs, _slice_of(layer, part, parts)
    own_gradient = _sliced(kind, gradient, outputs, own)
    x_columns = arrays.x_packed_columns + own.number * packed_bytes(kind, inputs, own.capacity)
    x_gradient = arrays.x_gradient + WORD_BYTES * own.first_token * inputs
    if phase == PACK:
        sums = _column_sums_address(layer, arrays, own)
        pack_matrix(kind, own_gradient, (own.tokens, outputs), np.bool_(False), sums, own.part, own.parts)
        _pack_weight(weight, layer, part, parts)
    elif phase == MULTIPLY:
        rows = _rows(kind, own_gradient.values, own_gradient, own, outputs)
        output = Output(x_gradient, x_gradient if adds[0] else 0, WORD_BYTES * inputs, int64(NO_FLOOR))
        multiply(
            kind, rows, weight.packed_columns, (own.tokens, inputs, outputs), output, own.part, own.parts
        )
        if arrays.weight_gradient:
            columns, target = (
                packed(kind, own_gradient.packed_columns, outputs, own.tokens, True),
                _weight_gradient_of(layer, arrays, own.number),
            )
            output = Output(
                target,
                target if adds[1] and own.number == 0 else 0,
                WORD_BYTES * inputs,
                int64(NO_FLOOR),
            )
            multiply(kind, columns, x_columns, (outputs, inputs, own.tokens), output, own.part, own.parts)
    else:
        if layer.after_relu:
            relu_backward(kind, floats_at(x_gradient), x_columns, (own.tokens, inputs), own.part, own.parts)
        start, stop = share(outputs * inputs if arrays.weight_gradient else 0, part, parts)
        for number in range(1, layer.slices):
            _add(
                floats_at(_weight_gradient_of(layer, arrays, number)),
                floats_at(arrays.weight_gradient),
                start,
                stop,
            )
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
def _sliced(kind: int, matrix: Packable, width: int, own: Slice) -> Packable:
    """One slice of a matrix of shape [tokens, width]."""
    rows, columns = packed_bytes(kind, own.capacity, width), packed_bytes(kind, width, own.capacity)
    return Packable(
        values=matrix.values + WORD_BYTES * own.first_token * width,
        packed_rows=matrix.packed_rows + own.number * rows if matrix.packed_rows else 0,
        packed_columns=matrix.packed_columns + own.number * columns,
    )


@inline
def _rows(kind: int, values: int, matrix: Packable, own: Slice, width: int) -> Left:
    return (
        plain(values, width)
        if reads_floats(kind)
        else packed(kind, matrix.packed_rows, own.tokens, width, False)
    )


@inline
def _weight_gradient_of(layer: Layer, arrays: BackwardAddresses, slice_number: int) -> int:
    """The first slice writes straight into the result."""
    if slice_number == 0:
        return arrays.weight_gradient
    return arrays.later_weight_gradients + WORD_BYTES * (slice_number - 1) * layer.outputs * layer.inputs


@inline
def _column_sums_address(layer: Layer, arrays: BackwardAddresses, own: Slice) -> int:
    blocks, padded_outputs, _ = stored_shape(layer.outputs, own.capacity)
    return arrays.column_sums + WORD_BYTES * own.number * blocks * padded_outputs


@inline
def _pack_weight(weight: Packable, layer: Layer, part: int, parts: int) -> None:
    """All slices use the same packed weight, so all threads help to pack it."""
    if weight.values:
        # The last part tends to get most of the other operand, so here the parts are reversed.
        pack_matrix(
            layer.kind,
            weight,
            (layer.outputs, layer.inputs),
            np.bool_(True),
            int64(0),
            parts - 1 - part,
            parts,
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
