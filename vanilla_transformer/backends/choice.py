"""The one place that decides what runs a model, and can say why.

Decoding takes the first of these that computes what the model's `forward` does:

    kernels   a program traced from that code (tracing/), run by runtime/
    torch     that code itself, with a cache of keys and values
    plain     that code on the whole sentence so far, at every step

A forward pass runs the model's code, with stand-ins for the parts that are found to be the paper's.
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from vanilla_transformer.backends import packing
from vanilla_transformer.backends.stand_ins.lending import lending, stand_ins_of
from vanilla_transformer.backends.tracing.whole_model import Traced, trace_model
from vanilla_transformer.model.backend import Backend
from vanilla_transformer.model.decoding import Decoding, ModelFacts, Result, Sentences
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.model.probing import has_hooks, is_compiling
from vanilla_transformer.model.search import Steps
from vanilla_transformer.model.steps import TorchDecoding
from vanilla_transformer.model.watching import Snapshot
from vanilla_transformer.runtime import store
from vanilla_transformer.runtime.kernel_steps import TooLong
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.runtime.records import Layout
from vanilla_transformer.runtime.runner import KernelDecoding, PackedDecoding

WORTH_A_COPY = 32  # from this many hypotheses on, the faster product repays laying the weights out
EAGER = 'attn_implementation is "eager"'

_code_as_imported = Snapshot([VanillaTransformerForConditionalGeneration])
store.source_digest(
    *store.PROGRAM_SOURCES
)  # kept from now on, so that a later edit of the files cannot count


@functools.cache
def _guard_forks() -> None:
    """Once torch has used its threads, a forked child would wait for them forever. So it gets just one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class FastBackend(Backend):
    def standing_in(self, model: Any, loss_only: bool = False) -> AbstractContextManager:
        # DataParallel makes new replicas for every step, which would each have to be checked.
        if is_compiling() or _is_eager(model) or getattr(model, "_is_replica", False):
            return nullcontext()
        _guard_forks()
        return lending(model, loss_only)

    def decoding(self, model: Any, hypotheses: int) -> Decoding:
        if torch.is_autocast_enabled("cpu"):
            return TorchDecoding(model, "autocast is on")
        decoding = choose_decoding(model, Layout.PANELS if hypotheses >= WORTH_A_COPY else Layout.IN_PLACE)
        return AnyLength(decoding, model) if isinstance(decoding, KernelDecoding) else decoding


def choose_decoding(model: Any, layout: Layout) -> Decoding:
    """On the model's present weights. `layout` is for the kernels, if they can run it."""
    _guard_forks()
    try:
        if _is_eager(model):
            raise Unsupported(EAGER)
        if model.device.type != "cpu":
            raise Unsupported(f"the kernels are for the CPU, and it is on {model.device}")
        if layout in (Layout.IN_PLACE, Layout.PANELS) and model.dtype != torch.float32:
            raise Unsupported(f"its weights are {model.dtype}")
        found = model.findings.get(model, ("program", model.dtype), lambda: _program_or_reason(model))
        if isinstance(found, str):
            raise Unsupported(found)
        traced, codes = found
        if not all(
            array.is_cpu and array.dtype in (model.dtype, torch.float32) for array in traced.arrays.values()
        ):
            raise Unsupported("its weights differ in device or in type")
        code = codes[layout] = codes.get(layout) or Code(traced.program, layout)
        if layout == Layout.IN_PLACE:
            return KernelDecoding(code, packing.in_place(code, traced.arrays), ModelFacts.of(model.config))
        return PackedDecoding(code, packing.pack(code, traced.arrays), ModelFacts.of(model.config))
    except Unsupported as reason:
        return TorchDecoding(model, str(reason))


def decoding_for_long_sentences(model: Any) -> Decoding:
    return TorchDecoding(model, "a sentence is longer than the kernels' program")


class AnyLength(Decoding):
    """The kernels, or torch if a sentence outgrows their program."""

    def __init__(self, on_kernels: KernelDecoding, model: Any) -> None:
        self.on_kernels, self.model = on_kernels, model
        self.facts, self.choice = on_kernels.facts, on_kernels.choice

    def workers(self) -> int:
        return self.on_kernels.workers()

    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        try:
            return self.on_kernels.run_batches(work, sources, batches)
        except TooLong:
            return decoding_for_long_sentences(self.model).run_batches(work, sources, batches)


def describe_backend(model: Any) -> str:
    """What runs this model's search, what stands in for its parts in its present mode, and why."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside PEFT's wrapper
    lines = [f"Decoding: {model.backend.decoding(model, 1).choice}."] if model.can_generate() else []
    if _is_eager(model):
        return "\n".join([*lines, f"Every part runs as written, as {EAGER}."])
    parts = (stand_in.describe() for stand_in in stand_ins_of(model) if stand_in.is_wanted(int16=False))
    return "\n".join(lines + list(dict.fromkeys(parts)))


def code_is_as_imported() -> bool:
    """The package's source alone decides what the model computes: nothing is patched in this process."""
    return not _code_as_imported.reaches_outside and not _code_as_imported.has_changed(None)


def _is_eager(model: Any) -> bool:
    return model.config._attn_implementation == "eager"


def _program_or_reason(model: Any) -> tuple[Traced, dict[Layout, Code]] | str:
    if any(map(has_hooks, model.modules())):
        return "it has hooks"
    if not all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters()):
        return "its weights are not plain tensors on the CPU"
    try:
        return trace_model(model), {}
    except Unsupported as reason:
        return str(reason)
