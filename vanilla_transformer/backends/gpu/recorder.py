"""Records work as a CUDA graph and replays it, as launching a small kernel takes longer than running it."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_recording = threading.Lock()  # torch allows one at a time in a process


class Recorder:
    """Its recordings share their working memory, so they must run one at a time.

    Work may depend only on its key and on tensors that stay where they are.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None
        self._pool: Any = None
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def has(self, key: Hashable) -> bool:
        return key in self._recordings

    def run[Result](self, key: Hashable, work: Callable[[], Result]) -> Result:
        """The first time it is simply done, which compiles its kernels. Replays return the same tensors."""
        if key not in self._seen or self.device.type != "cuda":
            self._seen.add(key)
            return work()
        if key not in self._recordings:
            self._recordings[key] = self._record(work)
        graph, result = self._recordings[key]
        graph.replay()
        return result

    def _record(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        if not self._recordings:
            torch.cuda.empty_cache()  # nothing else frees the memory of recorders that are gone
            self._stream, self._pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _undisturbed(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        return graph, result


@contextmanager
def _undisturbed() -> Iterator[None]:
    with _recording:
        was_collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would break the new one
        torch.cuda.current_blas_handle()  # a thread cannot make one while it records
        # As torch's compiler does. cuBLAS then takes its workspace from the recording's own memory.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_collecting:
                gc.enable()
