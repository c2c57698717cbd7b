"""Searching on the GPU's kernels, in batches that fit a share of its memory."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from vanilla_transformer.backends.gpu.joined import Weights
from vanilla_transformer.backends.gpu.seating import CHUNK, Head, Seating, Sizes, past_width
from vanilla_transformer.backends.gpu.support import on_device
from vanilla_transformer.backends.tracing.architecture import Stack
from vanilla_transformer.model.decoding import Sentences, batches_by_length
from vanilla_transformer.model.search import Hypothesis, SearchOptions

MOST_BEAMS, MOST_ROWS = 16, 8192
MEMORY_SHARE = 0.1  # of the card's
SMALLEST = Sizes(16, 64, 512, 2048)  # so that single sentences do not outgrow it, and lose their recordings


class GpuSearch:
    """For one model in one type. It keeps the memory of its largest batch, which its recordings refer to."""

    def __init__(self, stacks: Sequence[Stack], output: tuple, length: int, dtype: torch.dtype) -> None:
        self.weights, self.length, (weight, bias) = Weights(stacks, dtype), length, output
        has_bias = isinstance(bias, nn.Parameter) or bias.any()  # a trace fills in zeros
        padded_bias = self.weights.copy_of([bias], CHUNK) if has_bias else None
        self.head = Head(self.weights.copy_of([weight], CHUNK), padded_bias, len(weight))
        self.seating: Any = None
        self.lock = threading.Lock()
        device = self.weights.device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 2**30
        self.most_values = int(MEMORY_SHARE * memory / dtype.itemsize)

    def covers(self, sources: Sentences, options: SearchOptions) -> bool:
        longest = max(map(len, sources), default=0)
        forced = options.forced_first_token, options.forced_last_token
        return (
            not options.sampling
            and options.num_beams <= MOST_BEAMS
            and options.limit(0) > 0
            and max(longest, options.limit(longest)) <= self.length
            and all(token is None or 0 <= token < self.head.vocabulary for token in forced)
        )

    def search(
        self, sources: Sentences, options: SearchOptions, batch_size: int | None
    ) -> list[list[Hypothesis]]:
        joined, beams = self.weights.joined, options.num_beams
        in_slot = sum(map(past_width, joined.decoder.blocks))
        in_source_row = len(joined.memory[0]) + 2 * max(
            len(block.first[0]) for block in joined.encoder.blocks
        )

        def size(longest: int) -> int:
            values = longest * in_source_row + beams * (
                options.limit(longest) * in_slot + len(self.head.weight)
            )
            return batch_size or min(MOST_ROWS // beams, self.most_values // values)

        results: list = [None] * len(sources)
        for batch in batches_by_length(sources, size):
            own = [sources[index] for index in batch]
            for index, found in zip(batch, self._search_batch(own, options), strict=True):
                results[index] = found
        return results

    def _search_batch(self, sources: Sentences, options: SearchOptions) -> list[list[Hypothesis]]:
        lengths = list(map(len, sources))
        limits = list(map(options.limit, lengths))
        sizes = Sizes.needed(lengths, limits, options.num_beams)
        # Tensors that were made in inference mode could not be filled again outside it.
        with self.lock, on_device(self.weights.device), torch.inference_mode(False), torch.no_grad():
            old = self.seating.sizes if self.seating else Sizes(0, 0, 0, 0)
            if any(new > room for new, room in zip(sizes, old, strict=True)):
                self.seating = None  # frees it first
                self.seating = Seating(
                    self.weights, self.head, Sizes(*map(max, sizes, old, SMALLEST, strict=True)), self.length
                )
            return self.seating.search(sources, limits, options)
