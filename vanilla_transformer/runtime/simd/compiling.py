"""The kinds of compiled function."""

from collections.abc import Callable
from typing import Any

import numba

from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.store import KERNEL_SOURCES, source_digest

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """Called from Python in training, and kept in Numba's cache."""
    # That cache notices changes to a kernel's own file only. With a digest of all their sources in the
    # kernel's name, a change to any routine that it calls compiles it again too.
    digest = source_digest(*KERNEL_SOURCES, "runtime/training_kernels/*")
    function.__qualname__ += f"_{digest[:8]}_{processor().name.replace('-', '_')}"
    try:
        return numba.njit(function, parallel=True, nogil=True, cache=True, **OPTIONS)
    except RuntimeError:  # nowhere to write a cache
        return numba.njit(function, parallel=True, nogil=True, **OPTIONS)


def routine(function: Callable[..., Any]) -> Any:
    """Called by kernels only, and compiled as part of them."""
    # Unless told, Numba would inline it wherever its first caller is inlined.
    return numba.njit(function, no_cpython_wrapper=True, forceinline=False, **OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """A routine whose code is copied into each caller, so that its vectors stay in registers."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, **OPTIONS)
