"""The encoder and the decoder of a training step as one torch function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from vanilla_transformer.backends.gpu import operations
from vanilla_transformer.backends.gpu.joined import Gradients, Weights
from vanilla_transformer.backends.gpu.operations import ROW_MULTIPLE, Rows
from vanilla_transformer.backends.gpu.recorder import Recorder
from vanilla_transformer.backends.gpu.stack_passes import Backward, Forward, dropout_sites
from vanilla_transformer.backends.gpu.support import multiprocessors, on_device
from vanilla_transformer.backends.tracing.architecture import Stack

# A batch with more values than this for each multiprocessor keeps the GPU busy while the host launches.
MOST_RECORDED_VALUES = 2**16


class Batch:
    """Room for a batch of up to so many rows on each side, and for what passes in and out with it."""

    def __init__(self, weights: Weights, capacities: Sequence[int], is_recorded: bool) -> None:
        on_gpu: dict[str, Any] = {"device": weights.device, "dtype": torch.int32}
        self.capacity, self.recorder = min(capacities), Recorder(weights.device) if is_recorded else None
        self.tables = [torch.empty(len(Rows._fields), capacity, **on_gpu) for capacity in capacities]
        self.rows = [Rows(*table) for table in self.tables]
        self.seeds = torch.empty(dropout_sites(weights.joined), **on_gpu)
        self.incoming: list[Tensor] = []  # the gradients of the two outputs
        self.kept: list[Tensor] = []
        self.claim: StorageWeakRef | None = None  # lives while a backward pass may still need `kept`

    def is_free(self) -> bool:
        return self.claim is None or self.claim.expired()

    def run(self, name: str, work: Callable[[], Any]) -> Any:
        if self.recorder is None:
            return work()
        # A backward pass reads what its forward pass kept, and that lies elsewhere once it is recorded.
        return self.recorder.run(name if name == "forward" else (name, self.recorder.has("forward")), work)


class GpuTraining:
    def __init__(self, stacks: Sequence[Stack], dtype: torch.dtype) -> None:
        self.weights, self.gradients = Weights(stacks, dtype), Gradients(stacks)
        self.width = stacks[0].embedding.tokens.shape[1]
        self.most_recorded_rows = MOST_RECORDED_VALUES * multiprocessors(self.weights.device) // self.width
        self.recorded: Batch | None = None

    def __call__(self, ids: Sequence[Tensor], layouts: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """From the source's and the target's, the rows of the memory and of the decoder's output."""
        with on_device(self.weights.device):
            counts = [len(layout.cells) for layout in layouts]
            batch = self._room_for(counts)
            for side, stack in enumerate(self.weights.joined[:2]):
                own, other, vocabulary = layouts[side], layouts[1 - side], len(stack.embedding.tokens)
                operations.describe_rows(batch.tables[side], ids[side], own, other, vocabulary, side == 0)
            batch.seeds.random_()
            return BothStacks.apply(self, batch, counts, *self.gradients.parameters)

    def _room_for(self, counts: list[int]) -> Batch:
        """All small batches share one recording, which grows to fit the largest."""
        if max(counts) > self.most_recorded_rows or (self.recorded and not self.recorded.is_free()):
            return Batch(self.weights, [operations.round_up(count, ROW_MULTIPLE) for count in counts], False)
        if self.recorded is None or self.recorded.capacity < max(counts):
            self.recorded = Batch(self.weights, [operations.with_room(max(counts), ROW_MULTIPLE)] * 2, True)
        return self.recorded

    def forward(self, batch: Batch) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
        self.weights.refresh()
        forward = Forward(self.weights.joined, self.weights.dtype, batch.seeds)
        return forward.both_stacks(*batch.rows), forward.kept

    def backward(self, batch: Batch, kept: list[Tensor]) -> None:
        self.gradients.block.zero_()
        backward = Backward(self.weights.joined, self.gradients.joined, batch.seeds, kept)
        backward.both_stacks(batch.rows[0], batch.rows[1], *batch.incoming)


class BothStacks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: GpuTraining, batch: Batch, counts: list[int], *_: Tensor) -> tuple:
        outputs, kept = batch.run("forward", lambda: training.forward(batch))
        ctx.training, ctx.batch = training, batch
        ctx.set_materialize_grads(False)
        if batch.recorder:
            claim = torch.empty(1, device="cpu")
            batch.kept, batch.claim, kept = kept, StorageWeakRef(claim.untyped_storage()), [claim]
        ctx.save_for_backward(*kept)  # torch frees these after the backward pass, or with the loss
        return tuple(rows[:count].detach() for rows, count in zip(outputs, counts, strict=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        training, batch, saved = ctx.training, ctx.batch, list(ctx.saved_tensors)
        with on_device(training.weights.device):
            batch.incoming = batch.incoming or [
                table.new_empty((table.shape[1], training.width), dtype=training.weights.dtype)
                for table in batch.tables
            ]
            for rows, gradient in zip(batch.incoming, gradients, strict=True):
                rows[0 if gradient is None else len(gradient) :].zero_()
                if gradient is not None:
                    rows[: len(gradient)].copy_(gradient)
            batch.run("backward", lambda: training.backward(batch, batch.kept or saved))
            if not batch.recorder:
                batch.incoming = []
            return None, None, None, *training.gradients.copies()
