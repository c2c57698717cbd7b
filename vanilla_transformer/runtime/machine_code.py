"""The decoding kernels as machine code.

Numba compiles them once. After that LLVM alone loads them, in a tenth of the time that Numba takes to start.
"""

import ctypes
import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from vanilla_transformer.runtime import native, store
from vanilla_transformer.runtime.products.selecting import processor

logger = logging.getLogger(__name__)


class Kernels(NamedTuple):
    enter: Callable[[int, int, int], int]  # of decoding_kernels/entry.py. It lets go of Python's lock.
    interpreter: int  # the address of `interpreter.work`
    imports: list[str]  # the functions of the C library that it calls
    owner: Any  # of the memory that holds its code


@functools.cache
def announce_compilation(purpose: str) -> None:
    """Once in a process."""
    logger.warning(
        f"Compiling the {purpose} kernels for this processor. This happens once, and takes about 20 seconds."
    )


@native.once
def kernels() -> Kernels:
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(("NUMBA_CPU", "NUMBA_ENABLE"))
    )
    key = (
        store.source_digest(*store.KERNEL_SOURCES, "runtime/decoding_kernels/*"),
        native.host(),
        processor().name,
        settings,
        store.library_stamp("numba"),
    )
    saved: Any = store.load(key, key)
    # Where the C library's functions are not in the process already, only Numba knows where to find them.
    if saved is None or not all(map(llvm.address_of_symbol, saved[0]["imports"])):
        announce_compilation("translation")
        saved = _compile()
        store.save(key, key, *saved)
    notes, code = saved
    engine = native.loaded(bytes(code))
    # A Numba function first takes where to put its result and its exception. Ours has neither.
    unused = (ctypes.c_int64 * 2)()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3)
    enter, work = map(engine.get_function_address, notes["symbols"])
    return Kernels(functools.partial(prototype(enter), unused, unused), work, notes["imports"], engine)


def _compile() -> tuple[dict[str, Any], bytes]:
    from numba import int64
    from numba.core.registry import cpu_target

    from vanilla_transformer.runtime.decoding_kernels.entry import enter
    from vanilla_transformer.runtime.decoding_kernels.interpreter import work

    module, symbols = llvm.parse_assembly(""), []
    for kernel in (enter, work):
        signature = (int64,) * kernel.py_func.__code__.co_argcount
        kernel.compile(signature)
        symbols.append(kernel.overloads[signature].fndesc.mangled_name)
        module.link_in(llvm.parse_assembly(kernel.inspect_llvm(signature)))
    for function in module.functions:
        if not function.is_declaration and function.name not in symbols:
            function.linkage = "internal"
    machine = native.target_machine(*cpu_target.target_context.codegen().magic_tuple())
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    return {"symbols": symbols, "imports": imports}, machine.emit_object(module)
