"""Memory for training on a CPU, arranged so that what one step frees serves the next."""

import contextlib
import ctypes
import itertools
import math
import mmap
import platform
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vanilla_transformer.runtime.alignment import CACHE_LINE, aligned_bytes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, MADV_HUGEPAGE = -1, -3, -4, 14  # from glibc's headers
# glibc tunes these by itself until the first call of mallopt, and cannot be told to resume. So they are put
# back to the values that its tuning reaches in a process that uses large blocks.
USUAL_SETTINGS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
HUGE_PAGE_RESERVE = 4 * 2**30  # bytes of address space; a page costs memory only once it is written
SMALLEST_PLAIN_BLOCK = 2**19  # values; torch hands out smaller ones faster, and their holes fill up

_scratch = threading.local()


def empty(*shape: int) -> Tensor:
    """Like `torch.empty` in float32, but a large tensor's memory comes from NumPy.

    Torch asks glibc for aligned blocks. To align one, glibc looks for a slightly larger free block, so a
    freed one cannot serve the same request again: on the base model, a third of the heap ends up as holes.
    NumPy asks for plain blocks, which can.
    """
    size = math.prod(shape)
    if size < SMALLEST_PLAIN_BLOCK:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(aligned_bytes(size * torch.float32.itemsize).view(np.float32).reshape(shape))


def scratch(*sizes: int) -> list[int]:
    """The addresses of blocks with this many bytes each. They last until this thread asks again.

    Every layer uses the same memory, which thus tends to be in the cache.
    """
    starts = list(itertools.accumulate((size + -size % CACHE_LINE for size in sizes), initial=0))
    if starts[-1] > getattr(_scratch, "size", -1):
        _scratch.block = aligned_bytes(starts[-1] + starts[-1] // 4)
        _scratch.size, _scratch.address = len(_scratch.block), _scratch.block.ctypes.data
    return [_scratch.address + start for start in starts[:-1]]


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Until the end of the block, the whole process keeps the memory that it frees, in huge pages.

    glibc would hand it back to the system, and faulting it in again takes an eighth of each step of the
    tiny model. With another C library this does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # never shrink the heap
    libc.mallopt(M_MMAP_MAX, 0)  # take even large blocks from the heap
    # Grow the heap once and mark the new stretch for huge pages. Later blocks are cut from it.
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
