"""The arrays that instructions read, and the one place where they are checked before a kernel gets them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.runtime.records import Layout
from vanilla_transformer.runtime.sizes import CACHE_LINE, PANEL, stored_shape


class Need(NamedTuple):
    """An array as the instructions expect it."""

    name: str  # of the model's parameter or constant
    plain_shape: tuple[int, ...]  # which has this shape
    layout: Layout = Layout.IN_PLACE
    is_scales: bool = False  # in int8, a matrix is two arrays: its values, then their scales

    @property
    def dtype(self) -> type:
        types = {Layout.BF16: np.uint16, Layout.INT8: np.int32}
        return np.float32 if self.is_scales else types.get(self.layout, np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout in (Layout.IN_PLACE, Layout.BF16):
            return self.plain_shape
        blocks, rows, depth = stored_shape(*self.plain_shape)
        if self.layout == Layout.PANELS:
            return rows // PANEL, self.plain_shape[1], PANEL
        return (blocks, rows) if self.is_scales else (blocks, rows // PANEL, 1 + depth // 4, PANEL)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def aligned_bytes(size: int) -> np.ndarray:
    """Starts on a cache line. NumPy asks the system for huge pages when a block is large."""
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]


def block_size(needs: Sequence[Need]) -> int:
    return sum(need.size + -need.size % CACHE_LINE for need in needs)


def arrays_in(block: np.ndarray, needs: Sequence[Need]) -> list[np.ndarray]:
    """Packed weights lie in one block, in the order of their use."""
    if block.dtype != np.uint8 or block.shape != (block_size(needs),):
        raise Unsupported("its packed weights do not fit its program")
    arrays: list[np.ndarray] = []
    offset = 0
    for need in needs:
        arrays.append(block[offset : offset + need.size].view(need.dtype).reshape(need.shape))
        offset += block_size([need])
    return arrays


def checked_addresses(arrays: Sequence[np.ndarray], needs: Sequence[Need]) -> list[int]:
    """The caller keeps the arrays alive."""
    for array, need in zip(arrays, needs, strict=True):
        if array.shape != need.shape or array.dtype != need.dtype or not array.flags.c_contiguous:
            raise Unsupported(f"its {need.name} is not a contiguous {need.dtype.__name__} {list(need.shape)}")
    return [array.ctypes.data for array in arrays]
