"""Memory for training on a CPU, arranged so that what one step frees serves the next."""

import contextlib
import ctypes
import math
import mmap
import platform
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, MADV_HUGEPAGE = -1, -3, -4, 14  # from glibc's headers
# Where glibc's own tuning, which any mallopt call switches off, ends up in a process that uses large blocks.
USUAL_SETTINGS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
HUGE_PAGE_RESERVE = 4 * 2**30  # of addresses only: a page costs memory once it is written
CACHE_LINE = 16  # float32 values
SMALLEST_PLAIN_BLOCK = 2**19  # values; torch hands out smaller ones faster, and their holes fill up


def empty(*shape: int) -> Tensor:
    """`torch.empty` in float32. Torch asks glibc for aligned blocks, and a freed one is then too small to
    serve the same request again: on base, a third of the heap ends up as holes. NumPy asks for plain ones.
    """
    size = math.prod(shape)
    if size < SMALLEST_PLAIN_BLOCK:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(size + CACHE_LINE, np.float32)
    start = -block.ctypes.data // block.itemsize % CACHE_LINE
    return torch.from_numpy(block[start : start + size].reshape(shape))


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands it back to the system, and faulting it in again costs tiny an eighth of each step.
    This keeps it, in huge pages, for the whole process until the end of the block.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(HUGE_PAGE_RESERVE)
    if reserve := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(reserve - reserve % mmap.PAGESIZE), size, MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(reserve))
    try:
        yield
    finally:
        for setting, value in USUAL_SETTINGS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
