"""The search's steps on the kernels, and the sharing of sentences among threads."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vanilla_transformer.kernels import interpreter, selection
from vanilla_transformer.kernels.integer_product import PANEL
from vanilla_transformer.kernels.recording import Recording, Register, Unsupported
from vanilla_transformer.kernels.rows import score_room
from vanilla_transformer.kernels.threads import available_threads, launch, pool_is_free
from vanilla_transformer.kernels.weights import MATRICES
from vanilla_transformer.model.decoding import Decoding, Result

WORTH_A_COPY = 32  # from this many hypotheses on, the faster product repays laying the weights out
NO_PAIRS = np.empty((0, 2), np.int64)


def record(model: Any, hypotheses: int) -> "KernelDecoding | None":
    """For one search, in float32."""
    try:
        return KernelDecoding(model, "fp32" if hypotheses >= WORTH_A_COPY else "in place")
    except Unsupported:
        return None


class KernelDecoding(Decoding):
    """Each thread takes batches of its own. On the last or only batch, threads share every product."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__(model)
        self.recording = Recording(model, MATRICES[precision])
        self._stacks = {
            "encoder": (model.model.encoder, self.recording.source_embedding),
            "decoder": (model.model.decoder, self.recording.target_embedding),
        }
        self._encodings = dict.fromkeys(
            ("encoder", "decoder"), np.empty((0, model.config.d_model), np.float32)
        )

    def workers(self) -> int:
        return available_threads()

    def run_batches(
        self,
        work: Callable[[Any, list[int]], Result],
        sources: Sequence[Sequence[int]],
        batches: list[list[int]],
    ) -> list[Result]:
        threads, unfinished = available_threads(), set(range(len(batches)))

        def run(number: int) -> Result:
            batch = batches[number]
            steps = KernelSteps(
                self, [sources[index] for index in batch], threads, lambda: len(unfinished) == 1
            )
            result = work(steps, batch)
            unfinished.remove(number)
            return result

        if threads == 1 or len(batches) == 1:
            return list(map(run, range(len(batches))))
        pool = ThreadPoolExecutor(threads)
        try:
            return list(pool.map(run, range(len(batches))))
        finally:
            pool.shutdown(cancel_futures=True)

    def embed(self, name: str, tokens: np.ndarray, positions: Any, length: int, out: np.ndarray) -> None:
        """`Stack.add_positions` for positions below `length`, in NumPy, which starts no threads."""
        stack, table = self._stacks[name]
        encodings = self._encodings[name]
        if len(encodings) < length:
            count = max(length, min(2 * length + 32, self.model.config.max_position_embeddings or 1 << 30))
            with torch.no_grad():
                encodings = self._encodings[name] = (
                    stack.embed_positions(torch.arange(count, device="cpu")).float().numpy()
                )
        np.multiply(table.rows(tokens), stack.embedding_scale, out=out)
        out += encodings[positions]


