"""Running a model on trial to find something out, leaving it as it was, and remembering the answer."""

import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .watching import GLOBAL_HOOKS, HOOKS, Snapshot

Answer = TypeVar("Answer")

RESTLESS, RESTLESS_PAUSE = 4, 100  # changes in a row, and the calls after which it is looked at again

on_trial: ContextVar[bool] = ContextVar("on_trial", default=False)  # if so, all runs just as it is written
_lock = threading.RLock()
_evaluations: dict[int, tuple[int, dict[nn.Module, bool]]] = {}  # by model: how many run, and the old modes


class Findings:
    """What has been found out about one model. An answer holds until the model changes."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[Snapshot, Any]] = {}
        self._changes_in_a_row: Counter[Hashable] = Counter()

    def __reduce__(self) -> tuple[type, tuple]:
        return Findings, ()  # a copy of the model starts afresh

    def get(
        self,
        model: Any,
        question: Hashable,
        find: Callable[[], Answer],
        weights: bool = False,
        if_restless: Any = None,
    ) -> Answer:
        """With `weights`, the answer is found again after the weights have been trained.

        `if_restless` is an answer that is always safe, for a model that changes with every call.
        """
        question = question, model.training
        known = self._answers.get(question)
        if known is not None and not known[0].has_changed(model):
            self._changes_in_a_row[question] = 0
            return known[1]
        changes = self._changes_in_a_row[question] = self._changes_in_a_row[question] + 1
        if if_restless is not None and changes > RESTLESS and changes % RESTLESS_PAUSE:
            return if_restless
        with _lock:
            latest = self._answers.get(question)
            if latest is None or latest is known:  # or another thread has just found it
                latest = self._answers[question] = Snapshot(model, weights), find()
        return latest[1]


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
        count, modes = _evaluations.get(id(model)) or (0, {part: part.training for part in model.modules()})
        _evaluations[id(model)] = count + 1, modes
        if not count and any(modes.values()):
            model.eval()
    try:
        yield
    finally:
        with _lock:
            count, modes = _evaluations.pop(id(model))
            if count > 1:
                _evaluations[id(model)] = count - 1, modes
            else:
                for part, was_training in modes.items():  # a module comes before its parts
                    if part.training != was_training:
                        part.train(was_training)


@contextmanager
def trial(module: nn.Module) -> Iterator[Callable[[], str | None]]:
    """Inside, the module runs just as written. Whatever it stores or draws is taken back afterwards.

    Gives a function that says which of the two it has done, if any.
    """
    with _lock, ExitStack() as stack:
        stack.callback(on_trial.reset, on_trial.set(True))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.no_grad())
        for device in {"cpu", *(weight.device.type for weight in module.parameters())} - {"meta"}:
            stack.enter_context(torch.autocast(device, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        before, python_state, numpy_state = Snapshot(module), random.getstate(), np.random.get_state()
        constants = [(tensor, tensor.clone()) for tensor in before.constants if not tensor.is_meta]

        def has_drawn() -> bool:
            pairs: Any = zip(np.random.get_state(), numpy_state, strict=True)
            return random.getstate() != python_state or not all(np.array_equal(*pair) for pair in pairs)

        def side_effect() -> str | None:
            if has_drawn():
                return "it draws random numbers"
            return "it stores something as it runs" if before.has_changed(module) else None

        try:
            yield side_effect
        finally:
            if has_drawn():
                random.setstate(python_state)
                np.random.set_state(numpy_state)
            if before.has_changed(module):
                before.restore(module)
                for tensor, values in constants:
                    if tensor.shape == values.shape and not torch.equal(tensor, values):
                        tensor.data.copy_(values)
