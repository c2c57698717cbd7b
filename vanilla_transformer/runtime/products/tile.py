"""Generates the tiles of a processor: a function for each kind, number of rows and number of vectors.

A sum is taken in the same order in a tile of any size, so a row's result does not depend on its batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from vanilla_transformer.runtime.alignment import CACHE_LINE
from vanilla_transformer.runtime.products.dots import add_dots
from vanilla_transformer.runtime.products.packed import WORD_BYTES, Kind, reads_floats, value_bytes
from vanilla_transformer.runtime.products.processors import Processor
from vanilla_transformer.runtime.products.tile_table import Tile
from vanilla_transformer.runtime.simd.llvm_ir import (
    F32,
    I8,
    I32,
    I64,
    ask_for,
    larger,
    read,
    read_bfloats,
    repeated,
    write,
)

Size = tuple[Kind, int, int]  # with the rows and the vectors


def tile_sizes(processor: Processor) -> Iterator[Size]:
    for kind in map(processor.kind_for, ("fp32", "bf16", "int16", "int8")):
        rows, vectors = range(1, processor.rows(kind) + 1), range(1, processor.tile_vectors + 1)
        yield from itertools.product([kind], rows, vectors)


def tile_name(kind: Kind, rows: int, vectors: int) -> str:
    return f"tile_{kind.name}_{rows}x{vectors}"


def tiles_module(processor: Processor, sizes: list[Size]) -> Any:
    """Each function takes the address of a `Tile`."""
    module = ir.Module()
    fields = ir.ArrayType(I64, len(Tile._fields))
    for size in sizes:
        function = ir.Function(
            module, ir.FunctionType(ir.VoidType(), [fields.as_pointer()]), tile_name(*size)
        )
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        _TileWriter(builder, function.args[0], processor, size).write()
        builder.ret_void()
    return module


class _TileWriter:
    def __init__(self, builder: Any, arguments: Any, processor: Processor, size: Size) -> None:
        self.builder, self.arguments, self.processor = builder, arguments, processor
        self.kind, self.rows, self.vectors = size
        self.lanes, self.in_integers = processor.lanes, self.kind >= Kind.INT16
        self.floats, self.words = ir.VectorType(F32, self.lanes), ir.VectorType(I32, self.lanes)
        self.places = list(itertools.product(range(self.rows), range(self.vectors)))

    def write(self) -> None:
        builder, tile = self.builder, self.fields()
        zero = (self.words if self.in_integers else self.floats)(None)
        first, b = [zero] * self.vectors, tile.b
        if self.kind == Kind.INT8:
            first, b = self.row_of_b(b), builder.add(b, tile.b_step)  # the corrections of packed.py
        sums = {(row, v): cgutils.alloca_once_value(builder, first[v]) for row, v in self.places}
        for row, offset in itertools.product(range(self.rows), self.lines(WORD_BYTES)):
            ask_for(builder, self.at(tile.out, (I64(row), tile.out_stride), offset=offset))

        # Full tiles come in numbers, and share the fetching. A lower one is often alone.
        is_full = self.rows == self.processor.rows(self.kind)
        a_rows = [builder.add(tile.a, builder.mul(I64(row), tile.a_row_stride)) for row in range(self.rows)]
        # If LLVM saw how the rows are related, it would move a pointer for each in the place of one index.
        a_rows = list(map(self.hidden, a_rows))
        with cgutils.for_range(builder, tile.steps) as loop:
            for offset in [0] if is_full else self.lines(self.b_word_bytes):
                ask_for(builder, self.at(tile.ahead, (loop.index, tile.ahead_step), offset=offset))
            right = self.row_of_b(builder.add(b, builder.mul(loop.index, tile.b_step)))
            for row, address in enumerate(a_rows):
                word = read(builder, self.at(address, (loop.index, tile.a_step)), right[0].type.element)
                left = repeated(builder, word, self.lanes)
                for v in range(self.vectors):
                    total = add_dots(
                        builder, self.processor, self.kind, builder.load(sums[row, v]), left, right[v]
                    )
                    builder.store(total, sums[row, v])
        self.finish({place: builder.load(total) for place, total in sums.items()})

    def finish(self, sums: dict[tuple[int, int], Any]) -> None:
        builder, tile = self.builder, self.fields()  # read again, so that they hold no register in the loop
        factor, floor = (
            repeated(builder, builder.bitcast(builder.trunc(bits, I32), F32), self.lanes)
            for bits in (tile.factor, tile.floor)
        )
        has_addend = builder.icmp_unsigned("!=", tile.addend, I64(0))
        with builder.if_else(has_addend) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    for (row, v), total in sums.items():
                        offset = v * self.lanes * WORD_BYTES
                        value = self.scaled(total, tile, row, offset) if self.in_integers else None
                        value = value or builder.fmul(total, factor)
                        if adds:
                            addend = self.at(tile.addend, (I64(row), tile.addend_stride), offset=offset)
                            value = builder.fadd(value, read(builder, addend, self.floats))
                        out = self.at(tile.out, (I64(row), tile.out_stride), offset=offset)
                        write(builder, out, larger(builder, value, floor))

    def scaled(self, total: Any, tile: Tile, row: int, offset: int) -> Any:
        builder = self.builder
        row_scale = read(builder, self.at(tile.a_scales, offset=row * WORD_BYTES), F32)
        value = builder.fmul(builder.sitofp(total, self.floats), repeated(builder, row_scale, self.lanes))
        return builder.fmul(value, read(builder, self.at(tile.b_scales, offset=offset), self.floats))

    def row_of_b(self, address: Any) -> list[Any]:
        pointers = [self.at(address, offset=v * self.lanes * self.b_word_bytes) for v in range(self.vectors)]
        if self.kind == Kind.BF16_WEIGHTS:
            return [read_bfloats(self.builder, pointer, self.lanes) for pointer in pointers]
        kind = self.floats if self.kind == Kind.FP32 else self.words
        return [read(self.builder, pointer, kind) for pointer in pointers]

    @property
    def b_word_bytes(self) -> int:
        return value_bytes(self.kind) if reads_floats(self.kind) else WORD_BYTES

    def lines(self, word_bytes: int) -> range:
        """The offsets of the cache lines in a row of the tile."""
        return range(0, self.vectors * self.lanes * word_bytes, CACHE_LINE)

    def hidden(self, value: Any) -> Any:
        """The same value, by way of an instruction that LLVM does not see through."""
        return self.builder.load_atomic(cgutils.alloca_once_value(self.builder, value), "acquire", 8)

    def fields(self) -> Tile:
        places = (self.builder.gep(self.arguments, [I32(0), I32(n)]) for n in range(len(Tile._fields)))
        return Tile._make(map(self.builder.load, places))

    def at(self, address: Any, *moves: tuple[Any, Any], offset: int = 0) -> Any:
        """A pointer to the address, moved by each count times its stride."""
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        for count, stride in moves:
            pointer = self.builder.gep(pointer, [self.builder.mul(count, stride)])
        return self.builder.gep(pointer, [I64(offset)])
