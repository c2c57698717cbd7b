"""Keeps the memory that one training step frees for the next."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
GIBIBYTE = 2**30


def keep_freed_memory() -> None:
    """glibc hands it back to the system, and faulting it in again costs tiny an eighth of each step.

    This lasts for the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2 * GIBIBYTE - 1)
        mallopt(M_MMAP_THRESHOLD, GIBIBYTE // 32)  # the most that it accepts
