"""Searching and scoring on the kernels, with the sentences shared among threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vanilla_transformer.model.decoding import Choice, Decoding, ModelFacts, Result, Sentences
from vanilla_transformer.model.search import Steps
from vanilla_transformer.runtime.helpers import available_threads
from vanilla_transformer.runtime.kernel_steps import KernelSteps
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.machine_code import kernels
from vanilla_transformer.runtime.program import Program
from vanilla_transformer.runtime.records import Layout
from vanilla_transformer.runtime.weights import aligned_bytes, arrays_in, checked_addresses


class KernelDecoding(Decoding):
    """Each thread takes batches of its own. On the last or only batch, threads share every product.

    A sentence that outgrows the program raises `TooLong`.
    """

    choice = Choice("kernels", "they have every operation that the model's code uses")

    def __init__(self, code: Code, arrays: Sequence[np.ndarray], facts: ModelFacts) -> None:
        self.code, self.arrays, self.facts = code, arrays, facts
        self.addresses = checked_addresses(arrays, code.needs)

    def __reduce__(self) -> tuple:
        return KernelDecoding, (self.code, self.arrays, self.facts)  # addresses hold for this object only

    def workers(self) -> int:
        return available_threads()

    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        compiled, threads, unfinished = kernels(), self.workers(), set(range(len(batches)))

        def run(number: int) -> Result:
            own = [sources[index] for index in batches[number]]
            steps = KernelSteps(
                compiled, self.code, self.addresses, own, threads, lambda: len(unfinished) == 1
            )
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


class PackedDecoding(KernelDecoding):
    """On a copy of the weights, in one block that can be saved."""

    def __init__(self, code: Code, block: np.ndarray, facts: ModelFacts) -> None:
        super().__init__(code, arrays_in(block, code.needs), facts)
        self.block = block

    def __reduce__(self) -> tuple:
        return _unpickled, (self.code.program, self.code.layout, self.block, self.facts)


def _unpickled(program: Program, layout: Layout, block: np.ndarray, facts: ModelFacts) -> PackedDecoding:
    aligned = aligned_bytes(len(block))
    aligned[:] = block
    return PackedDecoding(Code(program, layout), aligned, facts)
