"""The stand-ins. Each traces its part of the model first, and runs only if that is the formula it knows.

It takes the numbers in the formula, such as attention's scale, from the trace.
"""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.stand_ins.dropout import cheap_dropout
from vanilla_transformer.backends.stand_ins.fused_loss import Products, deferred_logits
from vanilla_transformer.backends.stand_ins.launching import suits_the_kernels
from vanilla_transformer.backends.tracing.operators import AS_GIVEN, tracing
from vanilla_transformer.backends.tracing.symbols import Node, as_rows, new_symbol
from vanilla_transformer.model.probing import has_hooks, is_compiling, on_trial
from vanilla_transformer.model.scope import Layout, Scope
from vanilla_transformer.model.watching import Unwatched
from vanilla_transformer.runtime.program import SOURCE, Unsupported

LONGEST_FOR_CPU_KERNEL = 256  # on longer sentences torch's blocked attention is faster
NOT_THE_PAPERS = "its code is not the paper's formula"


@dataclass(frozen=True)
class Pass:
    """The forward pass that this thread is in."""

    int16: bool
    loss_only: bool  # the caller will not see the logits
    is_lent_again: bool = False  # if this code is run a second time, it will have the same stand-ins


present_pass: ContextVar[Pass | None] = ContextVar("present_pass", default=None)


class StandIn(Unwatched):
    """Takes the place of a module's `forward`."""

    summary: str
    input_count = 1

    def __init__(self, module: Any, config: Any) -> None:
        self.module, self.config = module, config

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        is_usual = len(inputs) == self.input_count and not keywords
        this_pass = None if is_compiling() or on_trial.get() or not is_usual else present_pass.get()
        is_safe = this_pass is not None and (this_pass.is_lent_again or not self._may_be_run_again())
        if this_pass and is_safe and not isinstance(self.formula, str):
            result = self.compute(this_pass, *inputs)
            if result is not None:
                return result
        return type(self.module).forward(self.module, *inputs, **keywords)

    def _may_be_run_again(self) -> bool:
        """By checkpointing of the user's own. Its second run has no stand-ins, and must equal the first."""
        if not torch.is_grad_enabled():
            return self.module.training
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("asking whether there are any"):
                return False
        except RuntimeError:
            return True

    def is_wanted(self, int16: bool) -> bool:
        return self.module.training

    def describe(self) -> str:
        runs = f"as written, as {self.formula}" if isinstance(self.formula, str) else self.summary
        return f"{type(self.module).__name__}: {runs}."

    @cached_property
    def formula(self) -> Any:
        """What `compute` needs to know of the module, or the reason why it cannot stand in."""
        if "forward" in vars(self.module) and vars(self.module)["forward"] is not self:
            return "its forward has been replaced"
        if any(has_hooks(part) for part in self.module.modules() if part is not self.module):
            return "a part of it has hooks"
        try:
            short, long = self.recognize(3), self.recognize(LONGEST_FOR_CPU_KERNEL)
        except Unsupported as reason:
            return str(reason)
        is_the_same = all(
            a is b or (not torch.is_tensor(a) and a == b) for a, b in zip(short, long, strict=True)
        )
        return long if is_the_same else "what it computes depends on the length of the sentence"

    def recognize(self, tokens: int) -> tuple:
        raise NotImplementedError

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        """None if these inputs do not suit."""
        raise NotImplementedError

    def trace(self, shapes: list[tuple[int, int]], *others: Any, mask: Tensor | None = None) -> Node:
        """The module's result. Its inputs are the nodes of kind "input", with their places as settings."""
        with tracing(self.module, with_gradients=True) as tracer:
            tracer.given_mask = mask
            nodes = [
                Node("input", (), (), (place,), width, SOURCE) for place, (_, width) in enumerate(shapes)
            ]
            dtype = next((weight.dtype for weight in self.module.parameters()), torch.float32)
            inputs = [new_symbol(node, shape, dtype) for node, shape in zip(nodes, shapes, strict=True)]
            output = type(self.module).forward(self.module, *inputs, *others)
            if output.dim() != 2 or [x.node for x in inputs] != nodes:  # it changed an input in place
                raise Unsupported(NOT_THE_PAPERS)
            return as_rows(output)

    def own(self, *arrays: Tensor) -> tuple[Tensor | None, ...]:
        """Parameters as they are, and None for a bias that the trace filled with zeros."""
        if any(not isinstance(array, nn.Parameter) and array.any() for array in arrays):
            raise Unsupported(NOT_THE_PAPERS)
        return tuple(array if isinstance(array, nn.Parameter) else None for array in arrays)


