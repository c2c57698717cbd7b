"""Searching and scoring any number of sentences, in batches of similar length. No torch is needed here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

from .recording import Record
from .sampling import new_seeds
from .search import Hypothesis, SearchOptions, Steps, beam_search

Result = TypeVar("Result")
Sentences = Sequence[Sequence[int]]

TOKENS_PER_ROW = 64  # batches of longer sentences are smaller, which bounds their memory
FEWEST_ROWS_FOR_A_WORKER = 8


class ModelFacts(NamedTuple):
    """All that a search or a translator needs from a model's config."""

    vocab_size: int
    output_vocab_size: int
    position_limit: int | None
    decoder_start_token_id: int
    eos_token_id: int
    source_language: str | None
    target_language: str | None
    directions: list[str] | None

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(*(getattr(config, name) for name in cls._fields))


class Choice(NamedTuple):
    """Which backend decodes, and why."""

    name: str  # "kernels", "torch" or "plain"
    reason: str

    def __str__(self) -> str:
        return f"{self.name}, as {self.reason}"


class Decoding:
    """A backend's way to search and to score. A subclass says how the steps of a batch are computed."""

    facts: ModelFacts
    choice: Choice
    rows_in_batch = 64  # hypotheses; on a CPU, more would push a step out of the processor's cache

    def search(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None = None,
        prefixes: Sentences | None = None,
        with_scores: bool = True,
    ) -> list[list[Hypothesis]]:
        """Each source's best translations, best first. Samples have no score, and others may lack one
        unless it is asked for: it is then NaN.
        """
        _check_ids(sources, self.facts.vocab_size)
        _check_ids(prefixes or [[options.start_token]], self.facts.output_vocab_size)
        if not options.sampling:
            return self.search_each(sources, options, batch_size, prefixes, None, with_scores)
        count = options.num_results  # each sample is a sentence of its own
        sources, prefixes = repeat_each(count, sources), repeat_each(count, prefixes or ())
        found = self.search_each(
            sources, replace(options, num_results=1), batch_size, prefixes, new_seeds(len(sources)), False
        )
        return [
            [Hypothesis(sample.tokens, math.nan) for one in found[start : start + count] for sample in one]
            for start in range(0, len(found), count)
        ]

    def search_each(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None,
        prefixes: Sentences | None,
        seeds: Sequence[int] | None,
        with_scores: bool,
    ) -> list[list[Hypothesis]]:
        """A backend may have a quicker way than search.py's."""
        return self.search_in_steps(sources, options, batch_size, prefixes, seeds)

    def search_with_scores(
        self, sources: Sentences, options: SearchOptions, prefixes: Sentences, record: Record
    ) -> list[list[Hypothesis]] | None:
        """Fills the record's scores and origins, if the backend has a quick way to."""
        return None

    def search_in_steps(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None,
        prefixes: Sentences | None,
        seeds: Sequence[int] | None,
        wrap: Callable[[Steps, list[int]], Steps] = lambda steps, batch: steps,
    ) -> list[list[Hypothesis]]:
        """With search.py, on the steps that `wrap` makes of each batch's."""

        def work(steps: Steps, batch: list[int]) -> list[list[Hypothesis]]:
            lengths = [len(sources[index]) for index in batch]
            own: Any = [rows and [rows[index] for index in batch] for rows in (prefixes, seeds)]
            return beam_search(wrap(steps, batch), lengths, options, *own)

        return self.in_batches(work, sources, options.num_beams, batch_size)

    def score(self, sources: Sentences, targets: Sentences) -> list[list[float]]:
        """The log-probability of each target token, given the source and the tokens before it."""

        def work(steps: Steps, batch: list[int]) -> list[list[float]]:
            return steps.score(self.facts.decoder_start_token_id, [targets[index] for index in batch])

        _check_ids(sources, self.facts.vocab_size)
        _check_ids(targets, self.facts.output_vocab_size)
        return self.in_batches(work, sources, 1, None)

    def source_attention(
        self, sources: Sentences, targets: Sentences, reduce: Callable[[Any], Result]
    ) -> list[Result]:
        """`reduce` gets each pair's weights of all the decoder's heads, [heads, target, source]."""

        def work(steps: Any, batch: list[int]) -> list[Result]:
            own = [targets[index] for index in batch]
            return list(map(reduce, steps.source_attention(self.facts.decoder_start_token_id, own)))

        return self.in_batches(work, sources, 1, None)

    def workers(self) -> int:
        """How many batches run at once."""
        return 1

    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        """Calls `work` on each batch, with steps that have encoded its sources."""
        raise NotImplementedError

    def in_batches(
        self, work: Callable[[Steps, list[int]], list], sources: Sentences, beams: int, batch_size: int | None
    ) -> list:
        """`work` gives a result for each sentence of a batch. They return in the order of the sources."""
        rows_each = max(FEWEST_ROWS_FOR_A_WORKER, -(-len(sources) // self.workers()) * beams)

        def size(longest: int) -> int:
            fitting = self.rows_in_batch * TOKENS_PER_ROW // max(TOKENS_PER_ROW, longest)
            return batch_size or min(fitting, rows_each) // beams

        batches = batches_by_length(sources, size)
        results: list = [None] * len(sources)
        for batch, batch_results in zip(batches, self.run_batches(work, sources, batches), strict=True):
            for index, result in zip(batch, batch_results, strict=True):
                results[index] = result
        return results


def batches_by_length(sources: Sentences, size: Callable[[int], int]) -> list[list[int]]:
    """The sources' indices, longest first so that workers finish together. `size` gets a batch's longest."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    batches, start = [], 0
    while start < len(order):
        batches.append(order[start : start + max(1, size(len(sources[order[start]])))])
        start += len(batches[-1])
    return batches


def repeat_each(count: int, items: Sequence[Any]) -> list[Any]:
    return [item for item in items for _ in range(count)]


def _check_ids(sentences: Sentences, vocab_size: int) -> None:
    if any(ids and (min(ids) < 0 or max(ids) >= vocab_size) for ids in sentences):
        raise IndexError(f"A token id lies outside the model's vocabulary of {vocab_size} tokens.")
