"""Runs decoding_kernels/searching.py, which stands in for model/search.py while that file is unchanged."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import xxhash

from vanilla_transformer.model import decoding, sampling, search
from vanilla_transformer.model.decoding import Sentences
from vanilla_transformer.model.recording import Record, reports_log_probs
from vanilla_transformer.model.search import Hypothesis, SearchOptions
from vanilla_transformer.runtime.driving.helpers import helpers
from vanilla_transformer.runtime.driving.workspace import Buffer, TooLong, Workspace, check_range
from vanilla_transformer.runtime.lowering import Code, Lifetime
from vanilla_transformer.runtime.program import SOURCE, TARGET
from vanilla_transformer.runtime.records import (
    COUNTERS,
    FREE_PAST,
    FREE_SOURCE,
    NEVER,
    PAST_HEAD,
    SEAT_SIZE,
    STATE_SIZE,
    STATUS,
    STEPS,
    WANTED_STEP,
    Ban,
    Command,
    Search,
    Status,
    Wanted,
)

# Of the text of model/search.py that the kernel follows. After changing both, put the new digest here.
SEARCH_DIGEST = "6e5c94840916b44c"
NEVER_REACHED = 2**31  # a length
ENCODED_AT_ONCE = 192  # tokens
WEIGHTS_BEFORE_A_PAUSE = 2**32  # multiplied by a row each; about a tenth of a second


def search_digest() -> str:
    file = Path(search.__file__)
    return xxhash.xxh3_64_hexdigest(file.read_text("utf-8").encode()) if file.suffix == ".py" else ""


_is_the_known_text = search_digest() == SEARCH_DIGEST


def covers(options: SearchOptions, prefixes: Sentences | None) -> bool:
    return (
        not (options.banned_sequences or options.no_repeat_ngram_size)
        and (not prefixes or all(list(prefix) == [options.start_token] for prefix in prefixes))
        and _is_the_known_text
        and _is_unpatched(type(options))
    )


def _is_unpatched(options: type[SearchOptions]) -> bool:
    """Each function of the search still comes from its file."""
    parts = (
        decoding.beam_search,
        search._bans,
        search.paper_length,
        *(getattr(options, name) for name in ("penalty", "limit", "forced_token")),
    )
    return all(
        isinstance(part, FunctionType) and part.__code__.co_filename == search.__file__
        for part in (*parts, *filter(callable, vars(search.Beam).values()))
    )


@functools.lru_cache(maxsize=64)
def _tables(options: SearchOptions, positions: int) -> tuple[np.ndarray, Buffer, Buffer]:
    """The bans, the end tokens and the penalties."""
    first = 0 if options.forced_first_token is None else 1
    bans = [Ban(token) for token in options.banned_tokens]
    bans += [Ban(token, -1, first, first) for token in options.banned_first_tokens]
    bans += [
        Ban(token, -1, 0, min(options.min_length, NEVER_REACHED) - 1)
        for token in options.end_tokens
        if options.min_length > 0
    ]
    penalties = [options.beam_margin, *map(options.penalty, range(1, positions + 1))]
    ends = np.array(options.end_tokens, np.int32)
    return np.array(bans, np.int64).ravel(), Buffer(ends), Buffer(np.array(penalties, np.float64))


class KernelSearch:
    """Some sentences, and room for their translations. Any number of threads may `work` on them."""

    def __init__(
        self,
        code: Code,
        sources: Sentences,
        options: SearchOptions,
        seeds: Sequence[int] | None,
        with_scores: bool,
        record: Record | None = None,
    ) -> None:
        self.code, self.options, self.record, self.is_cancelled = code, options, record, False
        lengths = list(map(len, sources))
        self.longest = max(lengths)
        if self.longest > code.program.length:
            raise TooLong
        limits = list(map(options.limit, lengths))
        self.last_penalties = Buffer(np.array(list(map(options.penalty, limits)), np.float64))
        limits = [int(min(limit, NEVER_REACHED)) for limit in limits]
        rooms = [min(limit, code.program.length) for limit in limits]
        self.positions, self.rooms, self.places = max(rooms), rooms, [0, *itertools.accumulate(rooms)]
        self.source_tokens = Buffer(np.fromiter(itertools.chain.from_iterable(sources), np.int32))
        self._check(min(limits))
        records = zip(
            itertools.accumulate(lengths, initial=0), lengths, limits, rooms, self.places, strict=False
        )
        self.sentences = Buffer(np.array(list(records), np.int64))
        # Rounded up, so that sentences of similar length share the tables.
        self.bans, self.ends, self.penalties = _tables(options, self.positions + -self.positions % 16)

        self.recorded = record and Buffer(np.zeros((self.positions, 2), np.int64))
        self.queue = Buffer(np.zeros(1, np.int64))
        self.scores = Buffer(np.empty((len(sources), options.num_beams), np.float64))
        self.lengths = Buffer(np.zeros((len(sources), options.num_results), np.int32))
        self.tokens = Buffer(np.empty(self.places[-1] * options.num_results, np.int32))
        self.draws, self.wanted = None, Wanted.RENORMALIZED if options.renormalize else Wanted.BEST
        if seeds is not None:
            steps = np.arange(1, self.places[-1] + 1) - np.repeat(self.places[:-1], rooms)
            draws = sampling.uniform(np.repeat(seeds, rooms), steps)
            self.draws, self.wanted = Buffer(draws.astype(np.float32)), Wanted.SAMPLE
        elif options.num_beams == 1 and not with_scores:
            self.wanted = Wanted.ONLY_THE_BEST

    def _check(self, lowest_limit: int) -> None:
        """All that the kernel takes on trust."""
        options, code = self.options, self.code
        check_range(self.source_tokens.array, code.vocab_sizes[SOURCE], "token id")
        given = options.start_token, options.forced_first_token or 0, options.forced_last_token or 0
        if min(given) < 0 or max(*given, code.logits.width - 1) >= code.vocab_sizes[TARGET]:
            raise IndexError("A token id lies outside the model's vocabulary.")
        if not type(options.num_beams) is type(options.num_results) is int:
            raise TypeError("The numbers of beams and of results must be ints.")
        if lowest_limit < 1 or not 1 <= options.num_results <= options.num_beams:
            raise ValueError("These options leave no room for a translation.")

    def work(self, workspace: Workspace, seats: int, source_slots: int, threads: int) -> int:
        """Until the queue is empty. It searches `seats` sentences at once, with `source_slots` tokens
        in all. Returns the number of its steps.
        """
        options, longest, enter = self.options, self.longest, workspace.kernels.enter
        rows, source_slots = seats * options.num_beams, max(longest, min(source_slots, seats * longest))
        encoder_rows = max(longest, min(ENCODED_AT_ONCE, source_slots))
        workspace.reserve(Lifetime.ENCODING, encoder_rows)
        workspace.reserve(Lifetime.MEMORY, source_slots)
        workspace.reserve(Lifetime.STEP, rows)
        workspace.reserve(Lifetime.PAST, options.num_beams * (source_slots + seats))
        past_slots, own_lists = workspace.capacity[Lifetime.PAST], encoder_rows + seats * longest
        workspace.buffer("lists", own_lists + 2 * rows * self.positions)
        # Each free slot leads to the next.
        chain = np.arange(1 + max(source_slots, past_slots), dtype=np.int32)
        workspace.filled("lists", chain[:encoder_rows])
        counters, seat_records = (
            workspace.buffer("counters", COUNTERS, np.int64),
            workspace.buffer("seats", seats * SEAT_SIZE, np.int64),
        )
        counters.array.fill(0)
        seat_records.array.fill(0)
        counters.array[FREE_SOURCE], counters.array[FREE_PAST] = source_slots, past_slots
        count = (
            1
            if options.num_beams == 1
            else min(options.num_beams + len(options.end_tokens), self.code.logits.width)
        )
        decoder = workspace.screening if self.wanted == Wanted.ONLY_THE_BEST else workspace.decoder
        fields = Search(
            job=0,
            encoder=workspace.encoder.address,
            encoder_count=len(workspace.encoder.array),
            decoder=decoder.address,
            decoder_count=len(decoder.array),
            counters=counters.address,
            seats=seat_records.address,
            seat_count=seats,
            states=workspace.buffer("states", 2 * rows * STATE_SIZE).address,
            totals=workspace.buffer("totals", 2 * rows, np.float64).address,
            ranks=workspace.buffer("ranks", options.num_beams).address,
            encoder_states=workspace.buffer("encoder states", encoder_rows * STATE_SIZE).address,
            encoder_rows=encoder_rows,
            source_lists=encoder_rows,
            longest_source=longest,
            own_lists=own_lists,
            positions=self.positions,
            source_links=workspace.filled("source links", chain[1 : 1 + source_slots]),
            past_links=workspace.filled("past links", chain[1 : 1 + past_slots]),
            past_tokens=workspace.buffer("past tokens", past_slots).address,
            rows_before_a_pause=1 + WEIGHTS_BEFORE_A_PAUSE // (1 + self.code.step_weights),
            queue=self.queue.address,
            sentences=self.sentences.address,
            sentence_count=len(self.rooms),
            source_tokens=self.source_tokens.address,
            draws=self.draws.address if self.draws else 0,
            last_penalties=self.last_penalties.address,
            found_scores=self.scores.address,
            found_lengths=self.lengths.address,
            found_tokens=self.tokens.address,
            beams=options.num_beams,
            results=options.num_results,
            start_token=options.start_token,
            end_tokens=self.ends.address,
            end_count=len(options.end_tokens),
            forced_first_token=-1 if options.forced_first_token is None else options.forced_first_token,
            forced_last_token=-1 if options.forced_last_token is None else options.forced_last_token,
            early_stopping=NEVER if options.early_stopping == "never" else bool(options.early_stopping),
            penalties=self.penalties.address,
            recorded=self.recorded.address if self.recorded else 0,
            records_log_probs=reports_log_probs(options),
        )
        while counters.array[STATUS] != Status.DONE and not self.is_cancelled:
            if counters.array[STATUS] == Status.TOO_LONG:
                raise TooLong
            if counters.array[STATUS] == Status.NEEDS_SLOTS:
                fields = fields._replace(**_add_slots(workspace, counters.array))
            if counters.array[STATUS] == Status.NEEDS_TABLE and self.record and self.recorded:
                step = counters.array.item(WANTED_STEP)
                self.recorded.array[step, 1] = self.record.origins(step).ctypes.data
                self.recorded.array[step, 0] = self.record.table("scores", step).ctypes.data
            with helpers.called(threads) as board:
                most_keys, parts = max(longest, self.positions), threads if board else 1
                job = workspace.job(
                    rows, most_keys, parts, board, self.wanted, count, self.bans, options.sampling
                )
                enter(Command.SEARCH, workspace.filled("search", (job.address, *fields[1:]), np.int64), 0)
        return counters.array.item(STEPS)

    def results(self) -> list[list[Hypothesis]]:
        tokens, count, has_scores = (
            self.tokens.array,
            self.options.num_results,
            self.wanted < Wanted.ONLY_THE_BEST,
        )
        found = zip(
            self.places, self.rooms, self.lengths.array.tolist(), self.scores.array.tolist(), strict=False
        )
        return [
            [
                Hypothesis(
                    tokens[(start := place * count + rank * room) : start + length].tolist(),
                    scores[rank] if has_scores else math.nan,
                )
                for rank, length in enumerate(lengths)
                if length
            ]
            for place, room, lengths, scores in found
        ]


def _add_slots(workspace: Workspace, counters: np.ndarray) -> dict[str, Any]:
    """Half as many again, at the front of the free ones. Returns the fields that have changed."""
    old = workspace.capacity[Lifetime.PAST]
    workspace.reserve(Lifetime.PAST, old + old // 2, keep=True)
    added = np.arange(old + 1, workspace.capacity[Lifetime.PAST] + 1)
    added[-1] = counters[PAST_HEAD]
    counters[PAST_HEAD], counters[FREE_PAST] = old, counters[FREE_PAST] + len(added)
    return {
        name.replace(" ", "_"): workspace.filled(
            name, np.concatenate([workspace.buffers[name].array[:old], added])
        )
        for name in ("past links", "past tokens")
    }
