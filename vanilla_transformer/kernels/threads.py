"""Runs a parallel kernel on as many threads as torch is set to use."""

import os
import threading
from typing import Any

import numba
import torch

_pool = threading.Lock()  # not every one of Numba's pools may be entered twice
_pool_process: int | None = None  # the one that started it


def available_threads() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def can_launch() -> bool:
    """False in a process that was forked after the pool started, as its threads do not follow."""
    return _pool_process in (None, os.getpid())


def pool_is_free() -> bool:
    return can_launch() and not _pool.locked()


def launch(kernel: Any, *arguments: Any) -> Any:
    """Call `kernel(threads, *arguments)`."""
    global _pool_process
    threads, torch_threads = available_threads(), torch.get_num_threads()
    with _pool:
        numba.set_num_threads(threads)
        if _pool_process is None:  # starting it has reset OpenMP's thread count, which torch shares
            _pool_process = os.getpid()
            torch.set_num_threads(torch_threads)
        return kernel(threads, *arguments)


def addresses(*tensors: torch.Tensor) -> tuple[int, ...]:
    """The caller keeps the tensors alive while a kernel uses these."""
    assert all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
    return tuple(tensor.data_ptr() for tensor in tensors)
