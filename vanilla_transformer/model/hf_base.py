"""What both Hugging Face classes share: starting weights, loading, and the backend that runs them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init

from .backend import Backend
from .configuration import VanillaTransformerConfig
from .embedding import LearnedPositions
from .hf_files import code_to_copy, usual_modes
from .hf_settings import paper_settings
from .hf_subclasses import class_to_load
from .probing import Findings

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class VanillaTransformerPreTrainedModel(PreTrainedModel):
    config_class = VanillaTransformerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _no_split_modules = ["EncoderLayer", "DecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values"]

    backend = Backend()  # the package puts a faster one here; a checkpoint's own copy of the code keeps this

    def __init__(self, config: VanillaTransformerConfig) -> None:
        config.check()
        super().__init__(config)
        self.findings = Findings()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        """As in transformers, but a checkpoint that was saved from a subclass loads as that subclass."""
        kind = class_to_load(cls, _saved_architectures(pretrained_model_name_or_path, options))
        if kind is not cls:
            config = options.get("config")
            if isinstance(config, PreTrainedConfig) and not isinstance(config, kind.config_class):
                options["config"] = kind.config_class.from_dict(
                    config.to_dict(), attn_implementation=config._attn_implementation
                )
            return kind.from_pretrained(pretrained_model_name_or_path, *arguments, **options)
        loaded = super().from_pretrained(pretrained_model_name_or_path, *arguments, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
        _restore_unsaved_tensors(model)
        if model.can_generate():
            model.generation_config = mended_generation_config(model.generation_config, model.config)
        return loaded

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        """As in transformers, but a weight that several layers share is saved under each of its names."""
        folder = Path(save_directory)
        if self.is_remote_code() and options.get("is_main_process", True):
            # transformers copies such a model's code before the config is saved, so refuse a clash now.
            code_to_copy(folder, {self.config.model_type})
        owners: dict[int, str] = {}
        weights = self.named_parameters(remove_duplicate=False)
        aliases = {name for name, weight in weights if owners.setdefault(id(weight), name) != name}
        if aliases := aliases - self.all_tied_weights_keys.keys():
            state = options.get("state_dict") or self.state_dict()
            options["state_dict"] = {
                name: value.clone() if name in aliases else value for name, value in state.items()
            }
        with usual_modes(folder):
            super().save_pretrained(save_directory, *arguments, **options)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Behind `to`, `cpu` and the like. What was found out may hold memory on the device that is left."""
        before = self.device, self.dtype
        super()._apply(*arguments, **options)
        if (self.device, self.dtype) != before:
            self.findings = Findings()
        return self

    def _init_weights(self, module: nn.Module) -> None:
        # The paper names no scheme. Half of Xavier's scale starts each sublayer small beside its
        # residual, which keeps a post-norm stack stable.
        if isinstance(module, LearnedPositions):
            init.normal_(module.weight, std=0.5)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=0.5 * self.config.d_model**-0.5)
        elif isinstance(module, nn.Linear):
            init.xavier_uniform_(module.weight, gain=0.5)
        elif isinstance(module, nn.LayerNorm) and module.weight is not None:
            init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            init.zeros_(module.bias)


def _restore_unsaved_tensors(model: Any) -> None:
    """transformers loads into a model without values. A tensor that is computed in `__init__` and not saved,
    such as a table of positions, would stay so. It is taken from a second model, built in the usual way.
    """
    saved = model.state_dict().keys()
    unsaved = [
        (path, name)
        for path, module in model.named_modules()
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]
        if isinstance(value, torch.Tensor) and f"{path}.{name}".lstrip(".") not in saved
    ]
    if unsaved:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            fresh = type(model)(model.config)
        for path, name in unsaved:
            module, value = model.get_submodule(path), getattr(fresh.get_submodule(path), name)
            placed = getattr(module, name)
            setattr(module, name, value if placed.is_meta else value.to(placed))


def _saved_architectures(name: Any, options: dict[str, Any]) -> list[str] | None:
    config = options.get("config") or name
    if isinstance(config, PreTrainedConfig):
        return config.architectures
    with suppress(OSError):  # transformers' own loading then says what is wrong
        hub_options = {option: options[option] for option in HUB_OPTIONS if option in options}
        return PreTrainedConfig.get_config_dict(config, **hub_options)[0].get("architectures")
    return None


def paper_generation_config(config: VanillaTransformerConfig) -> GenerationConfig:
    return GenerationConfig(**paper_settings(config))


def mended_generation_config(loaded: GenerationConfig, config: VanillaTransformerConfig) -> GenerationConfig:
    """Undoes two things that transformers does when it loads generation settings."""
    # Keywords for the model's config, such as dropout, are copied into the generation settings too.
    for name in vars(loaded).keys() & vars(config).keys() - vars(GenerationConfig()).keys():
        delattr(loaded, name)
    if not loaded._from_model_config:
        return loaded
    # There was no generation_config.json, which would mean greedy search, cut at 20 tokens.
    found = {name: value for name, value in vars(loaded).items() if value is not None and name[0] != "_"}
    return GenerationConfig(**paper_settings(config) | found | {"use_cache": None})
