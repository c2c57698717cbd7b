"""Operations on each value alone, for any number of values."""

import math

import numpy as np

from vanilla_transformer.runtime.records import Opcode
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES, Vector
from vanilla_transformer.runtime.simd.floats import exp, load_first, maximum, splat, store_first
from vanilla_transformer.runtime.simd.pointers import Pointer

GELU_SLOPE, GELU_CUBIC = 2 * np.sqrt(2 / np.pi), 0.044715  # of its approximation by tanh


@routine
def combine(opcode: int, x: Pointer, y: Pointer, count: int, out: Pointer) -> None:
    for k in range(0, count, LANES):
        left, right = _next(x, k, count), _next(y, k, count)
        store_first(out + k, count - k, left + right if opcode == Opcode.ADD else left * right)


@routine
def activate(opcode: int, x: Pointer, count: int, out: Pointer) -> None:
    if opcode == Opcode.RELU:
        for k in range(0, count, LANES):
            store_first(out + k, count - k, maximum(_next(x, k, count), 0.0))
    elif opcode == Opcode.GELU:
        for k in range(count):
            out[k] = 0.5 * x[k] * (1 + math.erf(x[k] / math.sqrt(2)))
    elif opcode == Opcode.TANH:
        for k in range(count):
            out[k] = math.tanh(x[k])
    else:  # the others multiply 1 or x by a sigmoid
        for k in range(0, count, LANES):
            inner = values = _next(x, k, count)
            if opcode == Opcode.GELU_TANH:
                inner = (values + values * values * values * GELU_CUBIC) * GELU_SLOPE
            numerator = splat(1.0) if opcode == Opcode.SIGMOID else values
            store_first(out + k, count - k, numerator / (exp(splat(0.0) - maximum(inner, -80.0)) + 1.0))


@inline
def _next(values: Pointer, k: int, count: int) -> Vector:
    return load_first(values + k, count - k, 0.0)
