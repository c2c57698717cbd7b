"""The memory in which the GPU searches a batch, and the steps that work on it. See kernels/beams.py."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vanilla_transformer.backends.gpu import operations
from vanilla_transformer.backends.gpu.joined import Block, Weights
from vanilla_transformer.backends.gpu.kernels import beams as kernels
from vanilla_transformer.backends.gpu.operations import ROW_MULTIPLE, Rows, power_of_two, with_room
from vanilla_transformer.backends.gpu.recorder import Recorder
from vanilla_transformer.backends.gpu.stack_passes import Forward, columns_of, linear
from vanilla_transformer.backends.tracing.architecture import OWN
from vanilla_transformer.model.decoding import Sentences
from vanilla_transformer.model.search import Hypothesis, SearchOptions

CHUNK, CHUNKS_IN_GROUP = 256, 16  # logits
STEPS_BETWEEN_LOOKS = 4  # at which sentences have ended; each look waits for the GPU
MOST_RECORDED_SOURCE_ROWS = 512
FEWEST_SHED_ROWS = 64  # a step with fewer rows is no quicker
STOPPING = {False: kernels.WHEN_OUTSCORED, True: kernels.WHEN_FULL, "never": kernels.WHEN_CERTAIN}


class Sizes(NamedTuple):
    seats: int
    rows: int
    source_rows: int
    slots: int

    @classmethod
    def needed(cls, lengths: Sequence[int], limits: Sequence[int], beams: int) -> Self:
        seats = with_room(len(lengths), 1)
        return cls(
            seats, seats * beams, with_room(sum(lengths), ROW_MULTIPLE), with_room(sum(limits) * beams, 1024)
        )


class Head(NamedTuple):
    """The output layer, padded to whole chunks."""

    weight: Tensor
    bias: Tensor | None
    vocabulary: int


class Seating:
    def __init__(self, weights: Weights, head: Head, sizes: Sizes, longest: int) -> None:
        self.weights, self.head, self.sizes, self.recorder = weights, head, sizes, Recorder(weights.device)

        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=weights.device)

        self.source = empty(4, sizes.source_rows)
        self.memory = empty(sizes.source_rows, len(weights.joined.memory[0]), dtype=weights.dtype)
        self.past = {
            id(block): empty(sizes.slots, past_width(block), dtype=weights.dtype)
            for block in weights.joined.decoder.blocks
            if block.sublayer.attends_to == OWN
        }
        self.seats, self.paths = empty(sizes.seats, kernels.SEAT_SIZE.value), empty(3, sizes.slots)
        self.ids, self.positions, self.found_lengths = (empty(sizes.rows) for _ in range(3))
        self.totals, self.found_scores = (empty(sizes.rows, dtype=torch.float64) for _ in range(2))
        self.settings, self.kinds = empty(8), empty(len(head.weight), dtype=torch.int8)
        self.penalties = empty(longest + 1, dtype=torch.float64)

    def search(self, sources: Sentences, limits: list[int], options: SearchOptions) -> list[list[Hypothesis]]:
        beams, lengths = options.num_beams, np.array(list(map(len, sources)))
        first_slots, stops = (np.cumsum(limits) - limits) * beams, np.cumsum(lengths)
        self._set_rules(options, max(limits))
        seats = self._seat(lengths, stops, limits, first_slots, options)
        self._encode(sources, lengths, stops)
        for step in range(1, max(limits) + 1):
            self.recorder.run((seats, beams), partial(self._step, seats, beams))
            if step % STEPS_BETWEEN_LOOKS == 0:
                is_live = self.seats[:seats].cpu().numpy()[:, kernels.IS_LIVE.value]
                if not is_live.any():
                    break
                seats = self._close_up(is_live, beams)
        return self._results(first_slots, limits, options)

    def _set_rules(self, options: SearchOptions, longest: int) -> None:
        beams, kinds = options.num_beams, np.zeros(len(self.kinds), np.int8)
        marked = options.banned_tokens, options.banned_first_tokens, options.end_tokens
        for kind, tokens in zip((kernels.BANNED, kernels.BANNED_FIRST, kernels.END), marked, strict=True):
            kinds[[token for token in tokens if 0 <= token < self.head.vocabulary]] |= kind.value
        forced = (
            -1 if token is None else token
            for token in (options.forced_first_token, options.forced_last_token)
        )
        ranks = 1 if beams == 1 else beams * (1 + len(options.end_tokens))
        settings = [
            min(options.min_length, longest),
            *forced,
            options.renormalize,
            ranks,
            options.num_results,
        ]
        _upload(self.kinds, kinds)
        _upload(self.settings, [*settings, STOPPING[options.early_stopping].value])
        _upload(self.penalties, [options.beam_margin, *map(options.penalty, range(1, longest + 1))])

    def _seat(
        self,
        lengths: np.ndarray,
        stops: np.ndarray,
        limits: list[int],
        first_slots: np.ndarray,
        options: SearchOptions,
    ) -> int:
        """At first a sentence has one live beam. Returns the number of seats, of which some are empty."""
        count, beams = len(lengths), options.num_beams
        seats = np.zeros((with_room(count, 1), kernels.SEAT_SIZE.value), np.int32)
        for field, values in (
            (kernels.IS_LIVE, 1),
            (kernels.LIMIT, limits),
            (kernels.SENTENCE, np.arange(count)),
            (kernels.FIRST_SLOT, first_slots),
            (kernels.SOURCE_FIRST, stops - lengths),
            (kernels.SOURCE_STOP, stops),
        ):
            seats[:count, field.value] = values
        _upload(self.seats, seats)
        _upload(self.totals, np.tile([0.0] + [-math.inf] * (beams - 1), len(seats)))
        self.ids.fill_(options.start_token)
        self.positions.zero_()
        self.found_scores.fill_(-math.inf)
        return len(seats)

    def _encode(self, sources: Sentences, lengths: np.ndarray, stops: np.ndarray) -> None:
        count, firsts = int(stops[-1]), np.repeat(stops - lengths, lengths)
        table = np.zeros((4, with_room(count, ROW_MULTIPLE)), np.int32)
        ids = np.fromiter(chain.from_iterable(sources), np.int32, count)
        table[:, :count] = ids, np.arange(count) - firsts, firsts, np.repeat(stops, lengths)
        on_gpu = self.source.view(-1)[: table.size].view(table.shape)
        _upload(on_gpu, table)

        def encode() -> None:
            self.weights.refresh()
            memory = Forward(self.weights.joined, self.weights.dtype).encode(Rows(*on_gpu))
            linear(memory, self.weights.joined.memory, self.memory[: len(memory)])

        if table.shape[1] > MOST_RECORDED_SOURCE_ROWS:
            return encode()
        return self.recorder.run(table.shape[1], encode)

    def _step(self, seats: int, beams: int) -> None:
        def attention(block: Block, projected: Tensor) -> Tensor:
            (heads, d_k, d_v), past = block.sublayer.head_sizes, self.past.get(id(block))
            keys, values = (
                columns_of(block, projected, self.memory)[1:]
                if past is None
                else (past, past[:, heads * d_k :])
            )
            out, sizes = (
                projected.new_empty(rows, heads * d_v),
                operations.head_sizes(block.sublayer, projected, keys),
            )
            kernels.attend_in_step[(seats * heads,)](
                *(out, projected, keys, values, self.seats, None if past is None else self.paths),
                *(self.sizes.slots, block.sublayer.scale, beams, 16, 32, *sizes),
                num_warps=2,
                num_stages=1,
            )
            return out

        rows, (weight, bias, vocabulary) = seats * beams, self.head
        forward = Forward(self.weights.joined, self.weights.dtype)
        hidden = forward.stack(
            self.weights.joined.decoder, Rows(self.ids[:rows], self.positions[:rows]), attention
        )
        logits, chunks = torch.nn.functional.linear(hidden, weight, bias), len(weight) // CHUNK
        summaries = [logits.new_empty((rows, chunks), dtype=torch.float32) for _ in range(2)]
        sizes = beams, vocabulary, CHUNK, chunks
        kernels.summarize_logits[rows, -(-chunks // CHUNKS_IN_GROUP)](
            *summaries, logits, self.seats, self.settings, self.kinds, *sizes, CHUNKS_IN_GROUP
        )
        kernels.extend_beams[(seats,)](
            *(
                self.seats,
                self.ids,
                self.positions,
                self.totals,
                self.paths,
                self.found_scores,
                self.found_lengths,
            ),
            *(*summaries, logits, self.settings, self.kinds, self.penalties, self.sizes.slots),
            *(*sizes, power_of_two(beams), power_of_two(chunks)),
            num_warps=1 if beams * chunks <= 1024 else 4,
        )

    def _close_up(self, is_live: np.ndarray, beams: int) -> int:
        """Moves the live sentences to the first seats, if that halves the work. Their slots stay."""
        seats, fewer = len(is_live), power_of_two(max(int(is_live.sum()), FEWEST_SHED_ROWS // beams))
        if 3 * fewer > 2 * seats:
            return seats
        order = torch.from_numpy(np.argsort(-is_live, kind="stable")[:fewer]).to(self.seats.device)
        self.seats[:fewer] = self.seats[order]
        for values in (self.ids, self.positions, self.totals):
            values[: fewer * beams] = values[: seats * beams].view(seats, beams)[order].flatten()
        return fewer

    def _results(
        self, first_slots: np.ndarray, limits: list[int], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        beams, count = options.num_beams, len(limits)
        scores, lengths = (
            values[: count * beams].cpu().numpy().reshape(count, beams)
            for values in (self.found_scores, self.found_lengths)
        )
        tokens = (self.paths[kernels.FOUND.value, : sum(limits) * beams] // beams).cpu().numpy()
        best = np.argsort(-scores, axis=1, kind="stable")[:, : options.num_results]
        starts = first_slots[:, None] + best * np.array(limits)[:, None]
        columns = (starts, np.take_along_axis(lengths, best, 1), np.take_along_axis(scores, best, 1))
        return [
            [
                Hypothesis(tokens[start : start + length].tolist(), score)
                for start, length, score in zip(*sentence, strict=True)
                if score > -math.inf
            ]
            for sentence in zip(*(column.tolist() for column in columns), strict=True)
        ]


def past_width(block: Block) -> int:
    """Of a slot, which holds a token's keys and values."""
    heads, d_k, d_v = block.sublayer.head_sizes
    return heads * (d_k + d_v) if block.sublayer.attends_to == OWN else 0


def _upload(target: Tensor, values: np.ndarray | list) -> None:
    target[: len(values)].copy_(torch.as_tensor(values, dtype=target.dtype, device="cpu"))
