"""The one place that decides what runs a model, and can say why.

Decoding takes the first of these that computes what the model's `forward` does:

    kernels   a program traced from that code (tracing/), run by runtime/; or on a GPU, gpu/
    torch     that code itself, with a cache of keys and values
    plain     that code on the whole sentence so far, at every step

A forward pass runs the model's code, with stand-ins for the parts that are found to be the paper's.
"""

import functools
import os
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from vanilla_transformer.backends import packing
from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.gpu.gpu_decoding import GpuDecoding, Searches
from vanilla_transformer.backends.stand_ins.lending import lending, stand_ins_of
from vanilla_transformer.backends.stand_ins.precision import kind_of_products
from vanilla_transformer.backends.tracing.whole_model import Traced, trace_model
from vanilla_transformer.model.backend import Backend
from vanilla_transformer.model.decoding import Decoding, ModelFacts
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.model.probing import has_hooks, is_compiling
from vanilla_transformer.model.steps import TorchDecoding
from vanilla_transformer.model.watching import Snapshot
from vanilla_transformer.runtime import store
from vanilla_transformer.runtime.driving.runner import KernelDecoding
from vanilla_transformer.runtime.driving.workspace import TooLong
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.program import Unsupported

EAGER = 'attn_implementation is "eager"'

# By model: the digest of its weights, and what `generate` has packed from them.
_kept: weakref.WeakKeyDictionary[Any, tuple[int, KernelDecoding]] = weakref.WeakKeyDictionary()
_on_gpus: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Searches]] = weakref.WeakKeyDictionary()
_code_as_imported = Snapshot([VanillaTransformerForConditionalGeneration])
# It is kept from now on, so that a later edit of the files cannot count.
store.source_digest(*store.PROGRAM_SOURCES)


@functools.cache
def _guard_forks() -> None:
    """Once torch has used its threads, a forked child would wait for them forever. So it gets just one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@torch.compiler.assume_constant_result
def _may_break_the_graph() -> bool:
    """False under `fullgraph=True` and in an export. torch has no public way to ask."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return not (translator.one_graph or translator.error_on_graph_break or translator.export)


