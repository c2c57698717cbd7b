"""Running a model on trial to find something out, without a trace, and remembering the answer."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from .watching import GLOBAL_HOOKS, HOOKS, Snapshot

Answer = TypeVar("Answer")

on_trial: ContextVar[bool] = ContextVar("on_trial", default=False)  # if so, all runs just as it is written
_lock = threading.RLock()
_evaluations: dict[int, tuple[int, list[nn.Module]]] = {}  # by model: how many run, and what was training


class Findings:
    """What has been found out about one model. An answer holds until the model changes."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[Snapshot, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Findings, ()  # a copy of the model starts afresh

    def get(
        self, model: Any, question: Hashable, find: Callable[[], Answer], weights: bool = False
    ) -> Answer:
        """With `weights`, the answer is found again after the weights have been trained."""
        question = question, model.training
        known = self._answers.get(question)
        if known is None or known[0].has_changed(model):
            with _lock:
                known = self._answers[question] = Snapshot(model, weights), find()
        return known[1]


def still_snapshot(model: nn.Module, weights: bool) -> Snapshot:
    """Taken while no thread has the model on trial."""
    with _lock:
        return Snapshot(model, weights)


def is_compiling() -> bool:
    """A graph is being captured, so shapes must not depend on values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def has_hooks(module: nn.Module) -> bool:
    """Something expects this very module to be called."""
    return any(GLOBAL_HOOKS) or any(getattr(module, hooks) for hooks in HOOKS)


def input_device(model: Any) -> torch.device:
    """Offloaded weights are on the meta device. accelerate moves inputs from the CPU to where they run."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, until the last thread that needs it is done."""
    with _lock:
        count, training = _evaluations.get(
            id(model), (0, [part for part in model.modules() if part.training])
        )
        _evaluations[id(model)] = count + 1, training
        for part in training:
            part.training = False
    try:
        yield
    finally:
        with _lock:
            count, training = _evaluations.pop(id(model))
            if count > 1:
                _evaluations[id(model)] = count - 1, training
            else:
                for part in training:
                    part.training = True


@contextmanager
def trial(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Inside, the module runs as written and unobserved. Whatever it stores is taken back afterwards.

    Gives a function that tells whether it has stored anything.
    """
    with _lock, ExitStack() as stack:
        stack.callback(on_trial.reset, on_trial.set(True))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.no_grad())
        for device in {"cpu", *(weight.device.type for weight in module.parameters())} - {"meta"}:
            stack.enter_context(torch.autocast(device, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for hooks in filter(
            None, (*GLOBAL_HOOKS, *(vars(m)[name] for m in module.modules() for name in HOOKS))
        ):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        before = Snapshot(module)
        stack.callback(before.restore, module)
        yield lambda: before.has_changed(module)
