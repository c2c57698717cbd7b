"""Beam search (section 6.1). It sees the model only as `Steps`; one beam is greedy search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from .sampling import Sampling, uniform

Tokens = tuple[int, ...]
Candidates = tuple[list[list[float]], list[list[int]]]  # for each row: log-probabilities, and their tokens

MAX_BEAMS = 1000  # that the commands and Translator take: a step weighs the square of this many candidates


class Steps(Protocol):
    """A decoder part-way through some sentences, with one row for each live hypothesis."""

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Make row i the old row `parents[i]` followed by `tokens[i]`. At first, rows are sentences."""

    def best_tokens(
        self, count: int, banned: Tokens, banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> Candidates:
        """Each row's likeliest allowed tokens, best first."""

    def drawn_tokens(
        self, draws: list[float], sampling: Sampling, banned: Tokens, banned_in_row: list[tuple[int, int]]
    ) -> Candidates:
        """For each row, the token at which the probabilities add up to its draw. It counts as certain."""

    def score(self, start_token: int, targets: Sequence[Sequence[int]]) -> list[list[float]]:
        """In the place of a search: the log-probability of each token of each sentence's target."""


@dataclass(frozen=True)
class SearchOptions:
    """Lengths count generated tokens, the end token included."""

    start_token: int
    end_tokens: Tokens
    num_beams: int = 4
    num_results: int = 1
    length_penalty: float = 0.6
    paper_penalty: bool = True  # divide scores by the paper's formula, not by length ** length_penalty
    early_stopping: bool | Literal["never"] = False  # as in transformers
    min_length: int = 0
    max_length: int | None = None
    max_extra_length: int | None = 50  # beyond the source's length
    banned_tokens: Tokens = ()
    banned_first_tokens: Tokens = ()
    banned_sequences: tuple[Tokens, ...] = ()
    no_repeat_ngram_size: int = 0
    forced_first_token: int | None = None
    forced_last_token: int | None = None
    renormalize: bool = False  # share the probability of banned tokens among the rest
    beam_margin: float = math.inf  # drop hypotheses this far behind the best: faster, but inexact
    sampling: Sampling | None = None  # with one beam: draw each token, and do not take the best

    def penalty(self, length: int) -> float:
        return (paper_length(length) if self.paper_penalty else length) ** self.length_penalty

    def limit(self, source_length: int) -> int:
        if self.max_extra_length is None:
            assert self.max_length is not None
            return self.max_length
        limit = max(source_length + self.max_extra_length, self.min_length + 1)
        return limit if self.max_length is None else min(limit, self.max_length)

    def forced_token(self, length: int, limit: int) -> int | None:
        if length == limit and self.forced_last_token is not None:
            return self.forced_last_token
        return self.forced_first_token if length == 1 else None


def paper_length(length: int) -> float:
    """The paper divides a hypothesis's log-probability by this to the power alpha = 0.6."""
    return (5 + length) / 6


class Hypothesis(NamedTuple):
    tokens: list[int]  # generated ids, the end token included
    score: float  # log-probability over the length penalty


def beam_search(
    steps: Steps,
    source_lengths: Sequence[int],
    options: SearchOptions,
    prefixes: Sequence[Sequence[int]] | None = None,
    seeds: Sequence[int] | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's best translations. Prefixes have one length and begin with the start token."""
    prefixes = prefixes or [(options.start_token,)] * len(source_lengths)
    beams = [
        Beam(tuple(prefix), options.limit(source_length), options, seed)
        for prefix, source_length, seed in zip(
            prefixes, source_lengths, seeds or [0] * len(prefixes), strict=True
        )
    ]
    for tokens in zip(*prefixes, strict=True):
        steps.advance(list(range(len(beams))), list(tokens))

    # Enough candidates that a row can fill the beam alone, even if its best ones end the sentence.
    count = 1 if options.num_beams == 1 else options.num_beams + len(options.end_tokens)
    unfinished, length = beams, 0
    while unfinished:
        length += 1
        banned, banned_in_row = _bans(unfinished, length, options)
        if options.sampling:
            draws = [uniform(beam.seed, length) for beam in unfinished]
            log_probs, candidates = steps.drawn_tokens(draws, options.sampling, banned, banned_in_row)
        else:
            log_probs, candidates = steps.best_tokens(count, banned, banned_in_row, options.renormalize)
        parents: list[int] = []
        first_row = 0
        for beam in unfinished:
            rows = range(first_row, first_row + len(beam.live))
            parents += beam.extend(rows, log_probs, candidates, length)
            first_row = rows.stop
        unfinished = [beam for beam in unfinished if beam.live]
        if unfinished:
            steps.advance(parents, [tokens[-1] for beam in unfinished for _, tokens in beam.live])
    return [beam.finished[: options.num_results] for beam in beams]


class Beam:
    """The search for one sentence. It shares nothing with the others, so batching cannot change it."""

    def __init__(self, prefix: Tokens, limit: int, options: SearchOptions, seed: int = 0) -> None:
        self.options = options
        self.seed = seed  # for sampling
        self.limit = limit
        self.prefix_length = len(prefix)
        self.live: list[tuple[float, Tokens]] = [(0.0, prefix)]  # with summed log-probabilities, best first
        self.finished: list[Hypothesis] = []  # best first

    def extend(
        self, rows: range, log_probs: list[list[float]], tokens: list[list[int]], length: int
    ) -> list[int]:
        """Keep the best continuations by one token, and return the row that each live one came from."""
        options = self.options
        forced = options.forced_token(length, self.limit)
        candidates = [  # negated, so that the best sorts first
            (-total - log_prob, row, token, history)
            for row, (total, history) in zip(rows, self.live, strict=True)
            for log_prob, token in (
                zip(log_probs[row], tokens[row], strict=True) if forced is None else [(0.0, forced)]
            )
        ]
        candidates.sort()

        self.live = []
        parents: list[int] = []
        too_costly = candidates[0][0] + options.beam_margin
        for rank, (cost, row, token, history) in enumerate(candidates):
            if not cost < too_costly or len(parents) == options.num_beams:
                break
            if token not in options.end_tokens and length < self.limit:
                self.live.append((-cost, (*history, token)))
                parents.append(row)
            elif rank < options.num_beams:
                self._finish([*history[self.prefix_length :], token], -cost)
        if self.finished and self.live and self._is_settled(length):
            self.live, parents = [], []
        return parents

    def _finish(self, tokens: list[int], total: float) -> None:
        self.finished.append(Hypothesis(tokens, total / self.options.penalty(len(tokens))))
        self.finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self.finished[self.options.num_beams :]

    def _is_settled(self, length: int) -> bool:
        options, best_total = self.options, self.live[0][0]
        # Log-probabilities only fall, so no live hypothesis can ever score more than this.
        ceiling = best_total / max(options.penalty(length), options.penalty(self.limit))
        if (
            len(self.finished) >= options.num_results
            and ceiling <= self.finished[options.num_results - 1].score
        ):
            return True
        if len(self.finished) < options.num_beams or options.early_stopping == "never":
            return False
        return options.early_stopping or best_total / options.penalty(length) <= self.finished[-1].score


def _bans(beams: list[Beam], length: int, options: SearchOptions) -> tuple[Tokens, list[tuple[int, int]]]:
    """The tokens that no row may take next, and (row, token) pairs for those that one row may not."""
    banned = options.banned_tokens
    if length == (1 if options.forced_first_token is None else 2):
        banned += options.banned_first_tokens
    if length <= options.min_length:
        banned += options.end_tokens
    if not options.banned_sequences and not options.no_repeat_ngram_size:
        return banned, []
    histories = (history for beam in beams for _, history in beam.live)
    return banned, [
        (row, token) for row, history in enumerate(histories) for token in _banned_after(history, options)
    ]


def _banned_after(history: Tokens, options: SearchOptions) -> Iterator[int]:
    sequences = list(options.banned_sequences)
    if size := options.no_repeat_ngram_size:
        sequences += [history[start : start + size] for start in range(len(history) - size + 1)]
    for sequence in sequences:
        if len(sequence) <= len(history) and history[len(history) + 1 - len(sequence) :] == sequence[:-1]:
            yield sequence[-1]
