"""The names of the plan's and Trainer's fields, read from their source.

Importing them takes seconds, which is too long to wait for `--help` or to be told of a typing mistake.
"""

import ast
import importlib.util
from pathlib import Path


def field_defaults() -> dict[str, object]:
    """Each field with its default, or with None unless that is a constant. Raises OSError without source."""
    spec = importlib.util.find_spec("transformers")
    transformers = Path(spec.origin or "" if spec else "").parent
    classes = {
        Path(__file__).with_name("recipes.py"): "Plan",
        transformers / "training_args.py": "TrainingArguments",
        transformers / "training_args_seq2seq.py": "TrainingArguments",
    }
    return {
        statement.target.id: _default(statement.value)
        for file, ending in classes.items()
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name.endswith(ending)
        for statement in node.body
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }


def _default(value: ast.expr | None) -> object:
    if isinstance(value, ast.Call):  # field(default=...)
        value = next((keyword.value for keyword in value.keywords if keyword.arg == "default"), None)
    return value.value if isinstance(value, ast.Constant) else None
