"""A stand-in traces its part of the model first, and runs only if that is the formula it knows.

It takes the numbers in the formula, such as attention's scale, from the trace.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.stand_ins.launching import suits_the_kernels
from vanilla_transformer.backends.tracing.architecture import NOT_THE_PAPERS
from vanilla_transformer.backends.tracing.operators import tracing
from vanilla_transformer.backends.tracing.symbols import Node, as_rows, new_symbol
from vanilla_transformer.model.probing import has_hooks, is_compiling, on_trial
from vanilla_transformer.model.watching import Unwatched
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.program import SOURCE, Unsupported

LONGEST_FOR_CPU_KERNEL = 256  # on longer sentences torch's blocked attention is faster


@dataclass(frozen=True)
class Pass:
    """The forward pass that this thread is in."""

    products: Kind | None  # of the linear layers, if they run on the kernels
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
        usual = None if is_compiling() or on_trial.get() else self.usual_inputs(inputs, keywords)
        this_pass = present_pass.get() if usual else None
        is_safe = this_pass is not None and (this_pass.is_lent_again or not self._may_be_run_again())
        if usual and this_pass and is_safe and not isinstance(self.formula, str):
            result = self.compute(this_pass, *usual)
            if result is not None:
                return result
        return type(self.module).forward(self.module, *inputs, **keywords)

    def usual_inputs(self, inputs: tuple, keywords: dict[str, Any]) -> tuple | None:
        """For `compute`. None if the module is called in a way that was not traced."""
        return inputs if len(inputs) == self.input_count and not keywords else None

    def _may_be_run_again(self) -> bool:
        """By checkpointing of the user's own. Its second run has no stand-ins, and must equal the first."""
        if not torch.is_grad_enabled():
            return self.module.training
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("asking whether there are any"):
                return False
        except RuntimeError:
            return True

    def is_wanted(self, products: Kind | None) -> bool:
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
            return self.find_formula()
        except Unsupported as reason:
            return str(reason)

    def find_formula(self) -> Any:
        short, long = self.recognize(3), self.recognize(LONGEST_FOR_CPU_KERNEL)
        if not are_the_same(short, long):
            raise Unsupported("what it computes depends on the length of the sentence")
        return long

    def recognize(self, tokens: int) -> tuple:
        raise NotImplementedError

    def compute(self, this_pass: Pass, *inputs: Any) -> Any:
        """None if these inputs do not suit."""
        raise NotImplementedError

    def trace(self, shapes: list[tuple[int, int]], *scopes: Any) -> Node:
        """The module's result. Its inputs are the nodes of kind "input", with their places as settings."""
        with tracing(self.module, with_gradients=True) as tracer:
            tracer.given_masks = [scope.mask for scope in scopes]
            nodes = [
                Node("input", (), (), (place,), width, SOURCE) for place, (_, width) in enumerate(shapes)
            ]
            dtype = next((weight.dtype for weight in self.module.parameters()), torch.float32)
            inputs = [new_symbol(node, shape, dtype) for node, shape in zip(nodes, shapes, strict=True)]
            output = type(self.module).forward(self.module, *inputs, *scopes)
            if output.dim() != 2 or [x.node for x in inputs] != nodes:  # it changed an input in place
                raise Unsupported(NOT_THE_PAPERS)
            return as_rows(output)

    def own(self, *arrays: Tensor) -> tuple[Tensor | None, ...]:
        """Parameters as they are, and None for a bias that the trace filled with zeros."""
        if any(not isinstance(array, nn.Parameter) and array.any() for array in arrays):
            raise Unsupported(NOT_THE_PAPERS)
        return tuple(array if isinstance(array, nn.Parameter) else None for array in arrays)


def are_the_same(formula: tuple, other: tuple) -> bool:
    return all(a is b or (not torch.is_tensor(a) and a == b) for a, b in zip(formula, other, strict=True))


def suits_our_product(this_pass: Pass, x: Tensor, *weights: Tensor) -> bool:
    is_plain = (
        this_pass.products is not None
        and x.dim() == 2
        and all(
            x.dtype == weight.dtype == torch.float32 and type(weight) is nn.Parameter and weight.is_cpu
            for weight in weights
        )
    )
    return is_plain and not x.is_inference() and suits_the_kernels(x)


@cache
def kernel_module(name: str) -> ModuleType:
    """Imported on first use, as they bring in Numba."""
    return import_module(f".{name}", __package__)
