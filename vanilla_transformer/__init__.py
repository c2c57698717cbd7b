"""The Transformer of "Attention Is All You Need" as a Hugging Face model.

Importing the package registers the model with transformers' Auto classes, now or as soon as transformers is
imported. Everything else is imported on first use, so that a translation can start without torch.
"""

from importlib import import_module
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.registration import register_with_transformers

_HOMES = {
    "VanillaTransformerConfig": "model.configuration",
    "VanillaTransformerModel": "model.modeling",
    "VanillaTransformerForConditionalGeneration": "model.modeling",
    "sinusoidal_table": "model.embedding",
    "describe_backend": "backends.choice",
    "read_corpus": "data.corpus",
    "Translator": "translation.translator",
    "evaluate": "translation.metrics",
    "train": "training.run",
    "run_demo": "training.demo",
    "average_checkpoints": "checkpoints.averaging",
    "write_report": "plots.report",
    "serve": "serving.run",
}

__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


register_with_transformers()
