"""Notices when anything that decides what a model computes has changed.

That is its modules and their attributes, their classes' methods, and the globals that those methods use.
Finding all these takes milliseconds, and comparing them again a tenth of one.

This is the one file that reads Python's and torch's bookkeeping: bytecode, tables of hooks, and the count
of changes that a tensor keeps. tests/backends/test_edits.py makes a change of each kind.
"""

import ctypes
import dataclasses
import dis
import functools
import itertools
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in HOOKS]
# A change to one of these libraries' classes is noticed, but only their `forward` methods are read.
LIBRARIES = {"torch", "transformers", "accelerate", "peft", "numpy", "datasets", "vanilla_transformer"}
# Attributes that never decide what `forward` computes: Python's bookkeeping, torch's and ours.
UNWATCHED = {"backend", "findings", "generation_config", "__annotate_func__", *vars(nn.Module())}
UNWATCHED -= {"_modules", "_parameters", "_buffers", *HOOKS}
LARGEST_CONTAINER = 1000  # items; anything larger is data, not a setting
LARGEST_COMPARED = 2**16  # bytes; of a larger tensor, only the start is compared
SAMPLED_WEIGHTS, SAMPLED_BYTES = 12, 64

version_of = operator.attrgetter("_version")


class Unwatched:
    """An attribute of this type is no change. The backend lends a module one for the length of a call."""


class Snapshot:
    """The state of a module, or of a list of classes, now. With `weights`, training changes it too.

    A model keeps its snapshots, so a snapshot must not keep the model: it could then be freed only by the
    garbage collector. That is why each method is given the root again.
    """

    def __init__(self, root: Any, weights: bool = False) -> None:
        self.reaches_outside = False  # the code uses the environment, or functions of the user's own
        self._visited: dict[Any, Any] = {id(value): value for value in (root, *GLOBAL_HOOKS)}
        self._tables: list[Any] = list(GLOBAL_HOOKS)  # live dictionaries, lists and sets
        self._entries: list[tuple[dict, str]] = []  # single globals
        self._attributes: list[tuple[Any, str]] = []
        self._objects: list[Any] = []  # whose class may be swapped
        self._arrays: list[np.ndarray] = []
        self._long_lists: list[tuple[list, int]] = []
        self._tensors: list[Tensor] = []
        for value in _watched_values(vars(root)) + [type(root)] if isinstance(root, nn.Module) else root:
            self._visit(value)
        self._visited.clear()
        self.constants = [tensor for tensor in self._tensors if not isinstance(tensor, nn.Parameter)]
        self._tensor_state = TensorState(self._tensors if weights else self.constants)
        self._tensors = []
        self._empty = [table for table in self._tables if not table]  # most are, and they are quick to check
        self._tables = list(filter(None, self._tables))
        self._seen_tables = list(map(_copy, self._tables))
        # As columns, over which `map` runs without Python's help.
        self._columns: list[list[Any]] = [
            [pair[side] for pair in pairs] for pairs in (self._entries, self._attributes) for side in (0, 1)
        ]
        self._seen_values = self._values(root)

    def has_changed(self, root: Any) -> bool:
        if any(self._empty) or self._tensor_state.has_changed():
            return True
        try:
            if self._values(root) != self._seen_values:
                return True
            return self._tables != self._seen_tables and any(self._changed_tables())
        except (RuntimeError, ValueError):  # two different tensors or arrays have no one answer to ==
            return True

    def restore(self, root: Any) -> None:
        """Takes back what a trial run has stored in attributes, containers and globals."""
        own, entries, *_ = self._seen_values
        for table in self._empty:
            table.clear()
        for items, length in self._long_lists:
            del items[length:]
        for live, seen in zip(self._tables, self._seen_tables, strict=True):
            if isinstance(live, dict):
                _restore_table(live, seen)
            elif isinstance(live, list):
                live[:] = seen
            elif isinstance(live, set):
                live &= seen
        for (table, name), value in zip(self._entries, entries, strict=True):
            if table.get(name) is not value:
                table[name] = value
        own = {name: value for name, value in own.items() if name != "findings"}
        _restore_table(
            vars(root), own | {name: vars(root)[name] for name in vars(root).keys() & {"findings"}}
        )

    def _values(self, root: Any) -> tuple[dict, list, list, list, list]:
        is_module, (tables, keys, owners, names) = isinstance(root, nn.Module), self._columns
        return (
            _copy(vars(root)) | {"findings": None} if is_module else {},
            list(map(dict.get, tables, keys)),
            list(map(getattr, owners, names, itertools.repeat(None))),
            [type(root) if is_module else None, *map(type, self._objects)],
            [array.tobytes() for array in self._arrays],
        )

    def _changed_tables(self) -> Iterator[bool]:
        for index, (live, seen) in enumerate(zip(self._tables, self._seen_tables, strict=True)):
            now = _copy(live)
            if now != seen and isinstance(live, MappingProxyType):  # the table of a class
                # As they use a class, Python and transformers add notes of their own to it.
                notes = now.keys() & {"backend", "smart_apply", "__slotnames__"}
                notes |= {
                    name for name in now if name.endswith("_cached_value") or name.startswith("__annotat")
                }
                seen = self._seen_tables[index] = seen | {name: now[name] for name in notes}
            yield now != seen

    def _visit(self, value: Any) -> None:
        if id(value) in self._visited or isinstance(value, str | int | float | None | Unwatched):
            return
        self._visited[id(value)] = value
        for part in self._watch(value):
            self._visit(part)

    def _watch(self, value: Any) -> list[Any]:
        """Starts watching the value, and returns those that it leads to."""
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] if value.nbytes <= LARGEST_COMPARED else []
        elif value is os.environ or value is os.getenv:
            self._tables.append(os.environ)
            self.reaches_outside = True
        elif isinstance(value, dict | list | set | tuple):
            if len(value) <= LARGEST_CONTAINER:
                self._tables += [] if isinstance(value, tuple) else [value]
                return list(value.values() if isinstance(value, dict) else value)
            self._long_lists += [(value, len(value))] if isinstance(value, list) else []
        elif isinstance(value, type):
            self._tables.append(vars(value))
            own = (
                [vars(value).get("forward")]
                if _is_library(value.__module__)
                else _watched_values(vars(value))
            )
            return [*value.__bases__, *own]
        elif isinstance(value, FunctionType):
            return self._watch_function(value)
        elif isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            return [value.fget]
        elif isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
            return self._watch_object(value)
        return []

    def _watch_object(self, value: Any) -> list[Any]:
        home = type(value).__module__
        if isinstance(value, nn.Module) or not _is_library(home):
            self._tables.append(vars(value))
            self._objects.append(value)
            return [type(value), *_watched_values(vars(value))]
        if home in ("types", "argparse") or dataclasses.is_dataclass(value):  # such as Trainer's state
            self._tables.append(vars(value))
            return []
        records = {name: part for name, part in vars(value).items() if dataclasses.is_dataclass(part)}
        self._attributes += [(value, name) for name in records]
        return list(records.values())

    def _watch_function(self, function: FunctionType) -> list[Any]:
        parts, home = [getattr(function, "__wrapped__", None)], function.__globals__.get("__name__", "")
        if _is_library(home) and function.__code__.co_name != "forward":
            return parts
        self.reaches_outside |= not _is_library(home) and home.rpartition(".")[0] != __package__
        self._attributes += [(function, "__code__"), (function, "__defaults__")]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a cell can be empty
                parts.append(cell.cell_contents)
                self._attributes.append((cell, "cell_contents"))
        for path in _globals_used(function.__code__):
            value: Any = None
            table = function.__globals__
            for name in path:  # such as nn.functional.linear
                value = table.get(name)
                if (id(table), name) not in self._visited:
                    self._visited[id(table), name] = None
                    self._entries.append((table, name))
                if not isinstance(value, ModuleType):
                    break
                table = vars(value)
            # A library's own data, such as sys.modules, changes all the time and is left out.
            if callable(value) or value is os.environ or not _is_library(table.get("__name__", "")):
                parts.append(value)
        return [*parts, function.__defaults__, function.__kwdefaults__]


