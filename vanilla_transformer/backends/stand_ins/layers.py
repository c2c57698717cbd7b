"""A whole layer as one torch function: its sublayers' passes in a row, and back again."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from vanilla_transformer.backends.stand_ins.functions import (
    AddNormPasses,
    AttentionPasses,
    Differentiable,
    dense,
)
from vanilla_transformer.backends.stand_ins.linears import LinearPasses
from vanilla_transformer.backends.tracing.architecture import MEMORY, OWN, Sublayer
from vanilla_transformer.model.scope import Scope
from vanilla_transformer.runtime.products.packed import Kind


def layer(
    kind: Kind,
    sublayers: Sequence[Sublayer],
    scopes: Sequence[Scope],
    rows: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> Tensor:
    """`rows` are the layer's input and, in the decoder, the memory."""
    return Differentiable.apply(LayerPasses(kind, sublayers, scopes), *map(dense, rows), *parameters)


class JoinedLinearPasses(LinearPasses):
    """Several layers that read one input, as one product."""

    def forward(self, x: Tensor, *parameters: Any) -> tuple[Tensor, list[Tensor]]:
        weights, self.widths = parameters[::2], [bias.shape[0] for bias in parameters[1::2]]
        result = super().forward(x, torch.cat(weights), torch.cat(parameters[1::2]))
        self.layers[0].trains_weight = any(weight.requires_grad for weight in weights)
        return result

    def backward(self, gradient: Tensor, *kept: Tensor, onto: Tensor | None = None) -> list[Any]:
        for_x, *joined = super().backward(gradient, *kept, onto=onto)
        apart = ([None] * len(self.widths) if x is None else x.split_with_sizes(self.widths) for x in joined)
        return [for_x, *(part for pair in zip(*apart, strict=True) for part in pair)]


class LayerPasses:
    def __init__(self, kind: Kind, sublayers: Sequence[Sublayer], scopes: Sequence[Scope]) -> None:
        self.kind, self.sublayers, self.scopes = kind, sublayers, scopes
        self.tape: list[tuple[Any, slice]] = []  # the passes so far, and where their kept tensors are

    def forward(self, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        kept: list[Tensor] = []
        x, parameters, kind = inputs[OWN], iter(inputs[len(self.scopes) :]), self.kind

        def run(passes: Any, parameter_count: int, *rows: Tensor) -> Tensor:
            out, own = passes.forward(*rows, *map(dense, islice(parameters, parameter_count)))
            self.tape.append((passes, slice(len(kept), len(kept) + len(own))))
            kept.extend(own)
            return out

        for epsilon, dropout, side, head_sizes, scale, *_ in self.sublayers:
            if side is None:
                update = run(LinearPasses(kind), 4, x)
            else:
                if side == OWN:
                    rows = [run(JoinedLinearPasses(kind), 6, x)]
                else:
                    rows = [run(LinearPasses(kind), 2, x), run(JoinedLinearPasses(kind), 4, inputs[MEMORY])]
                attended = run(AttentionPasses(self.scopes[side], head_sizes, scale), 0, *rows)
                update = run(LinearPasses(kind), 2, attended)
            x = run(AddNormPasses(epsilon, dropout), 2, x, update)
        return x, kept

    def backward(self, gradient: Tensor, *kept: Tensor) -> list[Tensor | None]:
        tape, for_memory = reversed(self.tape), None
        for_parameters: list[Tensor | None] = []

        def back(gradient: Tensor, row_count: int = 1, **options: Any) -> list[Tensor]:
            passes, own = next(tape)
            gradients = passes.backward(gradient, *kept[own], **options)
            for_parameters[:0] = gradients[row_count:]
            return gradients[:row_count]

        for sublayer in reversed(self.sublayers):
            residual, gradient = back(gradient, 2)
            if sublayer.attends_to is not None:
                (gradient,) = back(gradient)
                gradient, *for_keys_and_values = back(gradient, 2)
                if sublayer.attends_to == MEMORY:
                    (for_memory,) = back(for_keys_and_values[0], onto=for_memory)
            (gradient,) = back(gradient, onto=residual)
        return [*[gradient, for_memory][: len(self.scopes)], *for_parameters]
