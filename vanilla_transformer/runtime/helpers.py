"""Threads that help with one sentence, by sharing each of its matrix products."""

import functools
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vanilla_transformer.runtime.machine_code import Kernels
from vanilla_transformer.runtime.records import BOARD_SIZE


def available_threads() -> int:
    """As many as torch uses, or would."""
    if (get_num_threads := getattr(sys.modules.get("torch"), "get_num_threads", None)) is not None:
        return get_num_threads()
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() and int(wanted) else _cores()


@functools.cache
def _cores() -> int:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class Helpers:
    """A helper watches the board from inside the kernel, as waking a thread takes as long as a small step.

    It leaves when no job has come for about a millisecond, and is called back for the next one.
    """

    def __init__(self) -> None:
        self.board = np.zeros(BOARD_SIZE, np.int64)
        self.address = self.board.ctypes.data
        self.in_use = threading.Lock()
        self.pool = ThreadPoolExecutor(os.cpu_count(), "translation helper")
        self.watching: dict[int, Future] = {}

    def run(self, kernels: Kernels, job: int, threads: int) -> bool:
        """Returns False, having done nothing, if the helpers are busy with another caller's job."""
        if not self.in_use.acquire(blocking=False):
            return False
        try:
            for thread in range(1, threads):
                if thread not in self.watching or self.watching[thread].done():
                    self.watching[thread] = self.pool.submit(kernels.run, 0, self.address, thread)
            kernels.run(job, self.address, 0)
        finally:
            self.in_use.release()
        return True


helpers = Helpers()

if hasattr(os, "register_at_fork"):  # threads do not follow a fork
    os.register_at_fork(after_in_child=helpers.__init__)  # type: ignore[misc]
