"""Memory that starts on a cache line, so that no vector lies across two of them."""

import numpy as np

CACHE_LINE = 64  # bytes


def aligned_bytes(size: int) -> np.ndarray:
    """NumPy asks the system for huge pages when a block is large."""
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]
