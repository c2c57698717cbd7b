"""What a search chose from at each step, for `output_scores` and `output_logits`."""

from collections.abc import Sequence

import numpy as np

from .search import SearchOptions


def reports_log_probs(options: SearchOptions) -> bool:
    """As in transformers, the scores of a plain greedy search are its logits."""
    return options.renormalize or options.num_beams > 1


class Record:
    """Tables by name and step. Each has a row for every beam of every sentence, and unused rows are zeros.

    A row's origin is its parent's rank in the beam, times the vocabulary's size, plus its last token.
    Threads share a record, and each writes the rows of its own sentences.
    """

    def __init__(self, sentences: int, beams: int, vocabulary: int) -> None:
        self.rows, self.beams, self.vocabulary = sentences * beams, beams, vocabulary
        self.tables: dict[str, dict[int, np.ndarray]] = {"scores": {}, "logits": {}}
        self._origins: dict[int, np.ndarray] = {}

    def table(self, name: str, step: int) -> np.ndarray:
        steps = self.tables[name]
        if step not in steps:
            steps.setdefault(step, np.zeros((self.rows, self.vocabulary), np.float32))
        return steps[step]

    def origins(self, step: int) -> np.ndarray:
        return self._origins.setdefault(step, np.full(self.rows, -1, np.int64))

    def path(self, sentence: int, tokens: Sequence[int]) -> list[int]:
        """The row from which each of a hypothesis's tokens was chosen."""
        first, ranks = sentence * self.beams, [0]
        for step, token in enumerate(tokens[:-1], start=1):
            origins = self._origins[step][first : first + self.beams].tolist()
            ranks.append(origins.index(ranks[-1] * self.vocabulary + token))
        return [first + rank for rank in ranks[: len(tokens)]]
