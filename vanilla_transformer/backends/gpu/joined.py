"""A model's arrays as the GPU's passes use them: linears that read the same rows are joined into one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.gpu.operations import round_up
from vanilla_transformer.backends.tracing.architecture import MEMORY, Embedding, Stack, Sublayer
from vanilla_transformer.runtime.program import Unsupported

WIDEST_HEAD, WIDEST_ROW = 128, 8192
Pair = tuple[Tensor, Tensor]  # a weight and a bias


class Block(NamedTuple):
    sublayer: Sublayer
    first: Pair  # queries, keys and values; or queries alone; or a feed-forward network's first linear
    last: Pair
    norm: Pair
    memory_column: int  # where its keys start in the projected memory


class JoinedStack(NamedTuple):
    embedding: Embedding
    blocks: list[Block]


class Joined(NamedTuple):
    encoder: JoinedStack
    decoder: JoinedStack
    memory: Pair  # gives the keys and values of all the decoder's attention to the source


def join(
    stacks: Sequence[Stack], place: Callable[[Sequence[Tensor]], Tensor], keep: Callable[[Tensor], Any]
) -> Joined:
    """`place` gives what stands for some linears' weights or biases, and `keep` for any other array."""
    of_memory: list[Tensor] = []

    def linear(arrays: Sequence[Tensor]) -> Pair:
        return place(arrays[::2]), place(arrays[1::2])

    def block(sublayer: Sublayer, arrays: tuple) -> Block:
        first, column = arrays[:-4], sum(map(len, of_memory[::2]))
        if max(sublayer.head_sizes[1:]) > WIDEST_HEAD or len(arrays[-1]) > WIDEST_ROW:
            raise Unsupported("its heads or its rows are too wide for the GPU's kernels")
        if sublayer.attends_to == MEMORY:
            of_memory.extend(first[2:])
            first = first[:2]
        return Block(
            sublayer, linear(first), linear(arrays[-4:-2]), (keep(arrays[-2]), keep(arrays[-1])), column
        )

    encoder, decoder = (
        JoinedStack(
            embedding._replace(tokens=keep(embedding.tokens), positions=keep(embedding.positions)),
            [block(*found) for found in sublayers],
        )
        for embedding, sublayers in stacks
    )
    return Joined(encoder, decoder, linear(of_memory))


class Weights:
    """The linears' are copies in the type that they compute in. `refresh` reads them all anew, so no
    change to a weight can be missed.
    """

    def __init__(self, stacks: Sequence[Stack], dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, stacks[0].embedding.tokens.device
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._parameters: list[Tensor] = []
        self._addresses: list[int] = []
        self.joined = join(stacks, self.copy_of, self._itself)

    def copy_of(self, arrays: Sequence[Tensor], multiple: int = 1) -> Tensor:
        """Padded with zeros to a multiple of that many rows."""
        sizes = [len(array) for array in arrays]
        shape = round_up(sum(sizes), multiple), *arrays[0].shape[1:]
        copy = torch.zeros(shape, dtype=self.dtype, device=self.device)
        self._originals += map(self._itself, arrays)
        self._copies += copy[: sum(sizes)].split(sizes)
        return copy

    def _itself(self, array: Tensor) -> Tensor:
        if not isinstance(array, nn.Parameter):
            return array.to(self.device)
        if type(array) is not nn.Parameter or array.device != self.device or not array.is_contiguous():
            raise Unsupported("its weights are not plain tensors on one GPU")
        self._parameters.append(array)
        self._addresses.append(array.data_ptr())
        return array

    def have_moved(self) -> bool:
        """A recording would still read them where they were."""
        return list(map(Tensor.data_ptr, self._parameters)) != self._addresses

    def refresh(self) -> None:
        torch._foreach_copy_(self._copies, self._originals)


class Gradients:
    """In float32, in one block. A parameter that serves in several layers has a place for each."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self.parameters: list[Tensor] = []
        self._lay_out(stacks, lambda start, shape: self.parameters[0])  # only to count
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self.block = self.parameters[0].new_empty(sum(self._sizes), dtype=torch.float32)
        self.joined = self._lay_out(
            stacks, lambda start, shape: self.block[start:][: shape.numel()].view(shape)
        )

    def _lay_out(self, stacks: Sequence[Stack], view: Callable[[int, torch.Size], Tensor]) -> Joined:
        self.parameters, kept = [], {}

        def place(arrays: Sequence[Tensor]) -> Tensor:
            start = sum(parameter.numel() for parameter in self.parameters)
            self.parameters += arrays
            return view(start, torch.Size([sum(map(len, arrays)), *arrays[0].shape[1:]]))

        def keep(array: Tensor) -> Tensor | None:
            if isinstance(array, nn.Parameter) and id(array) not in kept:  # the kernels add to these
                kept[id(array)] = place([array])
            return kept.get(id(array))

        return join(stacks, place, keep)

    def copies(self) -> list[Tensor]:
        """One for each of `parameters`."""
        parts = self.block.clone().split(self._sizes)
        return [
            part if own.dim() == 1 else part.view_as(own)
            for part, own in zip(parts, self.parameters, strict=True)
        ]