@torch.compiler.disable
def _call_uncompiled(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


class FastBackend(Backend):
    def standing_in(self, model: Any, loss_only: bool = False) -> AbstractContextManager:
        # DataParallel makes new replicas for every step, which would each have to be checked.
        if is_compiling() or _is_eager(model) or getattr(model, "_is_replica", False):
            return nullcontext()
        _guard_forks()
        if model.training:  # its weights are about to change
            _kept.pop(model, None)
            for searches in _on_gpus.pop(model, ()):  # and training needs their memory
                searches.latest = None
        return lending(model, loss_only)

    def needs_fixed_shapes(self) -> bool:
        return is_compiling() and not (torch.compiler.is_dynamo_compiling() and _may_break_the_graph())

    def outside_graphs(self, function: Any) -> Any:
        may_leave = is_compiling() and not self.needs_fixed_shapes()
        return functools.partial(_call_uncompiled, function) if may_leave else function

    def decoding(self, model: Any) -> Decoding:
        if torch.is_autocast_enabled("cpu"):
            return TorchDecoding(model, "autocast is on")
        decoding = choose_decoding(model, "fp32", keep=True)
        return AnyLength(decoding, model) if isinstance(decoding, KernelDecoding) else decoding


def choose_decoding(model: Any, precision: str, keep: bool = False) -> Decoding:
    """On the model's present weights. `precision` is for the kernels, if they can run it.

    With `keep`, their copy of the weights stays with the model, and serves again if every value is the same.
    """
    _guard_forks()
    try:
        if _is_eager(model):
            raise Unsupported(EAGER)
        if support.is_meant_for(model.device):
            return _on_a_gpu(model)
        if model.device.type != "cpu":
            raise Unsupported(f"the kernels are for the CPU, and it is on {model.device}")
        if precision == "fp32" and model.dtype != torch.float32:
            raise Unsupported(f"its weights are {model.dtype}")
        found = model.findings.get(model, ("program", model.dtype), lambda: _program_or_reason(model))
        if isinstance(found, str):
            raise Unsupported(found)
        program, arrays = found
        if not all(array.is_cpu and array.dtype in (model.dtype, torch.float32) for array in arrays.values()):
            raise Unsupported("its weights differ in device or in type")
        digest = packing.digest(arrays) if keep else None
        old_digest, decoding = _kept.get(model, (None, None))
        if decoding is None or digest != old_digest or decoding.code.program is not program:
            code = Code(program, precision)
            decoding = KernelDecoding(code, packing.pack(code, arrays), ModelFacts.of(model.config))
            if digest is not None:
                _kept[model] = digest, decoding
        return decoding
    except Unsupported as reason:
        _kept.pop(model, None)
        return TorchDecoding(model, str(reason))


def _on_a_gpu(model: Any) -> Decoding:
    """These kernels read the model's own weights for every batch, in autocast's precision if that is on."""

    def searches_or_reason() -> Searches | str:
        try:
            return Searches(model)
        except Unsupported as reason:
            return str(reason)

    question = "searches", model.device, model.dtype
    found = support.obstacle(model.device) or model.findings.get(model, question, searches_or_reason)
    if isinstance(found, str):
        raise Unsupported(found)
    found.in_dtype(support.computing_dtype(next(model.parameters())))
    _on_gpus.setdefault(model, weakref.WeakSet()).add(found)
    return GpuDecoding(model, found)


def decoding_for_long_sentences(model: Any) -> Decoding:
    return TorchDecoding(model, "a sentence is longer than the kernels' program")


class AnyLength(Decoding):
    """The kernels, or torch if a sentence outgrows their program."""

    def __init__(self, on_kernels: KernelDecoding, model: Any) -> None:
        self.on_kernels, self.model = on_kernels, model
        self.facts, self.choice = on_kernels.facts, on_kernels.choice
        self.rows_in_batch = on_kernels.rows_in_batch

    def workers(self) -> int:
        return self.on_kernels.workers()

    def search_each(self, *arguments: Any) -> Any:
        return self._on_either("search_each", arguments)

    def search_with_scores(self, *arguments: Any) -> Any:
        return self._on_either("search_with_scores", arguments)

    def run_batches(self, *arguments: Any) -> Any:
        return self._on_either("run_batches", arguments)

    def _on_either(self, method: str, arguments: tuple) -> Any:
        try:
            return getattr(self.on_kernels, method)(*arguments)
        except TooLong:
            return getattr(decoding_for_long_sentences(self.model), method)(*arguments)


def describe_backend(model: Any) -> str:
    """What runs this model's search, what stands in for its parts in its present mode, and why."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside PEFT's wrapper
    lines = [f"Decoding: {model.backend.decoding(model).choice}."] if model.can_generate() else []
    if _is_eager(model):
        return "\n".join([*lines, f"Every part runs as written, as {EAGER}."])
    products = kind_of_products(model)
    parts = (stand_in.describe() for stand_in in stand_ins_of(model) if stand_in.is_wanted(products))
    return "\n".join(lines + list(dict.fromkeys(parts)))


def code_is_as_imported() -> bool:
    """The package's source alone decides what the model computes: nothing is patched in this process."""
    return not _code_as_imported.reaches_outside and not _code_as_imported.has_changed(None)


def _is_eager(model: Any) -> bool:
    return model.config._attn_implementation == "eager"


def _program_or_reason(model: Any) -> Traced | str:
    if any(map(has_hooks, model.modules())):
        return "it has hooks"
    if not all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters()):
        return "its weights are not plain tensors on the CPU"
    try:
        return trace_model(model)
    except Unsupported as reason:
        return str(reason)
