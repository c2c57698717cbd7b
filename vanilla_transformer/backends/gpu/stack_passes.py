"""The encoder and the decoder on packed rows, forward and backward."""

from collections.abc import Callable, Iterator
from itertools import count

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.gpu import operations
from vanilla_transformer.backends.gpu.joined import Block, Joined, JoinedStack, Pair
from vanilla_transformer.backends.gpu.operations import Noise, Rows
from vanilla_transformer.backends.tracing.architecture import MEMORY, OWN

Attention = Callable[[Block, Tensor], Tensor]  # from the result of a block's first linear


def linear(x: Tensor, arrays: Pair, out: Tensor | None = None) -> Tensor:
    return torch.addmm(arrays[1], x, arrays[0].T, out=out)


def columns_of(block: Block, projected: Tensor, memory: Tensor | None) -> tuple[Tensor, ...]:
    """The queries, the keys and the values; or their gradients, or their biases'."""
    heads, d_k, d_v = block.sublayer.head_sizes
    keys, start = (
        (projected, heads * d_k) if block.sublayer.attends_to == OWN else (memory, block.memory_column)
    )
    assert keys is not None
    return projected, keys[..., start:], keys[..., start + heads * d_k :]


class Forward:
    """One pass. With seeds it is for training: it drops values, and keeps what the backward pass needs."""

    def __init__(self, weights: Joined, dtype: torch.dtype, seeds: Tensor | None = None) -> None:
        self.weights, self.dtype, self.seeds, self.sites = weights, dtype, seeds, count()
        self.kept: list[Tensor] = []

    def both_stacks(self, source: Rows, target: Rows) -> tuple[Tensor, Tensor]:
        """The memory, and the decoder's output."""
        memory = self.encode(source)
        projected = linear(memory, self.weights.memory)
        hidden = self.stack(self.weights.decoder, target, self._attention(target, projected))
        self._keep(memory, projected)
        return memory, hidden

    def encode(self, source: Rows) -> Tensor:
        return self.stack(self.weights.encoder, source, self._attention(source, None))

    def stack(self, stack: JoinedStack, rows: Rows, attention: Attention) -> Tensor:
        x = operations.embed(stack.embedding, rows, self.dtype, self._noise(stack.embedding.dropout))
        for block in stack.blocks:
            sublayer, (weight, bias) = block.sublayer, block.first
            if sublayer.activation == "relu":  # as the product is stored
                first = hidden = torch._addmm_activation(bias, x, weight.T)
            else:
                first = linear(x, block.first)
                activation = sublayer.activation and getattr(nn.functional, sublayer.activation)
                hidden = activation(first) if activation else attention(block, first)
            update = linear(hidden, block.last)
            self._keep(x, first, hidden, update)
            x = operations.add_norm(x, update, block.norm, sublayer.epsilon, self._noise(sublayer.dropout))
        return x

    def _attention(self, rows: Rows, memory: Tensor | None) -> Attention:
        def attention(block: Block, projected: Tensor) -> Tensor:
            qkv = columns_of(block, projected, memory)
            out, log_sums = operations.attend(block.sublayer, qkv, _keys_span(block, rows))
            self._keep(log_sums)
            return out

        return attention

    def _noise(self, rate: float) -> Noise:
        return Noise() if self.seeds is None else Noise(self.seeds, next(self.sites), float(rate))

    def _keep(self, *tensors: Tensor) -> None:
        if self.seeds is not None:
            self.kept += tensors


def dropout_sites(weights: Joined) -> int:
    return sum(len(stack.blocks) + 1 for stack in weights[:2])


def _keys_span(block: Block, rows: Rows) -> tuple[Tensor, Tensor]:
    is_own = block.sublayer.attends_to == OWN
    return (rows.keys_first, rows.keys_stop) if is_own else (rows.other_first, rows.other_stop)


class Backward:
    """Fills `sums`, which start at zero. It changes nothing that was kept, so it can be run again."""

    def __init__(self, weights: Joined, sums: Joined, seeds: Tensor, kept: list[Tensor]) -> None:
        self.weights, self.sums, self.seeds = weights, sums, seeds
        self.sites, self.kept = reversed(range(dropout_sites(weights))), reversed(kept)

    def both_stacks(self, source: Rows, target: Rows, for_memory: Tensor, for_hidden: Tensor) -> None:
        self.source, (self.projected, memory) = source, self._take(2)
        self.for_projected = torch.empty_like(self.projected)
        self._stack(self.weights.decoder, self.sums.decoder, target, for_hidden)
        operations.multiply_in_float32(self.for_projected.T, memory, self.sums.memory[0])
        for_memory = torch.addmm(for_memory, self.for_projected, self.weights.memory[0])
        self._stack(self.weights.encoder, self.sums.encoder, source, for_memory)

    def _stack(self, stack: JoinedStack, all_sums: JoinedStack, rows: Rows, gradient: Tensor) -> None:
        for block, sums in zip(stack.blocks[::-1], all_sums.blocks[::-1], strict=True):
            sublayer, (total, hidden, first, x) = block.sublayer, self._take(4)
            noise, small_sums = self._noise(sublayer.dropout), (*sums.norm, sums.last[1])
            for_x, for_update = operations.add_norm_backward(
                gradient, total, block.norm[0], sublayer.epsilon, noise, small_sums
            )
            operations.multiply_in_float32(for_update.T, hidden, sums.last[0])
            for_hidden = for_update @ block.last[0]
            if sublayer.activation == "relu":
                for_first = operations.relu_backward(for_hidden, hidden, sums.first[1])
            elif sublayer.activation:
                for_first = getattr(torch.ops.aten, f"{sublayer.activation}_backward")(for_hidden, first)
                torch.sum(for_first, dim=0, dtype=torch.float32, out=sums.first[1])
            else:
                for_first = self._attention(block, sums, rows, for_hidden, first, hidden)
            operations.multiply_in_float32(for_first.T, x, sums.first[0])
            gradient = for_x.addmm_(for_first, block.first[0])
        operations.embed_backward(gradient, all_sums.embedding, rows, self._noise(stack.embedding.dropout))

    def _attention(
        self, block: Block, sums: Block, rows: Rows, gradient: Tensor, first: Tensor, out: Tensor
    ) -> Tensor:
        for_first, queries_span = torch.empty_like(first), (rows.queries_first, rows.queries_stop)
        if block.sublayer.attends_to == MEMORY:
            queries_span = self.source.other_first, self.source.other_stop
        operations.attend_backward(
            block.sublayer,
            gradient,
            columns_of(block, first, self.projected),
            (out, next(self.kept)),
            (_keys_span(block, rows), queries_span),
            columns_of(block, for_first, self.for_projected),
            columns_of(block, sums.first[1], self.sums.memory[1]),
        )
        return for_first

    def _take(self, number: int) -> Iterator[Tensor]:
        return (next(self.kept) for _ in range(number))

    def _noise(self, rate: float) -> Noise:
        return Noise(self.seeds, next(self.sites), float(rate))
