"""Searching and scoring on the kernels, with the sentences shared among threads."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from vanilla_transformer.model.decoding import (
    TOKENS_PER_ROW,
    Choice,
    Decoding,
    ModelFacts,
    Result,
    Sentences,
    batches_by_length,
)
from vanilla_transformer.model.recording import Record
from vanilla_transformer.model.search import Hypothesis, SearchOptions, Steps
from vanilla_transformer.runtime.alignment import aligned_bytes
from vanilla_transformer.runtime.driving import kernel_search
from vanilla_transformer.runtime.driving.helpers import Sharing, available_threads
from vanilla_transformer.runtime.driving.kernel_search import KernelSearch
from vanilla_transformer.runtime.driving.kernel_steps import KernelSteps
from vanilla_transformer.runtime.driving.workspace import Workspace
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import Program
from vanilla_transformer.runtime.weights import arrays_in

WEIGHTS_IN_CACHE = 8_000_000  # more come from memory at each step, so threads do better to share each product
ROWS_FOR_A_WORKER = {False: 4, True: 16}  # at least, by whether the model has more weights than that
LONG_SENTENCE = 128  # tokens; from here on, attention gives threads enough to share in any model
LARGEST_KEPT_WORKSPACE = 2**25  # bytes, of which a short sentence touches few
SENTENCES_IN_A_QUEUE = 4096  # bounds the memory that is set aside for their translations


class KernelDecoding(Decoding):
    """On a packed copy of the weights, in one block that can be saved.

    With many sentences, each thread takes its own. With few, the threads share every product.
    A sentence that outgrows the program raises `TooLong`.
    """

    def __init__(self, code: Code, block: np.ndarray, facts: ModelFacts) -> None:
        self.code, self.block, self.facts = code, block, facts
        self.choice = Choice("kernels", "they have every operation that the model's code uses")
        self._addresses = [array.ctypes.data for array in arrays_in(block, code.needs)]
        self._idle: list[Workspace] = []
        self._sharing: dict[tuple, Sharing] = defaultdict(Sharing)
        # Few rows keep their keys and values in the cache. Many repay reading a large model's weights.
        self.rows_in_batch = 12 * min(16, math.ceil(math.sqrt(code.step_weights) / 750))

    def __reduce__(self) -> tuple:
        return _unpickled, (self.code.program, self.code.precision, processor().name, self.block, self.facts)

    def workers(self) -> int:
        return available_threads()

    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        threads, unfinished = self.workers(), set(range(len(batches)))

        def run(number: int) -> Result:
            with self._workspace() as workspace:
                own = [sources[index] for index in batches[number]]
                steps = KernelSteps(workspace, own, lambda: threads if len(unfinished) == 1 else 1)
                result = work(steps, batches[number])
            unfinished.remove(number)
            return result

        if threads == 1 or len(batches) <= 1:
            return list(map(run, range(len(batches))))
        pool = ThreadPoolExecutor(threads)
        try:
            return list(pool.map(run, range(len(batches))))
        finally:
            pool.shutdown(cancel_futures=True)

    def search_each(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None,
        prefixes: Sentences | None,
        seeds: Sequence[int] | None,
        with_scores: bool,
    ) -> list[list[Hypothesis]]:
        if not kernel_search.covers(options, prefixes):
            return super().search_each(sources, options, batch_size, prefixes, seeds, with_scores)
        results: list = [None] * len(sources)
        for queue in batches_by_length(sources, lambda _: SENTENCES_IN_A_QUEUE):
            own_seeds = seeds and [seeds[index] for index in queue]
            search = KernelSearch(
                self.code, [sources[index] for index in queue], options, own_seeds, with_scores
            )
            self._share_out(search, len(queue), options.num_beams, batch_size)
            for index, found in zip(queue, search.results(), strict=True):
                results[index] = found
        return results

    def search_with_scores(
        self, sources: Sentences, options: SearchOptions, prefixes: Sentences, record: Record
    ) -> list[list[Hypothesis]] | None:
        if not (sources and kernel_search.covers(options, prefixes)):
            return None
        search = KernelSearch(self.code, sources, options, None, True, record)
        self._share_out(search, len(sources), options.num_beams, None)
        return search.results()

    def _share_out(self, search: KernelSearch, sentences: int, beams: int, batch_size: int | None) -> None:
        threads, rows, is_large = self.workers(), sentences * beams, self.code.step_weights > WEIGHTS_IN_CACHE
        workers = max(1, min(threads, sentences, rows // ROWS_FOR_A_WORKER[is_large]))
        if is_large and workers < threads:
            workers = 1
        each, seats = math.ceil(sentences / workers), batch_size or max(1, self.rows_in_batch // beams)
        seats = math.ceil(each / math.ceil(each / seats))  # or one thread could be left with a last few

        def work(threads: int) -> int:
            try:
                with self._workspace() as workspace:
                    return search.work(workspace, seats, seats * TOKENS_PER_ROW, threads)
            except BaseException:
                search.is_cancelled = True
                raise

        if workers > 1:
            with ThreadPoolExecutor(workers - 1) as pool:
                others = [pool.submit(work, 1) for _ in range(workers - 1)]
                work(1)
            for other in others:
                other.result()
        elif is_large or threads == 1 or search.longest > LONG_SENTENCE:
            work(threads)
        else:
            sharing, start = self._sharing[seats, beams, search.wanted], time.perf_counter()
            is_shared = sharing.is_next()
            steps = work(threads if is_shared else 1)
            sharing.note(is_shared, (time.perf_counter() - start) / steps)

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.code, self._addresses)
        yield workspace
        if workspace.size <= LARGEST_KEPT_WORKSPACE:
            self._idle.append(workspace)


def _unpickled(
    program: Program, precision: str, packed_for: str, block: np.ndarray, facts: ModelFacts
) -> Any:
    """None on another kind of processor, which lays weights out in another way."""
    if packed_for != processor().name:
        return None
    aligned = aligned_bytes(len(block))
    aligned[:] = block
    return KernelDecoding(Code(program, precision), aligned, facts)
