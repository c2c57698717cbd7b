"""A linear layer's forward and backward pass in int16. Arrays are passed as addresses; see int16.py.

Threads share out a large layer product by product. A small layer is cut into "shards" of tokens instead,
one for each thread and with a weight gradient of its own, so that little travels between their caches.
"""

import numpy as np
from numba import prange

from vanilla_transformer.kernels.int16_rounding import (
    clear_where_zero,
    round_matrix,
    stored_words,
    words_address,
)
from vanilla_transformer.kernels.integer_product import multiply, stored_shape
from vanilla_transformer.kernels.simd import (
    floats_at,
    inline,
    int16s_at,
    int32s_at,
    parallel_kernel,
    routine,
    share,
)

ROUND, MULTIPLY, FINISH = range(3)  # the phases of a pass


@parallel_kernel
def forward(threads: int, sizes: tuple, rectify: bool, weight: tuple, arrays: tuple) -> None:
    """An operand whose address is 0 has been rounded already."""
    parts = sizes[3] if sizes[3] > 1 else threads
    for phase in range(FINISH):
        for part in prange(parts):
            _forward(phase, np.int64(part), parts, sizes, rectify, weight, arrays)


@routine
def _forward(
    phase: int, part: int, parts: int, sizes: tuple, rectify: bool, weight: tuple, arrays: tuple
) -> None:
    (x, x_rows, x_columns, bias, out), (_, weight_rows, _) = arrays, weight
    _, inputs, outputs, _ = sizes
    shard, first, tokens, room, crew = _shard(sizes, part, parts)
    x_rows += 4 * shard * stored_words(room, inputs)
    x_columns += 4 * shard * stored_words(inputs, room)
    if phase == MULTIPLY:
        _multiply(
            (x_rows, 0, weight_rows), (tokens, outputs, inputs), (bias, 0, out + 4 * first * outputs), crew
        )
        return
    if x:
        floor = 0.0 if rectify else -np.inf
        round_matrix((x + 4 * first * inputs, x_rows, x_columns, 0), (tokens, inputs), floor, 0, crew)
    _round_weight(weight, sizes, part, parts)


@parallel_kernel
def backward(
    threads: int, sizes: tuple, rectify: bool, accumulate: bool, weight: tuple, arrays: tuple
) -> None:
    parts = sizes[3] if sizes[3] > 1 else threads
    for phase in range(FINISH + 1):
        for part in prange(parts):
            _backward(phase, np.int64(part), parts, sizes, rectify, accumulate, weight, arrays)


@routine
def _backward(
    phase: int,
    part: int,
    parts: int,
    sizes: tuple,
    rectify: bool,
    accumulate: bool,
    weight: tuple,
    arrays: tuple,
) -> None:
    gradient, rows, columns, sums, others, x_columns, zeros, for_x, for_weight, for_bias = arrays
    _, _, weight_columns = weight
    _, inputs, outputs, shards = sizes
    shard, first, tokens, room, crew = _shard(sizes, part, parts)
    rows += 4 * shard * stored_words(room, outputs)
    columns += 4 * shard * stored_words(outputs, room)
    x_columns += 4 * shard * stored_words(inputs, room)
    for_x += 4 * first * inputs
    blocks, padded, _ = stored_shape(outputs, room)
    if phase == ROUND:
        lines = gradient + 4 * first * outputs, rows, columns, sums + 4 * shard * blocks * padded
        round_matrix(lines, (tokens, outputs), -np.inf, 0, crew)
        _round_weight(weight, sizes, part, parts)
    elif phase == MULTIPLY:
        _multiply((rows, 0, weight_columns), (tokens, inputs, outputs), (zeros, 0, for_x), crew)
        own = others + 4 * (shard - 1) * outputs * inputs if shard else for_weight
        result = (own, inputs, own) if accumulate and not shard else (zeros, 0, own)
        _multiply((columns, 1, x_columns), (outputs, inputs, tokens), result, crew)
    else:
        if rectify:
            clear_where_zero(floats_at(for_x), (tokens, inputs), x_columns, crew)
        for other in range(shards - 1):
            _add(others + 4 * other * outputs * inputs, for_weight, share(outputs * inputs, part, parts))
        start, stop = share(outputs, part, parts)
        for column in range(start, stop):
            floats_at(for_bias)[column] = 0
        for block in range(shards * blocks):
            if block % blocks < stored_shape(outputs, _shard(sizes, block // blocks, parts)[2])[0]:
                _add(sums + 4 * block * padded, for_bias, (start, stop))


@routine
def _round_weight(weight: tuple, sizes: tuple, part: int, parts: int) -> None:
    if weight[0]:  # dealt from the other end, as the last part tends to have most of the other operand
        round_matrix(
            (weight[0], weight[1], weight[2], 0), (sizes[2], sizes[1]), -np.inf, 1, (parts - 1 - part, parts)
        )


@inline
def _shard(sizes: tuple, part: int, parts: int) -> tuple:
    """A part's shard, with its first token, its number of tokens and the most that any shard has.
    Last, the part's place among those that work on the shard, and their number."""
    tokens, shards = sizes[0], sizes[3]
    shard = part % shards
    first, stop = share(tokens, shard, shards)
    return shard, first, stop - first, -(-tokens // shards), (part // shards, parts // shards)


@routine
def _multiply(operands: tuple, shape: tuple, result: tuple, crew: tuple) -> None:
    (a, a_in_panels, b), (rows, columns, length), (addend, addend_stride, out) = operands, shape, result
    left = int32s_at(words_address(a, rows, length)), floats_at(a), a_in_panels != 0
    right = int16s_at(words_address(b, columns, length)), floats_at(b)
    multiply(*left + right + (shape, floats_at(addend), addend_stride, floats_at(out)) + crew)


@routine
def _add(source: int, target: int, span: tuple[int, int]) -> None:
    for index in range(*span):
        floats_at(target)[index] += floats_at(source)[index]