class CheapDropout(StandIn):
    summary = "on a CPU, one random number serves four values"

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)]):
            case Node("dropout", [Node("input")], settings=[rate]):
                return (rate,)
            case Node("input"):
                return (0.0,)
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), (rate,) = inputs, self.formula
        return cheap_dropout(x, rate) if 0 < rate < 1 and type(x) is Tensor and x.is_cpu else None


class FusedAddNorm(StandIn):
    summary = "on a CPU, one kernel for dropout, sum and norm"
    input_count = 2

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)] * 2):
            case Node("norm", [Node("add", [Node("input", settings=[0]), update])], arrays, [epsilon]):
                rate = update.settings[0] if update.kind == "dropout" else 0.0
                update = update.inputs[0] if rate else update
                if (update.kind, update.settings) == ("input", (1,)) and all(
                    isinstance(a, nn.Parameter) for a in arrays
                ):
                    return *arrays, epsilon, rate
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        gain, bias, epsilon, rate = self.formula
        if rate == 1 or not suits_the_kernels(*inputs):
            return None
        if not (
            inputs[0].dim() == 2 and inputs[0].shape == inputs[1].shape and inputs[0].shape[1:] == gain.shape
        ):
            return None
        return _kernels("functions").add_norm(*inputs, gain, bias, epsilon, rate)


class FusedAttention(StandIn):
    summary = "torch's fused attention, or in training on a CPU a kernel that skips padding"
    input_count = 4
    longest_traced = LONGEST_FOR_CPU_KERNEL

    def is_wanted(self, int16: bool) -> bool:
        return True

    def recognize(self, tokens: int) -> tuple:
        """The code may treat self-attention, cross-attention and a decoding step differently."""
        own, other = Layout(1, tokens), Layout(1, tokens + 1)
        calls = (own, own, tokens), (own, own, 1), (own, other, 1), (Layout(1, 1), other, 1)
        first, *others = (self._recognize_call(*call) for call in calls)
        if any(formula != first for formula in others):
            raise Unsupported("what it computes depends on the kind of attention")
        return first

    def _recognize_call(self, queries: Layout, keys: Layout, mask_rows: int) -> tuple:
        # Any mask would do that the module's code could not arrive at by itself.
        seeded = torch.Generator().manual_seed(0)
        mask = torch.rand(1, 1, mask_rows, keys.length, generator=seeded, device="cpu") < 0.7
        mask[..., 0], mask[..., -1] = False, True
        sides = (queries, self.config.d_k), (keys, self.config.d_k), (keys, self.config.d_v)
        shapes = [(layout.length, self.config.num_heads * width) for layout, width in sides]
        match self.trace(shapes, Scope(queries, keys, mask), mask=mask):
            case Node("attend", inputs, settings=[count, scale, mask_name]) if mask_name == AS_GIVEN:
                if [(x.kind, x.settings) for x in inputs] == [("input", (place,)) for place in range(3)]:
                    return count, scale
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        if type(scope := inputs[3]) is not Scope or scope.maps is not None or scope.mask is None:
            return None
        (heads, scale), rows = self.formula, inputs[:3]
        if scope.mask.dtype != torch.bool or rows[0].shape[1:] != (heads * self.config.d_k,):
            return None
        if not self._holds_for(max(scope.queries.length, scope.mask.shape[-1])):
            return None
        if scope.queries.starts is not None and scope.keys.length <= LONGEST_FOR_CPU_KERNEL:
            by_head = [x.unflatten(-1, (heads, -1)) for x in rows]
            if suits_the_kernels(*by_head):
                attended = _kernels("functions").packed_attention(*by_head, scope, scale)
                if attended is not None:
                    return attended.flatten(1)
        layouts = scope.queries, scope.keys, scope.keys
        queries, keys, values = [
            layout.split_heads(x, heads) for layout, x in zip(layouts, rows, strict=True)
        ]
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, scope.mask, scale=scale)
        return scope.queries.concatenate_heads(attended)

    def _holds_for(self, length: int) -> bool:
        """A window, say, would show only on a sentence that is longer than it."""
        if length > self.longest_traced:
            longer = length + length // 2
            try:
                if self.recognize(longer) != self.formula:
                    raise Unsupported("what it computes depends on the length of the sentence")
            except Unsupported as reason:
                self.formula = str(reason)
                return False
            self.longest_traced = longer
        return True


