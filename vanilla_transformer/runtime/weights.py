"""The arrays that instructions read. They lie in one block, whose size is checked before a kernel gets it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vanilla_transformer.runtime.alignment import CACHE_LINE
from vanilla_transformer.runtime.products.packed import WORD_BYTES, Kind, packed_bytes
from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.runtime.records import Bounds


class Need(NamedTuple):
    """An array as the instructions expect it."""

    name: str  # of the model's parameter or constant
    shape: tuple[int, ...]  # which has this shape
    kind: Kind | None = None  # a matrix is packed in panels, and anything else is plain float32
    is_bounds: bool = False  # not the matrix, but the `Bounds` of its rounding from this kind to int8

    @property
    def size(self) -> int:
        """In bytes."""
        if self.kind is None or self.is_bounds:
            return WORD_BYTES * (len(Bounds._fields) if self.is_bounds else math.prod(self.shape))
        return packed_bytes(self.kind, *self.shape)


def block_size(needs: Sequence[Need]) -> int:
    return sum(need.size + -need.size % CACHE_LINE for need in needs)


def arrays_in(block: np.ndarray, needs: Sequence[Need]) -> list[np.ndarray]:
    """The bytes of each, in the order of their use."""
    if block.dtype != np.uint8 or block.shape != (block_size(needs),) or not block.flags.c_contiguous:
        raise Unsupported("its packed weights do not fit its program")
    arrays: list[np.ndarray] = []
    offset = 0
    for need in needs:
        arrays.append(block[offset : offset + need.size])
        offset += block_size([need])
    return arrays
