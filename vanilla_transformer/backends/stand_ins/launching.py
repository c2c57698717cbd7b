"""Runs a training kernel on as many threads as torch is set to use. Numba is imported on first use."""

import functools
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from vanilla_transformer.runtime.machine_code import announce_compilation

SMALLEST_KERNEL_INPUT = 8192  # values; less would not repay loading the kernels

_pool = threading.Lock()  # not every one of Numba's pools may be entered twice
_pool_process: int | None = None  # the one that started it
_asked = threading.local()  # how many threads this one has asked Numba for, as asking is slow


def suits_the_kernels(*rows: Any) -> bool:
    """False too in a process that was forked after the pool started, as its threads do not follow."""
    return (
        all(type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) for x in rows)
        and rows[0].numel() >= SMALLEST_KERNEL_INPUT
        and _pool_process in (None, os.getpid())
    )


def available_threads() -> int:
    return min(torch.get_num_threads(), _most_threads())


@functools.cache
def _most_threads() -> int:
    import numba

    return numba.config.NUMBA_NUM_THREADS


def launch(kernel: Any, *arguments: Any) -> Any:
    """Call `kernel(threads, *arguments)`."""
    global _pool_process
    threads = available_threads()
    with _pool:
        if getattr(_asked, "threads", None) != threads:
            import numba

            torch_threads = torch.get_num_threads()
            numba.set_num_threads(threads)
            _asked.threads, _pool_process = threads, _pool_process or os.getpid()
            # Starting the pool resets OpenMP's count, which torch shares.
            torch.set_num_threads(torch_threads)
        if not kernel.overloads:
            return _first_call(kernel, threads, *arguments)
        # A kernel gets the same types each time, and working them out takes longer than a small one runs.
        return next(iter(kernel.overloads.values())).entry_point(threads, *arguments)


def _first_call(kernel: Any, *arguments: Any) -> Any:
    """Numba would run whatever is in its cache, damaged or not. So a digest is kept beside its files."""
    from numba.core import event

    class Notice(event.Listener):
        def on_start(self, _: Any) -> None:
            announce_compilation("training")

        def on_end(self, _: Any) -> None:
            pass

    seal = Path(kernel.stats.cache_path or "", f"{kernel.py_func.__qualname__}.digest")

    def files() -> list[Path]:
        return sorted(seal.parent.glob(f"*.{seal.stem}-*.nb[ic]")) if kernel.stats.cache_path else []

    def digest() -> bytes:
        return xxhash.xxh3_128_digest(b"".join(file.read_bytes() for file in files()))

    is_whole = False
    with suppress(OSError):
        is_whole = bool(files()) and seal.read_bytes() == digest()
    if not is_whole:
        for file in files():
            file.unlink(missing_ok=True)
    with event.install_listener("numba:compile", Notice()):
        result = kernel(*arguments)
    if kernel.stats.cache_misses and kernel.stats.cache_path:
        with suppress(OSError):
            seal.write_bytes(digest())
    return result


def addresses(*tensors: Tensor) -> tuple[int, ...]:
    """The caller keeps the tensors alive while a kernel uses these."""
    if not all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("The kernels take contiguous tensors on the CPU.")
    return tuple(tensor.data_ptr() for tensor in tensors)