class KernelSteps:
    """Implements `search.Steps`.

    Keys and values are never moved. Each step's rows are appended to the past ones, and a hypothesis
    keeps the list of slots that its ancestors wrote.
    """

    def __init__(
        self,
        decoding: KernelDecoding,
        sources: Sequence[Sequence[int]],
        threads: int,
        is_alone: Callable[[], bool],
    ) -> None:
        self.is_alone = is_alone
        self.decoding, self.recording, self.threads = decoding, decoding.recording, threads
        self.addresses = np.zeros(len(self.recording.registers), np.int64)
        self.arrays: dict[Register, np.ndarray] = {}
        self.progress = np.zeros(2 * threads * interpreter.COUNTER_SPACING, np.int64)
        self.scratch = np.empty((threads, 0), np.float32)
        self.past, self.newest = (
            np.array([register.number for register in registers])
            for registers in (self.recording.lifetimes["past"], self.recording.newest)
        )
        self.past_row_bytes = np.array([4 * register.width for register in self.recording.newest])
        self.row_room = self.past_room = self.past_rows = self.rows = 0
        self.ancestry = np.empty((len(sources), 0), np.int32)  # [rows, position]

        lengths = np.array([len(source) for source in sources], np.int32)
        self.longest_source = int(lengths.max())
        self.source_spans = np.stack([lengths.cumsum(dtype=np.int32) - lengths, lengths])  # first, count
        self._encode(np.fromiter(itertools.chain.from_iterable(sources), np.int64))

    def _encode(self, tokens: np.ndarray) -> None:
        self.source_slots = np.arange(len(tokens), dtype=np.int32)
        self._allocate("encoder", len(tokens))
        self._allocate("memory", len(tokens))
        spans = np.ascontiguousarray(self.source_spans.repeat(self.source_spans[1], axis=1))
        x = self.arrays[self.recording.source][: len(tokens)]
        self.decoding.embed("encoder", tokens, self.source_slots - spans[0], self.longest_source, x)
        self._run(self.recording.encoder, len(tokens), spans, spans)
        for register in self.recording.lifetimes["encoder"]:
            del self.arrays[register]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self.rows = rows = len(parents)
        position = self.ancestry.shape[1]
        self._make_room(rows)
        self.ancestry, self.source_spans, target_spans = selection.follow_parents(
            np.array(parents), self.ancestry, self.source_spans, self.past_rows
        )
        self.addresses[self.newest] = self.past_addresses + self.past_rows * self.past_row_bytes
        self.past_rows += rows

        x = self.arrays[self.recording.target][:rows]
        self.decoding.embed("decoder", np.array(tokens), position, position + 1, x)
        self._run(self.recording.decoder, rows, self.source_spans, target_spans)

    def logits(self) -> Tensor:
        return torch.from_numpy(self.arrays[self.recording.logits][: self.rows])

    def best_tokens(
        self, count: int, banned: tuple[int, ...], banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> tuple[list[list[float]], list[list[int]]]:
        logits = self.arrays[self.recording.logits][: self.rows]
        pairs = np.array(banned_in_row, np.int64) if banned_in_row else NO_PAIRS
        log_probs, tokens = selection.best_tokens(
            logits, count, np.array(banned, np.int64), pairs, renormalize
        )
        return log_probs.tolist(), tokens.tolist()

    def _make_room(self, rows: int) -> None:
        if rows > self.row_room:
            self.row_room = rows
            self._allocate("decoder", rows)
        if self.past_rows + rows > self.past_room:
            old = [self.arrays.get(register) for register in self.recording.lifetimes["past"]]
            self.past_room = self.past_rows + rows * (
                2 * max(self.longest_source, self.ancestry.shape[1]) + 8
            )
            self._allocate("past", self.past_room)
            self.past_addresses = self.addresses[self.past]
            for register, array in zip(self.recording.lifetimes["past"], old, strict=True):
                if array is not None:
                    self.arrays[register][: self.past_rows] = array[: self.past_rows]

    def _allocate(self, lifetime: str, rows: int) -> None:
        registers = self.recording.lifetimes[lifetime]
        rows += -rows % PANEL  # quantized rows come in whole panels, and every array stays aligned
        block = np.empty(rows * sum(register.width for register in registers) + 16, np.float32)
        address = block.ctypes.data
        start = -address % 64 // 4
        for register in registers:
            self.arrays[register] = block[start : start + rows * register.width].reshape(rows, register.width)
            self.addresses[register.number] = address + 4 * start
            start += rows * register.width

    def _run(
        self, program: np.ndarray, rows: int, source_spans: np.ndarray, target_spans: np.ndarray
    ) -> None:
        room = self.recording.most_heads * score_room(max(self.longest_source, self.ancestry.shape[1]))
        if room > self.scratch.shape[1]:
            self.scratch = np.empty((self.threads, 2 * room), np.float32)
        spans = (self.source_slots, source_spans), (self.ancestry.ravel(), target_spans)
        self.progress.fill(0)
        if self.threads > 1 and self.is_alone() and pool_is_free():
            launch(
                interpreter.run_together, program, self.addresses, rows, spans, self.scratch, self.progress
            )
        else:
            interpreter.run(0, program, self.addresses, rows, spans, self.scratch[:1], self.progress)
