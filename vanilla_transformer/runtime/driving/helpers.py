"""Threads that help with one sentence, by sharing each of its matrix products."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from vanilla_transformer.runtime.machine_code import kernels
from vanilla_transformer.runtime.records import BOARD_SIZE, Command

SEARCHES_BETWEEN_TRIALS = 32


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
        self.present: set[int] = set()
        self.coming_or_going = threading.Lock()

    @contextmanager
    def called(self, threads: int) -> Iterator[int]:
        """Gives the board's address, or 0 if there are no helpers or another caller has them."""
        if threads == 1 or not self.in_use.acquire(blocking=False):
            yield 0
            return
        try:
            with self.coming_or_going:
                for thread in set(range(1, threads)) - self.present:
                    self.pool.submit(self._help, thread)
                    self.present.add(thread)
            yield self.address
        finally:
            self.in_use.release()

    def _help(self, thread: int) -> None:
        """A caller that has come while this one was leaving counts on it, for a whole search."""
        while True:
            kernels().enter(Command.HELP, self.address, thread)
            with self.coming_or_going:
                if not self.in_use.locked():
                    self.present.remove(thread)
                    return


helpers = Helpers()

if hasattr(os, "register_at_fork"):  # threads do not follow a fork
    os.register_at_fork(after_in_child=helpers.__init__)  # type: ignore[misc]


class Sharing:
    """Whether threads should share the products of a small search, by how long a step has taken each way.

    On a small model, sharing gains a fifth if two cores have a cache in common, and can halve the speed if
    not. Only trying tells, and a virtual machine's cores move. The results are the same either way.
    """

    def __init__(self) -> None:
        self.seconds = {True: 0.0, False: 0.0}
        self.searches = 0

    def is_next(self) -> bool:
        self.searches += 1
        is_quicker = self.seconds[True] <= self.seconds[False]
        return is_quicker != (self.searches % SEARCHES_BETWEEN_TRIALS < 2)  # the first finds the caches cold

    def note(self, was_shared: bool, seconds: float) -> None:
        before = self.seconds[was_shared]
        # A search can be held up by chance, but not sped up.
        self.seconds[was_shared] = min(seconds, 1.25 * before) if before else seconds
