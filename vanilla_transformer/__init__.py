"""The Transformer of "Attention Is All You Need" as a Hugging Face model.

Importing the package registers the model with transformers' Auto classes.
"""

from functools import cache
from importlib import import_module
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from vanilla_transformer.errors import UserError
from vanilla_transformer.model import shortcuts
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.embedding import sinusoidal_table
from vanilla_transformer.model.modeling import (
    VanillaTransformerForConditionalGeneration,
    VanillaTransformerModel,
)
from vanilla_transformer.translation.pipeline import register_pipeline

# Imported on first use, as they bring in datasets, sacreBLEU, Numba or matplotlib.
_LAZY_NAMES = {
    "read_corpus": "data.corpus",
    "Translator": "translation.translator",
    "evaluate": "translation.metrics",
    "train": "training.run",
    "run_demo": "training.demo",
    "average_checkpoints": "checkpoints.averaging",
    "write_report": "plots.report",
}

__all__ = [
    "UserError",
    "VanillaTransformerConfig",
    "VanillaTransformerForConditionalGeneration",
    "VanillaTransformerModel",
    "sinusoidal_table",
    *_LAZY_NAMES,
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY_NAMES[name]}", __name__), name)


shortcuts.import_kernels = cache(lambda name: import_module(f".kernels.{name}", __name__))

AutoConfig.register(VanillaTransformerConfig.model_type, VanillaTransformerConfig)
AutoModel.register(VanillaTransformerConfig, VanillaTransformerModel)
AutoModelForSeq2SeqLM.register(VanillaTransformerConfig, VanillaTransformerForConditionalGeneration)
VanillaTransformerConfig.register_for_auto_class()  # saving then copies model/ into the checkpoint
register_pipeline()