class Int16Linear(StandIn):
    summary = "products in int16"

    def is_wanted(self, int16: bool) -> bool:
        return int16 and self.module.training

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, getattr(self.module, "in_features", self.config.d_model))]):
            case Node("linear", [Node("input")], arrays) if isinstance(arrays[0], nn.Parameter):
                return self.own(*arrays)
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), (weight, bias) = inputs, self.formula
        return (
            _kernels("int16").linear(x, weight, bias) if this_pass.int16 and _suits_int16(x, weight) else None
        )


class Int16FeedForward(Int16Linear):
    """The second linear applies the ReLU as it rounds, so the widest activations are kept in int16 only."""

    def recognize(self, tokens: int) -> tuple:
        match self.trace([(tokens, self.config.d_model)]):
            case Node("linear", [Node("relu", [Node("linear", [Node("input")], first)])], second):
                if isinstance(first[0], nn.Parameter) and isinstance(second[0], nn.Parameter):
                    return self.own(*first, *second)
        raise Unsupported(NOT_THE_PAPERS)

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), first, second = inputs, self.formula[:2], self.formula[2:]
        if not (this_pass.int16 and _suits_int16(x, first[0])):
            return None
        return _kernels("int16").linear(_kernels("int16").linear(x, *first), *second, rectify=True)


class FusedOutput(Int16Linear):
    summary = "fused with the loss, if only that is wanted"

    def is_wanted(self, int16: bool) -> bool:
        return self.module.training

    def compute(self, this_pass: Pass, *inputs: Any) -> Tensor | None:
        (x,), (weight, bias) = inputs, self.formula
        if not this_pass.loss_only or has_hooks(self.module) or x.dim() != 2 or x.device != weight.device:
            return super().compute(this_pass, x)
        in_int16 = this_pass.int16 and _suits_int16(x, weight)
        return deferred_logits(x, weight, bias, _kernels("int16").Int16Products if in_int16 else Products)


# By the name of a class, as whoever edits the model may rename or remove any of them.
STAND_INS = {
    "Dropout": CheapDropout,
    "AddNorm": FusedAddNorm,
    "Heads": FusedAttention,
    "Linear": Int16Linear,
    "FeedForward": Int16FeedForward,
}


def stand_in_for(name: str, module: nn.Module, config: Any) -> StandIn | None:
    kinds = (STAND_INS.get(kind.__name__) for kind in inspect.getmro(type(module)))
    kind = next(filter(None, kinds), None)
    if kind is Int16Linear and name == "lm_head":
        kind = FusedOutput
    return kind(module, config) if kind else None


def _suits_int16(x: Tensor, weight: Tensor) -> bool:
    is_plain = x.dim() == 2 and x.dtype == weight.dtype == torch.float32 and type(weight) is nn.Parameter
    return is_plain and not x.is_inference() and suits_the_kernels(x)


@cache
def _kernels(name: str) -> ModuleType:
    """Imported on first use, as they bring in Numba."""
    return import_module(f".{name}", __package__)
