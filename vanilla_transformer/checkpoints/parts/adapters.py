"""Merging a LoRA adapter, as PEFT saves it, into the weights of its base model."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from vanilla_transformer.checkpoints.parts.reading import Location, bad_setting, reading
from vanilla_transformer.checkpoints.parts.weight_files import (
    Weights,
    read_weights,
    refuse_broken_values,
    refuse_weights,
)
from vanilla_transformer.errors import UserError

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
IMPORTING_SETTINGS = ("megatron_config", "megatron_core")  # PEFT would import the module that these name


@dataclass
class Adapter:
    location: Location
    settings: dict[str, Any]

    @classmethod
    def find(cls, location: Location) -> Self | None:
        settings = location.read_json(SETTINGS_FILE)
        if settings is None:
            return None
        if settings.get("peft_type") != "LORA":
            raise UserError(
                f"{location} holds an adapter of type {settings.get('peft_type')!r}, and only LoRA is merged "
                "on loading. Merge the adapter into its model with PEFT, and save that."
            )
        return cls(location, settings)

    def find_base(self) -> Location:
        """Where the adapted model is."""
        name, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        if self.location.find("config.json"):
            if not isinstance(name, str) or Path(name).resolve() != Path(self.location.name).resolve():
                raise UserError(
                    f"{self.location} holds both a model and an adapter for {name}, which may be merged into "
                    "it already: give each a folder of its own."
                )
            return self.location
        if not name or not isinstance(name, str):
            expected = "the folder or Hub id of the model that it adapts"
            raise bad_setting(self.location, SETTINGS_FILE, "base_model_name_or_path", name, expected)
        options = self.location.hub_options | {"revision": revision, "subfolder": ""}
        try:
            return Location(name, **options)
        except UserError as error:
            raise UserError(
                f"{self.location} is an adapter, and its base model {name} cannot be found: set "
                f"base_model_name_or_path in {SETTINGS_FILE} to that model's folder or Hub id."
            ) from error

    def merged_weights(self, model: PreTrainedModel) -> Weights:
        """The weights of `model` with the adapter's added. This uses the model up."""
        try:
            import peft
        except ImportError as error:
            raise UserError(
                f"{self.location} is a LoRA adapter, which needs PEFT: pip install peft."
            ) from error
        weights = read_weights(self.location, WEIGHTS_FILE)
        if not weights:
            raise UserError(f"{self.location} has no {WEIGHTS_FILE}: save the adapter again, as safetensors.")
        self._check_ranks(weights)

        with reading(self.location, "adapter"):
            _make_room_for_added_tokens(model, weights)
            base_modules = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear)]
            known = inspect.signature(peft.LoraConfig).parameters.keys() - IMPORTING_SETTINGS
            config = peft.LoraConfig(**{name: self.settings[name] for name in known & self.settings.keys()})
            adapted = peft.PeftModel(model, config)
            state = adapted.state_dict(keep_vars=True)
            expected = peft.get_peft_model_state_dict(adapted, state, save_embedding_layers=False)
            refuse_broken_values(self.location, weights, expected)
            refuse_weights(self.location, "missing", expected.keys() - weights.keys())
            misshapen = [name for name, weight in expected.items() if weight.shape != weights[name].shape]
            refuse_weights(self.location, "of another shape than the base model needs", misshapen)
            report: Any = peft.set_peft_model_state_dict(adapted, weights)
            # PEFT stores resized `modules_to_save` a second time, under names that it never reads.
            unexpected = [name for name in report.unexpected_keys if ".modules_to_save." not in name]
            refuse_weights(self.location, "not in the base model", unexpected)
            # One matrix serves the embeddings and the last linear, and an adapter on one must not change all.
            for module in base_modules:
                module.weight = nn.Parameter(module.weight.detach().clone())
            return adapted.merge_and_unload().state_dict()

    def _check_ranks(self, weights: Weights) -> None:
        """PEFT allocates matrices of these ranks before it looks at the stored ones."""
        widest = max(max(weight.shape, default=1) for weight in weights.values())
        with reading(self.location, SETTINGS_FILE):
            ranks = [self.settings.get("r", 1), *(self.settings.get("rank_pattern") or {}).values()]
        for rank in ranks:
            if type(rank) is not int or not 1 <= rank <= widest:
                raise bad_setting(self.location, SETTINGS_FILE, "r", rank, "the rank of the stored matrices")


def _make_room_for_added_tokens(model: PreTrainedModel, weights: Weights) -> None:
    """An adapter that was trained after `resize_token_embeddings` holds the whole, larger embedding."""
    endings = ("embed_tokens.weight", "embed_tokens.base_layer.weight", "shared.weight")
    for name, weight in weights.items():
        if name.endswith(endings) and ".decoder." not in name and len(weight) != model.config.vocab_size:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
