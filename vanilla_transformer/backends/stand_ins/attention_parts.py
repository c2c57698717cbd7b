"""The stand-in for attention."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vanilla_transformer.backends.stand_ins.launching import suits_the_kernels
from vanilla_transformer.backends.stand_ins.stand_in import (
    LONGEST_FOR_CPU_KERNEL,
    Pass,
    StandIn,
    are_the_same,
    kernel_module,
)
from vanilla_transformer.backends.tracing.architecture import NOT_THE_PAPERS
from vanilla_transformer.backends.tracing.symbols import Node
from vanilla_transformer.model.scope import Layout, Scope
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.program import Unsupported

_choosing = threading.Lock()  # torch's choice of kernels is one for the whole process


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """torch prefers it on new cards, but it plans anew for each shape, and so for most batches."""
    with _choosing, sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


class FusedAttention(StandIn):
    summary = "torch's fused attention, or in training on a CPU a kernel that skips padding"
    input_count = 4
    longest_traced = LONGEST_FOR_CPU_KERNEL

    def is_wanted(self, products: Kind | None) -> bool:
        return True

    def recognize(self, tokens: int) -> tuple:
        """The code may treat self-attention, cross-attention and a decoding step differently."""
        own, other = Layout(1, tokens), Layout(1, tokens + 1)
        calls = (own, own, tokens), (own, own, 1), (own, other, 1), (Layout(1, 1), other, 1)
        first, *others = (self._recognize_call(trial_scope(*call)) for call in calls)
        if not all(are_the_same(formula, first) for formula in others):
            raise Unsupported("what it computes depends on the kind of attention")
        return first

    def _recognize_call(self, scope: Scope) -> tuple:
        queries, keys = scope.queries, scope.keys
        sides = (queries, self.config.d_k), (keys, self.config.d_k), (keys, self.config.d_v)
        shapes = [(layout.length, self.config.num_heads * width) for layout, width in sides]
        match self.trace(shapes, scope):
            case Node("attend", inputs, settings=[count, scale, 0]):
                if [(x.kind, x.settings) for x in inputs] == [("input", (place,)) for place in range(3)]:
                    return count, scale
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (heads, scale), rows, scope = self.formula, inputs[:3], inputs[3]
        if not self._suits(scope) or rows[0].shape[1:] != (heads * self.config.d_k,):
            return None
        if (
            all(x.dim() == 2 for x in rows)
            and rows[0].shape[1] == rows[1].shape[1]
            and self._suits_the_kernel(scope, *rows)
        ):
            sizes = heads, self.config.d_k, rows[2].shape[1] // heads
            return kernel_module("functions").packed_attention(scope, sizes, scale, *rows).to(rows[0].dtype)
        layouts = scope.queries, scope.keys, scope.keys
        queries, keys, values = [
            layout.split_heads(x, heads) for layout, x in zip(layouts, rows, strict=True)
        ]
        with _without_cudnn() if queries.is_cuda else nullcontext():
            attended = nn.functional.scaled_dot_product_attention(
                queries, keys, values, scope.mask, scale=scale
            )
        return scope.queries.concatenate_heads(attended)

    def _suits(self, scope: Any) -> bool:
        if type(scope) is not Scope or scope.maps is not None or scope.mask is None:
            return False
        return scope.mask.dtype == torch.bool and self._holds_for(
            max(scope.queries.length, scope.mask.shape[-1])
        )

    def _suits_the_kernel(self, scope: Scope, *rows: Tensor) -> bool:
        is_packed = scope.queries.starts is not None and scope.keys.length <= LONGEST_FOR_CPU_KERNEL
        return (
            is_packed
            and suits_the_kernels(*rows)
            and kernel_module("functions").suits_packed_attention(scope, *rows)
        )

    def _holds_for(self, length: int) -> bool:
        """A window, say, would show only on a sentence that is longer than it."""
        if length > self.longest_traced:
            longer = length + length // 2
            try:
                if not are_the_same(self.recognize(longer), self.formula):
                    raise Unsupported("what it computes depends on the length of the sentence")
            except Unsupported as reason:
                self.formula = str(reason)
                return False
            self.longest_traced = longer
        return True


def trial_scope(queries: Layout, keys: Layout, mask_rows: int) -> Scope:
    """Any mask would do that the module's code could not arrive at by itself."""
    seeded = torch.Generator().manual_seed(0)
    mask = torch.rand(1, 1, mask_rows, keys.length, generator=seeded, device="cpu") < 0.7
    mask[..., 0], mask[..., -1] = False, True
    return Scope(queries, keys, mask)
