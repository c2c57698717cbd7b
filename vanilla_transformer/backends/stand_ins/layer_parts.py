"""The stand-ins for a small model's whole layers.

Between two kernels, Python finds the caches cold, and the other cores wait. With one call from torch for a
layer in the place of up to eleven, a step of the tiny model is a twentieth quicker.
"""

from typing import Any

from torch import Tensor

from vanilla_transformer.backends.stand_ins.attention_parts import FusedAttention, trial_scope
from vanilla_transformer.backends.stand_ins.stand_in import (
    Pass,
    are_the_same,
    kernel_module,
    suits_our_product,
)
from vanilla_transformer.backends.tracing.architecture import (
    MEMORY,
    NOT_THE_PAPERS,
    OWN,
    Sublayer,
    find_sublayers,
)
from vanilla_transformer.backends.tracing.symbols import Node
from vanilla_transformer.model.scope import Layout, no_cache
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import Unsupported

LARGEST_JOINED_WEIGHT = 2**17  # values; copying a larger one would cost more than one product saves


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
            result = self.trace(shapes[:sides], *scopes[:sides])
            start, found = find_sublayers(result, lambda node: _is_input(node, MEMORY))
            sublayers = tuple(sublayer for sublayer, _ in found)
            if not (found and _is_input(start, OWN) and all(map(_suits_the_kernels, sublayers))):
                raise Unsupported(NOT_THE_PAPERS)
            formulas.append((sublayers, *(array for _, arrays in found for array in arrays)))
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


def _suits_the_kernels(sublayer: Sublayer) -> bool:
    """A trace names a given mask by the place of its scope."""
    if any(width % processor().lanes for width in sublayer.head_sizes[1:]):
        raise Unsupported("its heads do not fill the processor's vectors")
    return sublayer.activation in (None, "relu") and sublayer.mask == sublayer.attends_to


def _is_input(node: Node, place: int) -> bool:
    return (node.kind, node.settings) == ("input", (place,))
