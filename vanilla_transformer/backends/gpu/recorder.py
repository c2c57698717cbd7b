"""Records work as a CUDA graph and replays it, as launching a small kernel takes longer than running it."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

STREAMS = 32  # that torch hands out in turn

_recorders: weakref.WeakSet["Recorder"] = weakref.WeakSet()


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
            # cuBLAS keeps one workspace for each stream, which must last as long as these recordings.
            taken = [other._stream for other in _recorders]
            streams = [torch.cuda.Stream(self.device) for _ in range(STREAMS)]
            self._stream = next((stream for stream in streams if stream not in taken), streams[0])
            self._pool = torch.cuda.graph_pool_handle()
            _recorders.add(self)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_blas_handle()  # a thread cannot make one while it records
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        return graph, result