class TensorState:
    """torch counts a tensor's changes in place, but not those by a fused optimizer or through `.data`.

    So values are compared too: a small constant's in full, and the start of some of the weights.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        self.tensors = [tensor for tensor in self.tensors if tensor.layout == torch.strided]
        self.counted = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        readable = [tensor for tensor in self.tensors if tensor.data_ptr() and tensor.is_contiguous()]
        weights = [tensor for tensor in readable if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        weights = weights[:: 1 + len(weights) // SAMPLED_WEIGHTS]
        self.elsewhere = [weight for weight in weights if not weight.is_cpu][-1:]  # reading it means waiting
        self.samples = [
            (weight.data_ptr(), min(weight.nbytes, SAMPLED_BYTES)) for weight in weights if weight.is_cpu
        ]
        self.samples += [
            (tensor.data_ptr(), tensor.nbytes if tensor.nbytes <= LARGEST_COMPARED else SAMPLED_BYTES)
            for tensor in readable
            if tensor.is_cpu and not isinstance(tensor, nn.Parameter)
        ]
        self.seen = self._read()

    def has_changed(self) -> bool:
        # The addresses first: memory that a tensor has left must not be read.
        return list(map(Tensor.data_ptr, self.tensors)) != self.addresses or self._read() != self.seen

    def _read(self) -> tuple[list, ...]:
        return (
            list(map(version_of, self.counted)),
            [ctypes.string_at(address, size) for address, size in self.samples],
            [weight.detach().flatten()[:8].tolist() for weight in self.elsewhere],
        )


@functools.lru_cache(maxsize=4096)
def _globals_used(code: CodeType) -> list[list[str]]:
    """Each global that the code reads, with the attributes that it goes on to read from it."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            paths.append(path := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            path = []
    return paths + [
        path for inner in code.co_consts if isinstance(inner, CodeType) for path in _globals_used(inner)
    ]


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    is_this_folder = module.rpartition(".")[0] == __package__
    if is_this_folder:  # the code that does the watching has state of its own
        return module.rpartition(".")[2] in ("watching", "probing", "backend")
    return package in LIBRARIES or package in sys.stdlib_module_names


def _watched_values(table: Any) -> list[Any]:
    """Names such as __annotations__ lead only to Python's own tables."""
    return [
        value
        for name, value in table.items()
        if name not in UNWATCHED and (not name.startswith("__") or isinstance(value, FunctionType))
    ]


def _copy(table: Any) -> Any:
    if isinstance(table, list | set):
        return table.copy()
    return {name: value for name, value in table.items() if not isinstance(value, Unwatched)}


def _restore_table(live: dict, seen: dict) -> None:
    for name in _copy(live).keys() - seen.keys():
        del live[name]
    live.update({name: value for name, value in seen.items() if name not in live or live[name] is not value})
