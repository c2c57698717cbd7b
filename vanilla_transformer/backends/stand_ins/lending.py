"""Lends a model's parts their stand-ins for one forward pass, and leaves the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from vanilla_transformer.backends.stand_ins.parts import stand_in_for
from vanilla_transformer.backends.stand_ins.precision import kind_of_products
from vanilla_transformer.backends.stand_ins.stand_in import Pass, StandIn, present_pass
from vanilla_transformer.model.probing import on_trial

CHECKPOINTING = "_gradient_checkpointing_func"  # where transformers keeps it on a layer


def stand_ins_of(model: Any) -> list[StandIn]:
    return _find(model)[0]


def _find(model: Any) -> tuple[list[StandIn], list[Any]]:
    """The stand-ins, and the layers that transformers will run a second time in the backward pass."""

    def find() -> tuple[list[StandIn], list[Any]]:
        stand_ins = (stand_in_for(name, module, model.config) for name, module in model.named_modules())
        checkpointed = [
            part for part in model.modules() if CHECKPOINTING in vars(part) and part.gradient_checkpointing
        ]
        return list(filter(None, stand_ins)), checkpointed

    return model.findings.get(model, "stand-ins", find, if_restless=([], []))


@contextmanager
def lending(model: Any, loss_only: bool) -> Iterator[None]:
    if on_trial.get() or present_pass.get():  # the outer model's stand-ins serve the inner one
        yield
        return
    this_pass = Pass(products=kind_of_products(model), loss_only=loss_only)
    found, checkpointed = _find(model)
    stand_ins = [stand_in for stand_in in found if stand_in.is_wanted(this_pass.products)]
    originals = [vars(layer)[CHECKPOINTING] for layer in checkpointed]
    try:
        for layer, original in zip(checkpointed, originals, strict=True):
            vars(layer)[CHECKPOINTING] = partial(_checkpoint, original, stand_ins, this_pass)
        with _lent(stand_ins, this_pass):
            yield
    finally:
        for layer, original in zip(checkpointed, originals, strict=True):
            vars(layer)[CHECKPOINTING] = original


@contextmanager
def _lent(stand_ins: list[StandIn], this_pass: Pass) -> Iterator[None]:
    """Another thread may meet a stand-in, or lose one part-way. Either way it computes the same."""
    lent = [stand_in for stand_in in stand_ins if "forward" not in vars(stand_in.module)]
    token = present_pass.set(this_pass)
    try:
        for stand_in in lent:
            vars(stand_in.module)["forward"] = stand_in
        yield
    finally:
        present_pass.reset(token)
        for stand_in in lent:
            vars(stand_in.module).pop("forward", None)


def _checkpoint(
    checkpoint: Callable,
    stand_ins: list[StandIn],
    this_pass: Pass,
    layer: Callable,
    *inputs: Any,
    **options: Any,
) -> Any:
    """The layer's second run comes after the forward pass has ended, and needs the same stand-ins."""

    def run(*arguments: Any, **keywords: Any) -> Any:
        with _lent(stand_ins, replace(this_pass, is_lent_again=True)):
            return layer(*arguments, **keywords)

    return checkpoint(run, *inputs, **options)
