"""Single rows into the packed form of products/packed.py, and out of it."""

import numpy as np
from numba import int64

from vanilla_transformer.runtime.products.multiply import packed
from vanilla_transformer.runtime.products.packed import DEPTH, DEPTH_MULTIPLE, WORD_BYTES, Kind, stored_shape
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES, PANEL
from vanilla_transformer.runtime.simd.floats import (
    float_of_bits,
    largest,
    load_first,
    magnitude,
    maximum,
    nearest_whole,
    splat,
    total,
)
from vanilla_transformer.runtime.simd.narrowing import byte_writer, store_bfloats
from vanilla_transformer.runtime.simd.pointers import Pointer, bfloats_at, floats_at, int8s_at

store_bytes = byte_writer(processor().byte_offset)


@routine
def pack_row(kind: int, x: Pointer, shape: tuple[int, int], row: int, address: int) -> None:
    """Into its place in a matrix that is packed row by row, in bfloat16 or in bytes."""
    M, K = shape
    (blocks, stored_rows, _), matrix = stored_shape(M, K), packed(kind, address, M, K, False)
    for block in range(blocks):
        values, count = x + block * DEPTH, min(DEPTH, K - block * DEPTH)
        target, padded = (
            matrix.words + block * matrix.block_stride + row * matrix.row_stride,
            count + -count % DEPTH_MULTIPLE,
        )
        if kind == Kind.BF16:
            for k in range(0, padded, LANES):
                store_bfloats(bfloats_at(target) + k, load_first(values + k, count - k, 0.0))
        else:
            scale, factor = _byte_scale(values, count)
            floats_at(address)[block * stored_rows + row] = scale
            for k in range(0, padded, LANES):
                store_bytes(int8s_at(target) + k, load_first(values + k, count - k, 0.0), factor)


@inline
def _byte_scale(values: Pointer, count: int) -> tuple[float, float]:
    """And its inverse. A block's largest magnitude becomes 127. A NaN or an infinity makes the scale NaN."""
    peaks, faults = splat(1e-20), splat(0.0)  # so that a block of zeros is not divided by zero
    for k in range(0, count, LANES):
        vector = load_first(values + k, count - k, 0.0)
        peaks, faults = maximum(peaks, magnitude(vector)), faults + (vector - vector)
    peak = largest(peaks)
    return peak * np.float32(1 / 127) + total(faults), np.float32(127) / peak


@inline
def lengths_in_bytes(x: Pointer, K: int) -> tuple[float, float]:
    """The length of the row, and that of the error with which `pack_row` rounds it to bytes."""
    squares = errors = splat(0.0)
    for start in range(0, K, DEPTH):
        count = min(DEPTH, K - start)
        scale, factor = _byte_scale(x + start, count)
        for k in range(0, count, LANES):
            vector = load_first(x + (start + k), count - k, 0.0)
            error = vector - nearest_whole(vector * factor) * scale
            squares, errors = squares + vector * vector, errors + error * error
    return np.sqrt(total(squares)), np.sqrt(total(errors))


@routine
def look_up(kind: int, table: int, shape: tuple[int, int], row: int, out: Pointer) -> None:
    """One row of a matrix in panels, as float32. An embedding shares its matrix with the output layer."""
    N, K = shape
    (blocks, stored_rows, _), matrix, place = stored_shape(N, K), packed(kind, table, N, K, True), row % PANEL
    for block in range(blocks):
        panel = matrix.words + block * matrix.block_stride + (row - place) * matrix.row_stride
        target, count = out + block * DEPTH, min(DEPTH, K - block * DEPTH)
        if kind == Kind.FP32:
            for k in range(count):
                target[k] = floats_at(panel)[k * PANEL + place]
        elif kind == Kind.INT8:
            scale = floats_at(table)[block * stored_rows + row]
            first = int8s_at(panel) + WORD_BYTES * (PANEL + place)  # after the corrections
            for k in range(count):
                target[k] = scale * np.float32(first[(k & ~3) * PANEL + (k & 3)])
        else:
            for k in range(count):
                index = (k & ~1) * PANEL + 2 * place + (k & 1) if kind == Kind.BF16 else k * PANEL + place
                target[k] = float_of_bits(int64(bfloats_at(panel)[index]) << 16)
