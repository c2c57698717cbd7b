"""The loops around the tile: they cut a product up, so that its operands stay in the caches."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import register_jitable

from vanilla_transformer.runtime.products.packed import (
    DEPTH,
    DEPTH_MULTIPLE,
    WORD_BYTES,
    Kind,
    block_bytes,
    packed_bytes,
    reads_floats,
    scale_bytes,
    stored_shape,
    value_bytes,
)
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.products.tile_table import MOST_ROWS, TABLE, Tile, place_in_table
from vanilla_transformer.runtime.records import float_bits
from vanilla_transformer.runtime.simd.compiling import inline, routine
from vanilla_transformer.runtime.simd.emitting import LANES, PANEL, instruction
from vanilla_transformer.runtime.simd.floats import bits_of_float
from vanilla_transformer.runtime.simd.llvm_ir import I32, I64
from vanilla_transformer.runtime.simd.pointers import Matrix, address_of, floats_at, local_floats
from vanilla_transformer.runtime.simd.rows import copy
from vanilla_transformer.runtime.simd.sharing import share

for _function in (value_bytes, reads_floats, stored_shape, block_bytes, scale_bytes, packed_bytes):
    register_jitable(_function)
register_jitable(place_in_table)

TILE_ROWS = tuple(processor().rows(kind) for kind in Kind)
ROWS_IN_CACHE = 192  # this many rows of `a` meet every panel of `b` before the next rows are read
FETCHED_AHEAD = 2048  # bytes, by a tile that is alone in its panel
ONE, NO_FLOOR = float_bits(1), float_bits(-np.inf)

_edge_memory = local_floats(MOST_ROWS * PANEL)


class Left(NamedTuple):
    """Where the words of `a` lie, in bytes."""

    words: int
    scales: int
    block_stride: int
    row_stride: int
    in_panels: int


class Output(NamedTuple):
    """out = max(floor, addend + the product), with rows of N values."""

    values: int
    addend: int  # 0 for none
    addend_stride: int  # in bytes; 0 for a bias
    floor: int  # the bits of a float32


@inline
def plain(address: int, K: int) -> Left:
    """Rows of float32, for the kinds that read those."""
    return Left(address, address, DEPTH * WORD_BYTES, K * WORD_BYTES, int64(0))


@inline
def packed(kind: int, address: int, M: int, K: int, in_panels: bool) -> Left:
    size = block_bytes(kind, K)
    return Left(address + scale_bytes(M, K), address, stored_shape(M, K)[1] * size, size, int64(in_panels))


@routine
def multiply(
    kind: int, a: Left, b: int, shape: tuple[int, int, int], out: Output, part: int, parts: int
) -> None:
    """Computes one of the parts into which the threads divide the output's longer side. `b` is in panels."""
    M, N, K = shape
    first, last = share(-(-max(M, N) // PANEL), part, parts)
    own = first * PANEL, min(max(M, N), last * PANEL)
    multiply_range(kind, a, b, shape, out, own if M > N else (0, M), (0, N) if M > N else own)


@routine
def multiply_range(
    kind: int,
    a: Left,
    b: int,
    shape: tuple[int, int, int],
    out: Output,
    rows: tuple[int, int],
    columns: tuple[int, int],
) -> None:
    """The columns begin at a panel's edge, or are the lanes of a single vector."""
    M, N, K = shape
    (blocks, b_rows, _), a_rows, size = stored_shape(N, K), stored_shape(M, K)[1], block_bytes(kind, K)
    b_words, edge, most_rows = b + scale_bytes(N, K), address_of(_edge_memory()), TILE_ROWS[kind]
    b_word_bytes = value_bytes(kind) if reads_floats(kind) else WORD_BYTES
    a_row_stride, a_step = (WORD_BYTES, PANEL * WORD_BYTES) if a.in_panels else (a.row_stride, WORD_BYTES)
    b_step, out_stride = PANEL * b_word_bytes, N * WORD_BYTES
    for top in range(rows[0], rows[1], ROWS_IN_CACHE):
        bottom = min(top + ROWS_IN_CACHE, rows[1])
        # The tiles that use a panel fetch the next one between them, each an equal share.
        tiles = -(-(bottom - top) // most_rows)
        ahead_step, distance = -(-b_step // tiles), max(FETCHED_AHEAD, PANEL * size if tiles > 1 else 0)
        for block in range(blocks):
            steps = min(DEPTH, K - block * DEPTH)
            if not reads_floats(kind):
                steps = (steps + -steps % DEPTH_MULTIPLE) * value_bytes(kind) // WORD_BYTES
            # The first block adds to the addend, and each later one to the sum so far.
            addend, addend_stride = (out.values, out_stride) if block else (out.addend, out.addend_stride)
            floor = out.floor if block == blocks - 1 else NO_FLOOR
            for column in range(columns[0], columns[1], PANEL):
                width, in_panel = min(PANEL, columns[1] - column), column & (PANEL - 1)
                panel = b_words + (block * b_rows + column - in_panel) * size + in_panel * b_word_bytes
                row, ahead = top, panel + distance
                while row < bottom:
                    in_panel = row & (PANEL - 1) if a.in_panels else 0
                    height = _height(
                        min(bottom - row, PANEL - in_panel) if a.in_panels else bottom - row, most_rows
                    )
                    target, target_stride = out.values + row * out_stride + column * WORD_BYTES, out_stride
                    source = addend and addend + row * addend_stride + column * WORD_BYTES
                    source_stride, own_target = addend_stride, target
                    # A tile has whole vectors only, so it works on a copy of a ragged edge.
                    if width & (LANES - 1):
                        target, target_stride = edge, PANEL * WORD_BYTES
                        if source:
                            _copy_rows(source, source_stride, (height, width), target, target_stride)
                            source, source_stride = target, target_stride
                    tile = Tile(
                        a=a.words
                        + block * a.block_stride
                        + (row - in_panel) * a.row_stride
                        + in_panel * WORD_BYTES,
                        a_row_stride=a_row_stride,
                        a_step=a_step,
                        b=panel,
                        b_step=b_step,
                        steps=steps,
                        out=target,
                        out_stride=target_stride,
                        addend=source,
                        addend_stride=source_stride,
                        factor=ONE,
                        floor=floor,
                        a_scales=a.scales + (block * a_rows + row) * WORD_BYTES,
                        b_scales=b + (block * b_rows + column) * WORD_BYTES,
                        ahead=ahead,
                        ahead_step=ahead_step,
                    )
                    _call(place_in_table(kind, height, (width + LANES - 1) // LANES), tile)
                    if target == edge:
                        _copy_rows(target, target_stride, (height, width), own_target, out_stride)
                    row, ahead = row + height, ahead + steps * ahead_step


@routine
def multiply_small(
    a: Matrix, transpose_a: bool, b: Matrix, shape: tuple[int, int, int], factor: float, out: Matrix
) -> None:
    """out[M, N] = factor * a[M, K] b[K, N] in float32, with nothing packed. N is a multiple of LANES."""
    M, N, K = shape
    a_row_stride, a_step = (1, a.stride) if transpose_a else (a.stride, 1)
    for column in range(0, N, PANEL):
        row = 0
        while row < M:
            height = _height(M - row, TILE_ROWS[0])
            tile = Tile(
                a=address_of(a.values + row * a_row_stride),
                a_row_stride=a_row_stride * WORD_BYTES,
                a_step=a_step * WORD_BYTES,
                b=address_of(b.values + column),
                b_step=b.stride * WORD_BYTES,
                steps=K,
                out=address_of(out.values + (row * out.stride + column)),
                out_stride=out.stride * WORD_BYTES,
                addend=0,
                addend_stride=0,
                factor=bits_of_float(factor),
                floor=NO_FLOOR,
                a_scales=0,
                b_scales=0,
                ahead=address_of(b.values),
                ahead_step=0,
            )
            _call(place_in_table(Kind.FP32.value, height, min(PANEL, N - column) // LANES), tile)
            row += height


@inline
def _height(rows_left: int, most_rows: int) -> int:
    """The last two tiles share their rows evenly, as a low tile is slow."""
    return rows_left if rows_left <= most_rows else min(most_rows, (rows_left + 1) >> 1)


@routine
def _copy_rows(
    source: int, source_stride: int, shape: tuple[int, int], target: int, target_stride: int
) -> None:
    for row in range(shape[0]):
        copy(floats_at(source + row * source_stride), shape[1], floats_at(target + row * target_stride))


@instruction(types.none)
def _call(builder: Any, place: Any, tile: Any) -> None:
    fields = cgutils.alloca_once_value(builder, tile)
    table = builder.module.globals.get(TABLE) or ir.GlobalVariable(
        builder.module, ir.ArrayType(I64, 0), TABLE
    )
    signature = ir.FunctionType(ir.VoidType(), [fields.type])
    address = builder.load(builder.gep(table, [I32(0), place]))
    builder.call(builder.inttoptr(address, signature.as_pointer()), [fields])
