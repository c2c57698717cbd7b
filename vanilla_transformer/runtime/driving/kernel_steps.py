"""The steps of a search that Python leads, and scoring, on the kernels."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vanilla_transformer.model.decoding import Sentences
from vanilla_transformer.model.sampling import Sampling
from vanilla_transformer.model.search import Candidates, Tokens
from vanilla_transformer.runtime.driving.helpers import helpers
from vanilla_transformer.runtime.driving.workspace import Buffer, TooLong, Workspace, check_range
from vanilla_transformer.runtime.lowering import Lifetime
from vanilla_transformer.runtime.program import SOURCE, TARGET
from vanilla_transformer.runtime.records import (
    GIVEN,
    OWN_COUNT,
    OWN_LIST,
    POSITION,
    SLOT,
    SOURCE_COUNT,
    SOURCE_LIST,
    STATE_SIZE,
    TOKEN,
    Ban,
    Command,
    Instruction,
    Opcode,
    Wanted,
)

SCORED_AT_ONCE = 96  # rows, whose logits stay in the cache


class KernelSteps:
    """Implements `search.Steps`.

    Keys and values are never moved. Each step's rows take the next slots, and a hypothesis keeps the list of
    slots that its ancestors wrote. `threads` says how many may share the next pass.
    """

    def __init__(self, workspace: Workspace, sources: Sentences, threads: Callable[[], int]) -> None:
        self.workspace, self.code, self.threads = workspace, workspace.code, threads
        states, starts, lengths = self._token_states(sources, SOURCE)
        states[:, OWN_COUNT] = lengths.repeat(lengths)
        self.source_slots, self.longest_source = states[:, SLOT].copy(), int(lengths.max())
        workspace.reserve(Lifetime.ENCODING, len(states))
        workspace.reserve(Lifetime.MEMORY, len(states))
        workspace.filled("lists", self.source_slots)
        self._run(workspace.encoder, slice(None), states, self.longest_source, threads())

        self.states = np.zeros((len(sources), STATE_SIZE), np.int32)
        self.states[:, SOURCE_LIST], self.states[:, SOURCE_COUNT] = starts, lengths
        self.ancestors = np.empty((len(sources), 0), np.int32)
        self.slots_taken = 0

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        (_, position), rows, first = self.ancestors.shape, len(parents), self.slots_taken
        if position >= self.code.program.length:
            raise TooLong
        chosen = np.array([parents, tokens], np.int64)
        check_range(chosen[0], len(self.states), "parent")
        check_range(chosen[1], self.code.vocab_sizes[TARGET], "token id")
        self.states, self.slots_taken = self.states[chosen[0]], first + rows
        slots = np.arange(first, first + rows, dtype=np.int32)
        self.ancestors = np.concatenate([self.ancestors[chosen[0]], slots[:, None]], axis=1)
        self.states[:, TOKEN], self.states[:, POSITION], self.states[:, SLOT] = chosen[1], position, slots
        self.states[:, OWN_LIST] = (slots - first) * (position + 1) + len(self.source_slots)
        self.states[:, OWN_COUNT] = position + 1

        workspace = self.workspace
        workspace.filled("lists", np.concatenate([self.source_slots, self.ancestors.ravel()]))
        workspace.reserve(Lifetime.STEP, rows)
        if self.slots_taken > workspace.capacity[Lifetime.PAST]:
            steps_ahead = max(self.longest_source, position) + 8
            workspace.reserve(Lifetime.PAST, first + 2 * rows * steps_ahead, keep=first > 0)
        most_keys = max(self.longest_source, position + 1)
        self._run(workspace.decoder, slice(-1), self.states, most_keys, self.threads())

    @property
    def logits(self) -> np.ndarray:
        """Not a copy: choosing from them overwrites them."""
        place, width = self.code.logits
        return self.workspace.registers[place].view(np.float32).reshape(-1, width)[: len(self.states)]

    def best_tokens(
        self, count: int, banned: Tokens, banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> Candidates:
        count = max(1, min(count, self.code.logits.width))
        return self._choose(Wanted.RENORMALIZED if renormalize else Wanted.BEST, count, banned, banned_in_row)

    def drawn_tokens(
        self, draws: list[float], sampling: Sampling, banned: Tokens, banned_in_row: list[tuple[int, int]]
    ) -> Candidates:
        self.states[:, GIVEN] = np.array(draws, np.float32).view(np.int32)
        return self._choose(Wanted.SAMPLE, 1, banned, banned_in_row, sampling)

    def score(self, start_token: int, targets: Sentences) -> list[list[float]]:
        scores: list[float] = []
        for rows, most_keys in self._forced_rows(start_token, targets):
            self._run(self.workspace.decoder, slice(None), rows, most_keys, 1, wanted=Wanted.LOG_PROB)
            scores += self.workspace.buffers["log_probs"].array[: len(rows)].tolist()
        waiting = iter(scores)
        return [list(itertools.islice(waiting, len(target))) for target in targets]

    def source_attention(self, start_token: int, targets: Sentences) -> list[np.ndarray]:
        maps = np.zeros((sum(map(len, targets)), self.code.map_count, self.longest_source), np.float32)
        opcodes, done = self.code.decoder[:, Instruction._fields.index("opcode")], 0
        needed = slice(int(np.flatnonzero(opcodes == Opcode.ATTEND).max(initial=0)) + 1)  # no logits
        for rows, most_keys in self._forced_rows(start_token, targets):
            self._run(self.workspace.decoder, needed, rows, most_keys, 1, maps=maps[done:])
            done += len(rows)
        each = np.split(maps, np.cumsum([len(target) for target in targets[:-1]], dtype=int))
        lengths = self.states[:, SOURCE_COUNT]
        return [own[:, :, :length].transpose(1, 0, 2) for own, length in zip(each, lengths, strict=True)]

    def _forced_rows(self, start_token: int, targets: Sentences) -> Iterator[tuple[np.ndarray, int]]:
        """All of a target's tokens go through the decoder together, as in training. They need one thread,
        as rows read each other's new slots within a phase. Gives some states, and the most keys of any.
        """
        states, _, lengths = self._token_states(targets, TARGET)
        check_range(states[:, TOKEN], self.code.logits.width, "token id")
        check_range(np.array([start_token]), self.code.vocab_sizes[TARGET], "token id")
        states[:, GIVEN] = states[:, TOKEN]
        states[:, TOKEN] = np.where(states[:, POSITION] == 0, start_token, np.roll(states[:, GIVEN], 1))
        states[:, OWN_COUNT] = states[:, POSITION] + 1
        states[:, SOURCE_LIST : SOURCE_COUNT + 1] = self.states[:, SOURCE_LIST : SOURCE_COUNT + 1].repeat(
            lengths, axis=0
        )
        workspace, most_keys = self.workspace, max(self.longest_source, int(lengths.max()))
        workspace.filled("lists", np.arange(max(len(states), len(self.source_slots))))
        workspace.reserve(Lifetime.STEP, min(len(states), SCORED_AT_ONCE))
        workspace.reserve(Lifetime.PAST, len(states))
        for first in range(0, len(states), SCORED_AT_ONCE):
            yield states[first : first + SCORED_AT_ONCE], most_keys

    def _token_states(self, sentences: Sentences, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row for each token, with slots in order. Then each sentence's first row, and its length."""
        lengths = np.array(list(map(len, sentences)))
        if lengths.max() > self.code.program.length:
            raise TooLong
        tokens, starts = (
            np.fromiter(itertools.chain.from_iterable(sentences), np.int64),
            lengths.cumsum() - lengths,
        )
        check_range(tokens, self.code.vocab_sizes[side], "token id")
        states = np.zeros((len(tokens), STATE_SIZE), np.int32)
        states[:, TOKEN], states[:, SLOT], states[:, OWN_LIST] = (
            tokens,
            np.arange(len(tokens)),
            starts.repeat(lengths),
        )
        states[:, POSITION] = states[:, SLOT] - states[:, OWN_LIST]
        return states, starts, lengths

    def _choose(
        self,
        wanted: Wanted,
        count: int,
        banned: Tokens,
        banned_in_row: list[tuple[int, int]],
        sampling: Any = None,
    ) -> Candidates:
        if not self.slots_taken:
            raise ValueError("There are no logits before the first step.")
        bans = itertools.chain(*map(Ban, banned), *(Ban(token, row) for row, token in banned_in_row))
        choice = {"wanted": wanted, "count": count, "bans": list(bans), "sampling": sampling}
        self._run(self.workspace.decoder, slice(-1, None), self.states, 0, self.threads(), **choice)
        log_probs, tokens = (
            self.workspace.buffers[name].array[: len(self.states) * count].reshape(-1, count).tolist()
            for name in ("log_probs", "tokens")
        )
        return log_probs, tokens

    def _run(
        self, code: Buffer, part: slice, states: np.ndarray, most_keys: int, threads: int, **choice: Any
    ) -> None:
        first, stop, _ = part.indices(len(code.array))
        with helpers.called(threads) as board:
            job = self.workspace.job(len(states), most_keys, threads if board else 1, board, **choice)
            job.array[:4] = (
                code.address + first * code.array.strides[0],
                stop - first,
                len(states),
                states.ctypes.data,
            )
            self.workspace.kernels.enter(Command.RUN, job.address, 0)
