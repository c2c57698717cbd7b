"""Registers the model with transformers without importing it, which takes seconds.

transformers has no way to find plugins, so an import hook waits until someone else imports it.
"""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_with_transformers() -> None:
    if "transformers" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, ImportWatcher())


class ImportWatcher:
    """Registers once transformers or the model's code has been imported, and then removes itself.

    Registering imports our own modules. So it waits until none of those is half-way through its own import.
    """

    def __init__(self) -> None:
        self.unfinished = threading.local()
        self.is_due = False

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != "transformers" and not name.startswith(f"{__package__}."):
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, ImportWatcher))
        spec: Any = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = WatchedLoader(spec.loader, self.execute)
        return spec

    def execute(self, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        depth = getattr(self.unfinished, "depth", 0)
        self.unfinished.depth = depth + 1
        try:
            execute(module)
        finally:
            self.unfinished.depth = depth
        is_the_model = module.__name__.startswith(f"{__package__}.model.") and "torch" in vars(module)
        self.is_due |= is_the_model or module.__name__ == "transformers"
        if self.is_due and not depth and self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _register()


class WatchedLoader:
    def __init__(self, loader: Any, execute: Callable[[ModuleType, Callable], None]) -> None:
        self.loader, self.execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader  # nothing of the hook stays behind
        self.execute(module, self.loader.exec_module)


def _register() -> None:
    from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

    from vanilla_transformer.backends.choice import FastBackend
    from vanilla_transformer.model import modeling
    from vanilla_transformer.model.configuration import VanillaTransformerConfig
    from vanilla_transformer.translation.pipeline import register_pipeline

    modeling.VanillaTransformerPreTrainedModel.backend = FastBackend()
    AutoConfig.register(VanillaTransformerConfig.model_type, VanillaTransformerConfig)
    AutoModel.register(VanillaTransformerConfig, modeling.VanillaTransformerModel)
    AutoModelForSeq2SeqLM.register(
        VanillaTransformerConfig, modeling.VanillaTransformerForConditionalGeneration
    )
    register_pipeline()
