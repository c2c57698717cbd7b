"""The one loader. It loads a checkpoint whole or not at all, and runs nothing that came with it.

`from_pretrained` alone is forgiving: it fills missing weights at random, and replaces damaged generation
settings with its own. A model loaded like that still translates, only wrongly.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.parts.adapters import Adapter
from vanilla_transformer.checkpoints.parts.generation_settings import GENERATION_FILE, read_generation_config
from vanilla_transformer.checkpoints.parts.marian_weights import read_marian_weights
from vanilla_transformer.checkpoints.parts.model_settings import class_and_config, is_marian, read_settings
from vanilla_transformer.checkpoints.parts.reading import HUB_OPTIONS, REPAIR, Location, quietly
from vanilla_transformer.checkpoints.parts.vocabulary import check_tokenizer, has_tokenizer, read_tokenizer
from vanilla_transformer.checkpoints.parts.weight_files import (
    SAFETENSORS,
    Weights,
    build_model,
    name_from_top,
    read_weights,
)
from vanilla_transformer.errors import UserError
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

_loading = threading.Lock()  # loading switches process-wide settings, in transformers and in `quietly`


def _renew_lock() -> None:
    """The thread that held the lock during a fork does not exist in the child."""
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def load_checkpoint(
    path: str | os.PathLike[str],
    dtype: torch.dtype | str = torch.float32,
    revision: str | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **options: Any,
) -> tuple[VanillaTransformerForConditionalGeneration, PreTrainedTokenizerBase]:
    """Return the model and tokenizer in a folder or Hub repository. Any fault in them is a `UserError`.

    A LoRA adapter is merged into its base model. `revision` is a branch, tag or commit on the Hub.
    `tokenizer` takes the place of the stored one, and `options` are those of `from_pretrained`.
    """
    hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    checkpoint = Checkpoint(path, revision, **hub_options)
    if checkpoint.is_marian:
        raise UserError(
            f"{checkpoint.location} is a Marian checkpoint. "
            f"Run `vanilla-transformer convert {checkpoint.location} DEST` first."
        )
    model = checkpoint.load_model(dtype=dtype, **options)
    return model, checkpoint.load_tokenizer(model, tokenizer)


class Checkpoint:
    """Our model or Marian's, with a LoRA adapter or without. Making one reads only its settings."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None, **hub_options: Any) -> None:
        with _loading, quietly():
            self.location = Location(path, revision, **hub_options)
            self.adapter = Adapter.find(self.location)
            self.base = self.adapter.find_base() if self.adapter else self.location
            self.settings = read_settings(self.base)
        self.is_marian = is_marian(self.settings)

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.location) or has_tokenizer(self.base)

    def load_model(self, **options: Any) -> PreTrainedModel:
        """As in `from_pretrained`, an option that is named like a field of config.json replaces it."""
        changes = {name: options.pop(name) for name in options.keys() & self.settings.keys() - {"dtype"}}
        with _loading, quietly():
            model_class, config = class_and_config(self.base, self.settings | changes)
            if options.get("generation_config") is None:
                holder = self.location if self.location.find(GENERATION_FILE) else self.base
                options["generation_config"] = read_generation_config(holder, self.settings, config)
            weights = self._read_weights(config)
            # OpenMP keeps a team of workers for each thread that has used it. A forked child inherits the
            # record of that team but not the workers, and would wait for them forever. A new thread has none.
            with ThreadPoolExecutor(1) as new_thread:
                model = new_thread.submit(self._build, model_class, config, weights, options).result()
        model.generation_config = options["generation_config"]
        model.name_or_path = model.config.name_or_path = self.location.name
        return model

    def load_tokenizer(
        self, model: PreTrainedModel, given: PreTrainedTokenizerBase | None = None
    ) -> PreTrainedTokenizerBase:
        """The stored tokenizer or the `given` one, if it is the tokenizer of this checkpoint's `model`."""
        with _loading, quietly():
            holder = self.location if has_tokenizer(self.location) else self.base
            tokenizer = read_tokenizer(holder, model.config) if given is None else given
            check_tokenizer(holder, tokenizer, model)
        return tokenizer

    def _read_weights(self, config: PreTrainedConfig) -> Weights:
        if self.is_marian:
            return read_marian_weights(self.base, config)
        weights = read_weights(self.base, SAFETENSORS)
        if weights is None:
            raise UserError(f"{self.base} has no weights: {SAFETENSORS} is missing. {REPAIR}")
        return name_from_top(weights)

    def _build(
        self, model_class: Any, config: PreTrainedConfig, weights: Weights, options: dict[str, Any]
    ) -> PreTrainedModel:
        folder = None
        if self.adapter:
            base_model = build_model(self.base, model_class, config, weights, dtype=torch.float32)
            weights = self.adapter.merged_weights(base_model)
            config.vocab_size = base_model.config.vocab_size
        elif options.get("device_map") is not None and (file := self.base.find(SAFETENSORS)):
            folder = file.parent
        return build_model(self.location, model_class, config, weights, folder, **options)
