"""The search's steps on the kernels."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from vanilla_transformer.runtime.helpers import helpers
from vanilla_transformer.runtime.lowering import Code, Lifetime
from vanilla_transformer.runtime.machine_code import Kernels
from vanilla_transformer.runtime.program import SOURCE, TARGET
from vanilla_transformer.runtime.records import (
    ANCESTORS,
    COUNTER_SPACING,
    POSITION,
    SOURCE_LENGTH,
    SOURCE_START,
    TOKEN,
    Job,
)
from vanilla_transformer.runtime.sizes import PANEL, scores_size
from vanilla_transformer.runtime.weights import aligned_bytes

FLOAT_BYTES = 4


class TooLong(Exception):
    """A sentence has outgrown the length for which the program was traced."""


class Buffer:
    """An array with its address, which NumPy is slow to give."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.address = array, array.ctypes.data


class KernelSteps:
    """Implements `search.Steps`.

    Keys and values are never moved. Each step's rows are appended to the past ones, and a hypothesis
    keeps the list of slots that its ancestors wrote.
    """

    spare_states: Buffer
    newest_places: np.ndarray
    past_addresses: np.ndarray

    def __init__(
        self,
        kernels: Kernels,
        code: Code,
        weights: list[int],
        sources: Sequence[Sequence[int]],
        threads: int,
        is_alone: Callable[[], bool],
    ) -> None:
        self.kernels, self.code, self.threads, self.is_alone = kernels, code, threads, is_alone
        self.addresses = Buffer(np.array(weights + [0] * (code.places - len(weights)), np.int64))
        self.blocks: dict[Lifetime, list[np.ndarray]] = {}  # the registers' memory
        self.job = Buffer(np.empty(len(Job._fields), np.int64))
        self.progress = Buffer(np.empty(2 * threads * COUNTER_SPACING, np.int64))
        self.arguments = Buffer(np.empty(0, np.int64))
        self.past_places = np.array([register.place for register in code.registers[Lifetime.PAST]], np.int64)
        self.past_row_bytes = np.array(
            [FLOAT_BYTES * width for _, width in code.registers[Lifetime.PAST]], np.int64
        )
        self.rows, self.position, self.past_rows = len(sources), 0, 0
        self.row_capacity = self.position_capacity = self.past_capacity = 0

        lengths = np.array([len(source) for source in sources], np.int32)
        self.longest_source = int(lengths.max())
        self.states = Buffer(np.zeros((len(sources), ANCESTORS), np.int32))
        self.states.array[:, SOURCE_START] = lengths.cumsum() - lengths
        self.states.array[:, SOURCE_LENGTH] = lengths
        self._encode(list(itertools.chain.from_iterable(sources)), lengths)

    def _encode(self, tokens: list[int], lengths: np.ndarray) -> None:
        if self.longest_source > self.code.program.length:
            raise TooLong
        _check_range(tokens, self.code.vocab_sizes[SOURCE], "token id")
        self.source_slots = Buffer(np.arange(len(tokens), dtype=np.int32))
        states = Buffer(self.states.array.repeat(lengths, axis=0))
        states.array[:, TOKEN] = tokens
        states.array[:, POSITION] = self.source_slots.array - states.array[:, SOURCE_START]
        self._allocate(Lifetime.ENCODING, len(tokens))
        self._allocate(Lifetime.MEMORY, len(tokens))
        self._allocate_scratch()
        self._run(Buffer(self.code.encoder), states, len(tokens))
        del self.blocks[Lifetime.ENCODING]
        self.decoder = Buffer(self.code.decoder)

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        if self.position >= self.code.program.length:
            raise TooLong
        _check_range(parents, self.rows, "parent")
        _check_range(tokens, self.code.vocab_sizes[TARGET], "token id")
        rows = len(parents)
        choices = self._pass(parents, tokens, size=2 * rows)
        self._grow(rows)
        old, new = self.states, self.spare_states
        size = new.array.shape[1]
        self.kernels.follow_parents(
            choices, rows, old.address, new.address, size, self.position, self.past_rows
        )
        self.states, self.spare_states = new, old
        self.addresses.array[self.newest_places] = self.past_addresses + self.past_rows * self.past_row_bytes
        self._run(self.decoder, new, rows)
        self.rows, self.position, self.past_rows = rows, self.position + 1, self.past_rows + rows

    def log_probs(self, tokens: list[int]) -> list[float]:
        _check_range(tokens, self.code.logits.width, "token id")
        results = np.empty(self.rows, np.float32)
        self.kernels.log_probs(*self._logits(), self._pass(tokens, size=self.rows), results.ctypes.data)
        return results.tolist()

    def best_tokens(
        self, count: int, banned: tuple[int, ...], banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> tuple[list[list[float]], list[list[int]]]:
        count = max(1, min(count, self.code.logits.width))
        bans = self._pass(banned, *banned_in_row, size=len(banned) + 2 * len(banned_in_row))
        results = np.empty((2, self.rows, count), np.int32)  # log-probabilities, then tokens
        self.kernels.best_tokens(
            *self._logits(), count, bans, len(banned), len(banned_in_row), renormalize, results.ctypes.data
        )
        return results[0].view(np.float32).tolist(), results[1].tolist()

    def _logits(self) -> tuple[int, int, int]:
        if not self.position:
            raise ValueError("There are no logits before the first step.")
        return self.addresses.array.item(self.code.logits.place), self.rows, self.code.logits.width

    def _pass(self, *lists: Sequence[int], size: int) -> int:
        """The address of the numbers in a row, for the next kernel to read."""
        numbers = list(itertools.chain(*lists))
        if len(numbers) != size:
            raise ValueError(f"Expected {size} numbers for this step, not {len(numbers)}.")
        if size > len(self.arguments.array):
            self.arguments = Buffer(np.empty(2 * size, np.int64))
        self.arguments.array[:size] = numbers
        return self.arguments.address

    def _grow(self, rows: int) -> None:
        steps_ahead = 2 * max(self.longest_source, self.position) + 8
        if rows > self.row_capacity or self.position == self.position_capacity:
            if rows > self.row_capacity:
                self.row_capacity = max(rows, self.rows)
                self._allocate(Lifetime.STEP, self.row_capacity)
            if self.position == self.position_capacity:
                self.position_capacity += steps_ahead
                self._allocate_scratch()
            old, shape = (
                self.states.array[: self.rows],
                (self.row_capacity, ANCESTORS + self.position_capacity),
            )
            self.states, self.spare_states = (
                Buffer(np.empty(shape, np.int32)),
                Buffer(np.empty(shape, np.int32)),
            )
            self.states.array[: self.rows, : old.shape[1]] = old
        if self.past_rows + rows > self.past_capacity:
            earlier = self.blocks.get(Lifetime.PAST, [])
            self.past_capacity = self.past_rows + rows * steps_ahead
            for new, old in zip(self._allocate(Lifetime.PAST, self.past_capacity), earlier, strict=False):
                new[: len(old)] = old
            self.past_addresses = self.addresses.array[self.past_places]
            self.newest_places = self.past_places + 1

    def _allocate(self, lifetime: Lifetime, rows: int) -> list[np.ndarray]:
        registers = self.code.registers[lifetime]
        row_bytes = FLOAT_BYTES * (
            rows + -rows % PANEL
        )  # 8-bit rows come in whole panels, and all stay aligned
        block = aligned_bytes(row_bytes * sum(register.width for register in registers))
        address, offset = block.ctypes.data, 0
        self.blocks[lifetime] = []
        for place, width in registers:
            self.addresses.array[place] = address + offset
            self.blocks[lifetime].append(block[offset : offset + row_bytes * width])
            offset += row_bytes * width
        return self.blocks[lifetime]

    def _allocate_scratch(self) -> None:
        size = self.code.most_heads * scores_size(max(self.longest_source, self.position_capacity))
        self.scratch = Buffer(np.empty((self.threads, size + 2 * COUNTER_SPACING), np.float32))

    def _run(self, instructions: Buffer, states: Buffer, rows: int) -> None:
        def job(parts: int) -> int:
            self.job.array[:] = Job(
                instructions=instructions.address,
                instruction_count=len(instructions.array),
                addresses=self.addresses.address,
                rows=rows,
                states=states.address,
                state_size=states.array.shape[1],
                source_slots=self.source_slots.address,
                scratch=self.scratch.address,
                scratch_size=self.scratch.array.shape[1],
                progress=self.progress.address,
                parts=parts,
            )
            return self.job.address

        self.progress.array.fill(0)
        is_shared = self.threads > 1 and self.is_alone()
        if not (is_shared and helpers.run(self.kernels, job(self.threads), self.threads)):
            self.kernels.run(job(1), 0, 0)


def _check_range(numbers: list[int], stop: int, name: str) -> None:
    if numbers and (min(numbers) < 0 or max(numbers) >= stop):
        raise IndexError(f"A {name} lies outside 0 to {stop - 1}.")
