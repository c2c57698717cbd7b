"""Each part of the package imports only from the parts before it."""

import ast
import importlib.util
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import vanilla_transformer

ORDER = [
    "errors",
    "files",
    "text",
    "model",
    "runtime",
    "backends",
    "checkpoints",
    "data",
    "translation",
    "convert",
    "plots",
    "serving",
    "training",
    "registration",
    "cli",
    "__main__",
]
PACKAGE = Path(vanilla_transformer.__file__).parent


def imported_parts(source, package):
    """The parts named by any import statement, also one inside a function."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {f"{name}.".split(".")[1] for name in names if name.partition(".")[0] == PACKAGE.name}


def test_every_form_of_import_is_seen():
    source = """
import torch, vanilla_transformer.cli
from vanilla_transformer import train
from ..plots.report import write_report
def later():
    from .. import training
"""
    assert imported_parts(source, "vanilla_transformer.data") == {"cli", "train", "plots", "training"}


def test_every_part_has_a_place_in_the_order():
    parts = {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")}
    assert parts == {*ORDER, "__init__"}


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_from_those_before_it(part):
    # model/ is copied into checkpoints, where the rest of the package may be absent.
    allowed = {"model"} if part == "model" else set(ORDER[: ORDER.index(part) + 1])
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        assert imported_parts(file.read_text(encoding="utf-8"), package) <= allowed, file


def test_no_two_files_share_a_name():
    names = Counter(file.name for file in PACKAGE.rglob("*.py"))
    # A folder's run.py is the function behind its command.
    assert {name for name, count in names.items() if count > 1} == {"__init__.py", "run.py"}


def siblings_of(name):
    return re.findall(r"from \.(\w+) import", (PACKAGE / f"model/{name}.py").read_text(encoding="utf-8"))


def test_the_models_files_import_each_other_in_no_circle():
    graph = {file.stem: siblings_of(file.stem) for file in PACKAGE.glob("model/[!_]*.py")}
    assert list(TopologicalSorter(graph).static_order())[-1] == "modeling"  # which thus brings all the others


@pytest.mark.parametrize("name", ["transformer", "attention", "embedding", "scope", "loss"])
def test_the_papers_files_know_of_no_backend(name):
    assert not re.search("backend|kernel", (PACKAGE / f"model/{name}.py").read_text(encoding="utf-8"))
