"""Compares a processor's tiles with the portable one, before they are trusted with a model."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from vanilla_transformer.runtime import native
from vanilla_transformer.runtime.products.packed import WORD_BYTES, Kind, value_bytes
from vanilla_transformer.runtime.products.processors import PORTABLE, Processor
from vanilla_transformer.runtime.products.tile import Size, tile_name, tile_sizes, tiles_module
from vanilla_transformer.runtime.products.tile_table import MOST_ROWS, Tile
from vanilla_transformer.runtime.records import float_bits

STEPS = 8


def machine_for(processor: Processor, triple: str, name: str, features: str = "") -> Any:
    if "vpdpwssd" in processor.dots.values() and not processor.is_emulated:
        features += ",+fast-dpwssd"  # or LLVM splits it in two, to shorten a wait that a tile does not have
    return native.target_machine(triple, name, features.lstrip(","))


def compiled(processor: Processor, sizes: list[Size]) -> bytes:
    machine = machine_for(processor, *native.host())
    return machine.emit_object(native.optimized(tiles_module(processor, sizes), machine))


class Trial:
    """Seeded operands for one kind. They are whole numbers, so that every right answer is the same."""

    def __init__(self, processor: Processor, kind: Kind) -> None:
        random, columns = np.random.default_rng(kind), processor.panel
        self.b_word_bytes = value_bytes(kind) if kind == Kind.BF16_WEIGHTS else WORD_BYTES
        per_word = self.b_word_bytes // value_bytes(kind)
        a: np.ndarray = random.integers(-127, 128, (MOST_ROWS, STEPS * per_word))
        largest = 64 if processor.adds_byte_pairs_in_16_bits else 127
        b: np.ndarray = random.integers(-largest, largest + 1, (1 + STEPS, columns * per_word))
        if kind == Kind.INT8:
            a, b = (a + processor.byte_offset).astype(np.uint8), b.astype(np.int8)
            b[0] = random.integers(-999, 999, columns, np.int32).view(np.int8)  # the corrections
        elif kind == Kind.INT16:
            a, b = a.astype(np.int16) * 9, b.astype(np.int16) * 9
        else:
            a, b = a.astype(np.float32), b.astype(np.float32)
            a = _upper_halves(a) if kind == Kind.BF16 else a
            b = b if kind == Kind.FP32 else _upper_halves(b)
        self.arrays: dict[str, np.ndarray] = {
            "a": a,
            "b": b,
            "out": np.zeros((MOST_ROWS, columns), np.float32),
            "addend": random.integers(-99, 99, (MOST_ROWS, columns)).astype(np.float32),
            "a_scales": 2 ** random.integers(0, 3, MOST_ROWS).astype(np.float32),
            "b_scales": 2 ** random.integers(0, 3, columns).astype(np.float32),
        }

    def tile(self, address_of: Callable[[np.ndarray], int], row: int = 0, column: int = 0) -> Tile:
        """The one whose corner is at this row and column."""
        at = {name: address_of(array) for name, array in self.arrays.items()}
        a_stride, b_step, stride = (self.arrays[name].strides[0] for name in ("a", "b", "out"))
        corner = row * stride + column * WORD_BYTES
        return Tile(
            a=at["a"] + row * a_stride,
            a_row_stride=a_stride,
            a_step=WORD_BYTES,
            b=at["b"] + column * self.b_word_bytes,
            b_step=b_step,
            steps=STEPS,
            out=at["out"] + corner,
            out_stride=stride,
            addend=at["addend"] + corner,
            addend_stride=stride,
            factor=float_bits(2),
            floor=float_bits(-50_000),
            a_scales=at["a_scales"] + row * WORD_BYTES,
            b_scales=at["b_scales"] + column * WORD_BYTES,
            ahead=0,
            ahead_step=0,
        )

    def result(self, engine: Any, size: Size, corners: list[tuple[int, int]]) -> np.ndarray:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(tile_name(*size)))
        self.arrays["out"].fill(0)
        for corner in corners:
            fields = np.array(self.tile(lambda array: array.ctypes.data, *corner), np.int64)
            function(fields.ctypes.data)
        return self.arrays["out"].copy()


def expected_results(processor: Processor) -> dict[Size, tuple[Trial, np.ndarray]]:
    """What each of its tiles should write, as the portable record's smallest tile computes it."""
    sizes = list(tile_sizes(processor))
    smallest = [size for size in sizes if size[1:] == (1, 1)]
    portable = native.loaded(compiled(PORTABLE._replace(byte_offset=processor.byte_offset), smallest))
    corners = list(itertools.product(range(MOST_ROWS), range(0, processor.panel, PORTABLE.lanes)))
    trials = {size[0]: Trial(processor, size[0]) for size in smallest}
    whole = {kind: trial.result(portable, (kind, 1, 1), corners) for kind, trial in trials.items()}
    expected = {}
    for kind, rows, vectors in sizes:
        part = whole[kind].copy()
        part[rows:] = part[:, vectors * processor.lanes :] = 0
        expected[kind, rows, vectors] = trials[kind], part
    return expected


def fault_of(processor: Processor, code: bytes) -> str | None:
    engine = native.loaded(code)
    for size, (trial, expected) in expected_results(processor).items():
        if not np.array_equal(trial.result(engine, size, [(0, 0)]), expected):
            return f"their {size[0].name} product differs from the portable one"
    return None


def _upper_halves(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)
