"""A model's search on the GPU's kernels. Torch does what they do not cover, such as sampling and scoring."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.tracing.architecture import NOT_THE_PAPERS, find_stacks
from vanilla_transformer.backends.tracing.whole_model import trace_logits, traced_length
from vanilla_transformer.model.decoding import Choice, Decoding, ModelFacts, Sentences
from vanilla_transformer.model.probing import has_hooks
from vanilla_transformer.model.search import Hypothesis, SearchOptions
from vanilla_transformer.model.steps import ROWS_IN_BATCH_OFF_THE_CPU, TorchDecoding
from vanilla_transformer.runtime.driving import kernel_search
from vanilla_transformer.runtime.program import Unsupported


class Searches:
    """What is known of one model, and its search in the latest type. It must not refer to the model."""

    def __init__(self, model: Any) -> None:
        if any(map(has_hooks, model.modules())):
            raise Unsupported("it has hooks")
        logits = trace_logits(model)
        if logits.kind != "linear":
            raise Unsupported(NOT_THE_PAPERS)
        self.found = find_stacks(logits.inputs[0])[:2], logits.arrays, traced_length(model)
        self.latest: Any = None
        self.lock = threading.Lock()

    def in_dtype(self, dtype: torch.dtype) -> Any:
        if dtype not in support.DTYPES:
            raise Unsupported(f"its weights are {dtype}")
        with self.lock:
            search = self.latest
            if search is None or search.weights.dtype != dtype or search.weights.have_moved():
                with torch.inference_mode(False), torch.no_grad():
                    search = self.latest = support.gpu_module("gpu_search").GpuSearch(*self.found, dtype)
        return search


class GpuDecoding(Decoding):
    rows_in_batch = ROWS_IN_BATCH_OFF_THE_CPU

    def __init__(self, model: Any, searches: Searches) -> None:
        self.model, self.searches, self.facts = model, searches, ModelFacts.of(model.config)
        self.choice = Choice("kernels", "the model's code is the paper's, for which the GPU has them")

    @cached_property
    def on_torch(self) -> TorchDecoding:
        return TorchDecoding(self.model, "the GPU's kernels do not cover this")

    def search_each(
        self,
        sources: Sentences,
        options: SearchOptions,
        batch_size: int | None,
        prefixes: Sentences | None,
        seeds: Sequence[int] | None,
        with_scores: bool,
    ) -> list[list[Hypothesis]]:
        search = self.searches.in_dtype(support.computing_dtype(next(self.model.parameters())))
        if kernel_search.covers(options, prefixes) and search.covers(sources, options):
            return search.search(sources, options, batch_size)
        return super().search_each(sources, options, batch_size, prefixes, seeds, with_scores)

    def run_batches(self, *arguments: Any) -> Any:
        return self.on_torch.run_batches(*arguments)
