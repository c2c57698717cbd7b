"""The decoding kernels as machine code.

Numba compiles them once. After that LLVM alone loads them, in a tenth of the time that Numba takes to start.
"""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from vanilla_transformer.runtime import store

logger = logging.getLogger(__name__)
_lock = threading.Lock()


class Kernels(NamedTuple):
    """The functions of those names in decoding_kernels/. They take int64s, and let go of Python's lock."""

    run: Callable[..., int]
    follow_parents: Callable[..., int]
    best_tokens: Callable[..., int]
    log_probs: Callable[..., int]
    imports: list[str]  # the functions of the C library that they call
    owner: Any  # of the memory that holds their code


def kernels() -> Kernels:
    with _lock:
        return _load()


@functools.cache
def announce_compilation(purpose: str) -> None:
    """Once in a process."""
    logger.warning(
        f"Compiling the {purpose} kernels for this processor. This happens once, and takes about 20 seconds."
    )


@functools.cache
def _load() -> Kernels:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(("NUMBA_CPU", "NUMBA_ENABLE"))
    )
    key = store.source_digest("runtime"), processor, settings, store.library_stamp("numba")
    saved: Any = store.load(key, key)
    # Where the C library's functions are not in the process already, only Numba knows where to find them.
    if saved is None or not all(map(llvm.address_of_symbol, saved[0]["imports"])):
        announce_compilation("translation")
        saved = _compile()
        store.save(key, key, *saved)
    notes, code = saved
    engine.add_object_file(llvm.ObjectFileRef.from_data(bytes(code)))
    engine.finalize_object()

    # A Numba function first takes where to put its result and its exception. Ours have neither.
    unused = (ctypes.c_int64 * 2)()
    functions = []
    for symbol, count in notes["functions"]:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * count)
        functions.append(functools.partial(prototype(engine.get_function_address(symbol)), unused, unused))
    return Kernels._make([*functions, notes["imports"], engine])


def _compile() -> tuple[dict[str, list], bytes]:
    from numba import int64
    from numba.core.registry import cpu_target

    from vanilla_transformer.runtime.decoding_kernels.interpreter import run
    from vanilla_transformer.runtime.decoding_kernels.next_tokens import (
        best_tokens,
        follow_parents,
        log_probs,
    )

    module, functions = None, {}
    for kernel in (run, follow_parents, best_tokens, log_probs):
        signature = (int64,) * kernel.py_func.__code__.co_argcount
        kernel.compile(signature)
        functions[kernel.overloads[signature].fndesc.mangled_name] = len(signature)
        own = llvm.parse_assembly(kernel.inspect_llvm(signature))
        module = module.link_in(own) or module if module else own
    assert module is not None

    for function in module.functions:
        if not function.is_declaration and function.name not in functions:
            function.linkage = "internal"
    machine = _target_machine(*cpu_target.target_context.codegen().magic_tuple()[1:])
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    return {"functions": list(functions.items()), "imports": imports}, machine.emit_object(module)


def _target_machine(processor: str = "", features: str = "") -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as Numba has it
    return target.create_target_machine(processor, features, opt=3, reloc=relocation, jit=True)


def _forget_the_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # the thread that holds it does not follow a fork
    os.register_at_fork(after_in_child=_forget_the_lock)
