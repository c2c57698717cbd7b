"""Notices when anything that decides what a model computes has changed.

That is its modules and their attributes, their classes' methods, and the globals that those methods use.
Finding all these takes milliseconds, and comparing them again a tenth of one.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in HOOKS]
# A change to one of these libraries' classes is noticed, but their code is not followed any further.
LIBRARIES = {"torch", "transformers", "accelerate", "peft", "numpy", "datasets", "vanilla_transformer"}
# Attributes that never decide what is computed: torch's bookkeeping, and ours.
UNWATCHED = {"backend", "findings", *vars(nn.Module())} - {"_modules", "_parameters", "_buffers", *HOOKS}
LARGEST_CONTAINER = 1000  # anything larger is data, not a setting


class Unwatched:
    """An attribute of this type is no change. The backend lends a module one for the length of a call."""


class Snapshot:
    """The state of a module, or of a list of classes, now. With `weights`, training changes it too."""

    def __init__(self, root: Any, weights: bool = False) -> None:
        self._weights = weights
        self._visited: dict[Any, Any] = {id(root): root} | {id(hooks): hooks for hooks in GLOBAL_HOOKS}
        self._tables: list[Any] = list(GLOBAL_HOOKS)  # live dictionaries, lists and sets
        self._entries: list[tuple[dict, str]] = []  # single globals
        self._attributes: list[tuple[Any, str]] = []
        self._objects: list[Any] = []  # whose class may be swapped
        # The root's own attributes are read anew each time: a model keeps its snapshots, and must not be
        # kept alive by them.
        for value in _watched_values(vars(root)) + [type(root)] if isinstance(root, nn.Module) else root:
            self._visit(value)
        self._visited.clear()
        self._empty = [table for table in self._tables if not table]  # most are, and they are quick to check
        self._tables = list(filter(None, self._tables))
        self._seen_tables = list(map(_copy, self._tables))
        self._seen_values = self._values(root)

    def has_changed(self, root: Any) -> bool:
        if any(self._empty):
            return True
        try:
            if self._tables == self._seen_tables and self._values(root) == self._seen_values:
                return False
            return self._values(root) != self._seen_values or any(self._changed_tables())
        except (RuntimeError, ValueError):  # two different tensors or arrays have no one answer to ==
            return True

    def restore(self, root: Any) -> None:
        """Takes back what a trial run has stored in attributes, containers and globals."""
        own, entries, *_ = self._seen_values
        for table in self._empty:
            table.clear()
        for live, seen in zip(self._tables, self._seen_tables, strict=True):
            if isinstance(live, dict):
                _restore_table(live, seen)
            elif isinstance(live, list):
                live[:] = seen
        for (table, name), value in zip(self._entries, entries, strict=True):
            if table.get(name) is not value:
                table[name] = value
        own = {name: value for name, value in own.items() if name != "findings"}
        _restore_table(
            vars(root), own | {name: vars(root)[name] for name in vars(root).keys() & {"findings"}}
        )

    def _values(self, root: Any) -> tuple[dict, list, list, list]:
        return (
            _copy(vars(root)) | {"findings": None} if isinstance(root, nn.Module) else {},
            [table.get(name) for table, name in self._entries],
            [getattr(owner, name) for owner, name in self._attributes],
            [type(root) if isinstance(root, nn.Module) else None, *map(type, self._objects)],
        )

    def _changed_tables(self) -> Iterator[bool]:
        for index, (live, seen) in enumerate(zip(self._tables, self._seen_tables, strict=True)):
            now = _copy(live)
            if now != seen and isinstance(live, MappingProxyType):  # the table of a class
                # Python and transformers add to a class as they use it. That matters if it hides something.
                classes = [
                    table
                    for table, own in zip(self._seen_tables, self._tables, strict=True)
                    if isinstance(own, MappingProxyType)
                ]
                notes = [
                    name for name in now if name == "backend" or not any(name in table for table in classes)
                ]
                notes += now.keys() & {"__slotnames__", "__annotations__"}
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
            if (self._weights or not isinstance(value, nn.Parameter)) and not value.is_inference():
                self._attributes.append((value, "_version"))  # it counts the changes in place
            return []
        if isinstance(value, dict | list | set | tuple):
            if len(value) > LARGEST_CONTAINER:
                return []
            if not isinstance(value, tuple):
                self._tables.append(value)
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, type):
            self._tables.append(vars(value))
            own = [] if _is_library(value.__module__) else _watched_values(vars(value))
            return [*value.__bases__, *own]
        if isinstance(value, FunctionType):
            return self._watch_function(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        home = type(value).__module__
        is_plain_data = home in ("types", "argparse")
        if hasattr(value, "__dict__") and (
            isinstance(value, nn.Module) or is_plain_data or not _is_library(home)
        ):
            self._tables.append(vars(value))
            self._objects.append(value)
            return [type(value), *_watched_values(vars(value))]
        return []

    def _watch_function(self, function: FunctionType) -> list[Any]:
        parts = [getattr(function, "__wrapped__", None)]
        if _is_library(function.__globals__.get("__name__", "")):
            return parts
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
            if callable(value) or not _is_library(table.get("__name__", "")):  # not sys.modules, say
                parts.append(value)
        return [*parts, function.__defaults__, function.__kwdefaults__]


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
