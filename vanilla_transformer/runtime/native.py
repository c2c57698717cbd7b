"""Making machine code with LLVM, and loading it into this process."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

CPU_INFO = Path("/proc/cpuinfo")
_lock = threading.RLock()


def once[Result](load: Callable[[], Result]) -> Callable[[], Result]:
    """Code is loaded by one thread, and stays loaded."""
    cached = functools.cache(load)

    @functools.wraps(load)
    def locked() -> Result:
        with _lock:
            return cached()

    return locked


@functools.cache
def host() -> tuple[str, str, str]:
    """The system, the name of the processor and its features, as LLVM writes them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    if triple.startswith(("aarch64", "arm64")) and _has_arm_dot_products():  # which LLVM does not look for
        features = f"{features},+dotprod".lstrip(",")
    return triple, llvm.get_host_cpu_name(), features


def _has_arm_dot_products() -> bool:
    """All of Apple's do."""
    return sys.platform == "darwin" or (CPU_INFO.exists() and "asimddp" in CPU_INFO.read_text().split())


def target_machine(triple: str, processor: str = "", features: str = "") -> Any:
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"  # as Numba has it
    return target.create_target_machine(processor, features, opt=3, reloc=relocation, jit=True)


def optimized(source: Any, machine: Any) -> Any:
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def loaded(code: bytes) -> Any:
    """Its `get_function_address` finds a function, which lasts as long as it does."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()[0]))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _forget_the_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that holds it does not follow a fork
    os.register_at_fork(after_in_child=_forget_the_lock)
