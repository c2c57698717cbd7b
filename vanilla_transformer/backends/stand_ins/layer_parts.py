"""The stand-ins for a small model's whole layers.

Between two kernels, Python finds the caches cold, and the other cores wait. With one call from torch for a
layer in the place of up to eleven, a step of the tiny model is a twentieth quicker.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from vanilla_transformer.backends.stand_ins.attention_parts import FusedAttention, trial_scope
from vanilla_transformer.backends.stand_ins.stand_in import (
    NOT_THE_PAPERS,
    Pass,
    are_the_same,
    kernel_module,
    suits_our_product,
)
from vanilla_transformer.backends.tracing.symbols import Node
from vanilla_transformer.model.scope import Layout, no_cache
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import Unsupported

LARGEST_JOINED_WEIGHT = 2**17  # values; copying a larger one would cost more than one product saves
OWN, MEMORY = 0, 1  # the places of a layer's inputs, and of its scopes


class Sublayer(NamedTuple):
    """Attention or a feed-forward network, with the add-and-norm after it."""

    epsilon: float
    dropout: float
    attends_to: int | None = None  # None for a feed-forward network
    head_sizes: tuple[int, int, int] = (0, 0, 0)
    scale: float = 0.0


class FusedEncoderLayer(FusedAttention):
    summary = "on a CPU, the kernels of a small layer in one call"
    input_count = 2

    def is_wanted(self, products: Kind | None) -> bool:
        return (
            products is not None and self.module.training and self.config.d_model**2 <= LARGEST_JOINED_WEIGHT
        )

    def recognize(self, tokens: int) -> tuple:
        """The sublayers, and then all their parameters."""
        own, other, sides = Layout(1, tokens), Layout(1, tokens + 1), self.input_count // 2
        shapes, formulas = [(layout.length, self.config.d_model) for layout in (own, other)], []
        for mask_rows in (1, tokens):
            scopes = trial_scope(own, own, mask_rows), trial_scope(own, other, 1)
            found = list(_sublayers(self.trace(shapes[:sides], *scopes[:sides])))
            parameters = [array for _, arrays in found for array in arrays]
            formulas.append((tuple(sublayer for sublayer, _ in found), *parameters))
        if not (found and all(isinstance(array, nn.Parameter) for array in parameters)):
            raise Unsupported(NOT_THE_PAPERS)
        if not are_the_same(*formulas):
            raise Unsupported("what it computes depends on the kind of attention")
        return formulas[0]

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (sublayers, *parameters), sides = self.formula, self.input_count // 2
        rows, scopes = inputs[:sides], inputs[sides:]
        for side, (keys, scope) in enumerate(zip(rows, scopes, strict=True)):
            if not (
                self._suits(scope)
                and scope.cache is no_cache
                and (side == OWN) == (scope.queries is scope.keys)
                and suits_our_product(this_pass, keys, *parameters if side == OWN else ())
                and keys.shape[1] == self.config.d_model
                and self._suits_the_kernel(scope, rows[OWN], keys)
            ):
                return None
        return kernel_module("layers").layer(this_pass.products, sublayers, scopes, rows, parameters)


class FusedDecoderLayer(FusedEncoderLayer):
    input_count = 4


def _sublayers(result: Node) -> Iterator[tuple[Sublayer, tuple]]:
    """Those that lead to the result, first to last, each with its parameters."""
    match result:
        case Node("input", settings=[0]):
            return
        case Node("norm", [Node("add", [x, update])], norm, [epsilon]):
            rate = update.settings[0] if update.kind == "dropout" else 0.0
        case _:
            raise Unsupported(NOT_THE_PAPERS)
    yield from _sublayers(x)
    match update.inputs[0] if rate else update:
        case Node("linear", [Node("relu", [Node("linear", [read], first)])], last) if read is x and rate < 1:
            yield Sublayer(epsilon, rate), (*first, *last, *norm)
        case Node("linear", [Node("attend", linears, settings=[heads, scale, side])], last) if rate < 1:
            queries, keys, values = (
                linear.inputs[0] if linear.kind == "linear" else None for linear in linears
            )
            is_memory = keys is not None and (keys.kind, keys.settings) == ("input", (MEMORY,))
            reads_its_side = (side == OWN and keys is x) or (side == MEMORY and is_memory)
            if not (queries is x and keys is values and reads_its_side):
                raise Unsupported(NOT_THE_PAPERS)
            sizes = heads, linears[0].width // heads, linears[2].width // heads
            if any(width % processor().lanes for width in sizes[1:]):
                raise Unsupported("its heads do not fill the processor's vectors")
            projections = [array for linear in linears for array in linear.arrays]
            yield Sublayer(epsilon, rate, side, sizes, scale), (*projections, *last, *norm)
        case _:
            raise Unsupported(NOT_THE_PAPERS)
