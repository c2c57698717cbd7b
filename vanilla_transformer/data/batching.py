"""Batches that hold a number of tokens rather than a number of sentences (section 5.1)."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from vanilla_transformer.errors import UserError

LENGTH_NOISE = 0.15  # pairs whose lengths differ by about this share can meet in a batch
SPARE_BATCHES = 0.005  # how tightly an epoch packs is a matter of luck, so allow this share more batches
PACKING_ATTEMPTS = 8


class TokenBatchSampler:
    """Yields lists of indices: each pair once an epoch, at most `max_tokens` real tokens on either side.

    Pairs of similar length share a batch, with new neighbours in every epoch. With `mixes_lengths` any pairs
    do: each batch is then a fair sample, which learns faster wherever padding costs nothing.

    The batches depend only on `seed` and the epoch. Their number never changes (Trainer reads it once) and
    is a multiple of `multiple_of`, so they can be dealt to that many processes with none left over.
    """

    def __init__(
        self,
        source_lengths: ArrayLike,
        target_lengths: ArrayLike,
        max_tokens: int,
        seed: int,
        multiple_of: int = 1,
        mixes_lengths: bool = False,
    ) -> None:
        self.lengths = np.stack([np.asarray(side, np.int32) for side in (source_lengths, target_lengths)])
        self.max_tokens, self.mixes_lengths = max_tokens, mixes_lengths
        self.seed = seed
        self.epoch = 0
        pairs = self.lengths.shape[1]
        longest = self.lengths.max(initial=0)
        if longest > max_tokens:
            raise UserError(
                f"A sentence of {longest} tokens does not fit a batch of {max_tokens}: use larger batches."
            )
        needed = len(self._pack(np.random.default_rng(seed))[1])
        wanted = math.ceil(int(needed * (1 + SPARE_BATCHES)) / multiple_of) * multiple_of
        self.num_batches = min(wanted, pairs - pairs % multiple_of)
        if self.num_batches < needed:
            raise UserError(
                f"{pairs} pairs cannot be dealt evenly to {multiple_of} batches a step: "
                "use more data, or fewer processes and accumulation steps."
            )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.num_batches

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self.seed, self.epoch, 1])
        for _ in range(PACKING_ATTEMPTS):
            order, ends = self._pack(random)
            if len(ends) <= self.num_batches:
                break
        else:  # the packing that set the number of batches is sure to fit
            order, ends = self._pack(np.random.default_rng(self.seed))
        bounds = _halve_largest(np.array([0, *ends]), self.num_batches)
        for batch in random.permutation(self.num_batches):
            yield order[bounds[batch] : bounds[batch + 1]].tolist()

    def _pack(self, random: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """Put the pairs in order and fill batches in turn: the order, and each batch's end."""
        noise = random.uniform(1 - LENGTH_NOISE, 1 + LENGTH_NOISE, self.lengths.shape[1])
        order = np.argsort(noise if self.mixes_lengths else self.lengths.max(axis=0) * noise, kind="stable")
        totals = [
            np.cumulative_sum(side[order], dtype=np.int64, include_initial=True) for side in self.lengths
        ]
        ends, end = [], 0
        while end < len(order):
            end = min(int(total.searchsorted(total[end] + self.max_tokens, "right")) - 1 for total in totals)
            ends.append(end)
        return order, ends


def _halve_largest(bounds: np.ndarray, num_batches: int) -> np.ndarray:
    """Cut the batches with the most pairs in two until `bounds` marks out `num_batches` of them."""
    while (missing := num_batches - (len(bounds) - 1)) > 0:
        sizes = np.diff(bounds)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        bounds = np.union1d(bounds, bounds[largest] + sizes[largest] // 2)
    return bounds
