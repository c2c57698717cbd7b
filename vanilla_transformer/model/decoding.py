"""Searching and scoring any number of sentences, in batches of similar length."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .search import Hypothesis, SearchOptions, Steps, beam_search
from .steps import TorchSteps

Result = TypeVar("Result")
Sentences = Sequence[Sequence[int]]

ROWS_IN_BATCH = {"cpu": 64}  # hypotheses; more would push a step out of the processor's cache
LARGE_ROWS_IN_BATCH = 1024
TOKENS_PER_ROW = 64  # batches of longer sentences are smaller, which bounds their memory
FEWEST_ROWS_FOR_A_WORKER = 8


class Decoding:
    """Runs on torch's operators. The package's CPU kernels subclass it."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def search(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None = None,
        prefixes: Sentences | None = None,
    ) -> list[list[Hypothesis]]:
        """Each source's best translations, best first."""

        def work(steps: Steps, batch: list[int]) -> list[list[Hypothesis]]:
            lengths = [len(sources[index]) for index in batch]
            return beam_search(steps, lengths, options, prefixes and [prefixes[index] for index in batch])

        _check_ids(prefixes or [], self.model.config.output_vocab_size)
        return self._map(work, sources, options.num_beams, batch_size)

    def score(self, sources: Sentences, targets: Sentences) -> list[list[float]]:
        """The log-probability of each target token, given the source and the tokens before it."""

        def work(steps: Steps, batch: list[int]) -> list[list[float]]:
            scores: dict[int, list[float]] = {index: [] for index in batch}
            tokens, position = [self.model.config.decoder_start_token_id] * len(batch), 0
            while parents := [row for row, index in enumerate(batch) if position < len(targets[index])]:
                steps.advance(parents, [tokens[row] for row in parents])
                batch = [batch[row] for row in parents]
                tokens = [targets[index][position] for index in batch]
                log_probs = steps.logits().log_softmax(dim=1)[range(len(batch)), tokens]
                for index, log_prob in zip(batch, log_probs.tolist(), strict=True):
                    scores[index].append(log_prob)
                position += 1
            return list(scores.values())

        _check_ids(targets, self.model.config.output_vocab_size)
        return self._map(work, sources, 1, None)

    def workers(self) -> int:
        """How many batches run at once."""
        return 1

    @torch.no_grad()
    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        return [work(self.start([sources[index] for index in batch]), batch) for batch in batches]

    def start(self, sources: Sentences) -> Steps:
        return TorchSteps(self.model, sources)

    def _map(
        self, work: Callable[[Steps, list[int]], list], sources: Sentences, beams: int, batch_size: int | None
    ) -> list:
        _check_ids(sources, self.model.config.vocab_size)
        batches = self._batches(sources, beams, batch_size)
        results: list = [None] * len(sources)
        for batch, batch_results in zip(batches, self.run_batches(work, sources, batches), strict=True):
            for index, result in zip(batch, batch_results, strict=True):
                results[index] = result
        return results

    def _batches(self, sources: Sentences, beams: int, batch_size: int | None) -> list[list[int]]:
        """Longest first, so that workers finish together."""
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        rows = ROWS_IN_BATCH.get(self.model.device.type, LARGE_ROWS_IN_BATCH) if len(order) > 1 else 1
        rows_each = max(FEWEST_ROWS_FOR_A_WORKER, -(-len(order) // self.workers()) * beams)
        batches, start = [], 0
        while start < len(order):
            fitting = rows * TOKENS_PER_ROW // max(TOKENS_PER_ROW, len(sources[order[start]]))
            size = batch_size or max(1, min(fitting, rows_each) // beams)
            batches.append(order[start : start + size])
            start += size
        return batches


def _check_ids(sentences: Sentences, vocab_size: int) -> None:
    if any(ids and (min(ids) < 0 or max(ids) >= vocab_size) for ids in sentences):
        raise IndexError(f"A token id lies outside the model's vocabulary of {vocab_size} tokens.")
