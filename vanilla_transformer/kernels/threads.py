"""Runs a parallel kernel on as many threads as torch is set to use."""

import os
import threading
from typing import Any

import numba
import torch

_torch_threads = torch.get_num_threads()
_MOST_THREADS = numba.get_num_threads()  # starts Numba's pool, which resets OpenMP's thread count
torch.set_num_threads(_torch_threads)
_PROCESS = os.getpid()
_pool = threading.Lock()  # not every one of Numba's pools may be entered twice


def available_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def pool_is_free() -> bool:
    """False while another thread has it, and in a forked process, which OpenMP's threads do not follow."""
    return not _pool.locked() and os.getpid() == _PROCESS


def launch(kernel: Any, *arguments: Any) -> Any:
    """Call `kernel(threads, *arguments)`."""
    threads = available_threads()
    with _pool:
        numba.set_num_threads(threads)
        return kernel(threads, *arguments)


def addresses(*tensors: torch.Tensor) -> tuple[int, ...]:
    """The caller keeps the tensors alive while a kernel uses these."""
    assert all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
    return tuple(tensor.data_ptr() for tensor in tensors)
