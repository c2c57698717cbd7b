"""Reading a checkpoint's weights, and building a model from them only if they fit its config."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from vanilla_transformer.checkpoints.parts.model_settings import CONFIG_FILE
from vanilla_transformer.checkpoints.parts.reading import REPAIR, Location, reading
from vanilla_transformer.errors import UserError

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
Weights = dict[str, Tensor]


def read_weights(location: Location, file: str) -> Weights | None:
    """The tensors in `file` or in its shards, or None if there is neither.

    The files are mapped into memory, so only their headers are read until a value is needed.
    """
    with reading(location, "weights"):
        if location.find(file):
            shards = [file]
        elif (index := location.read_json(f"{file}.index.json")) is not None:
            shards = sorted(set(index["weight_map"].values()))
        else:
            return None
        weights: Weights = {}
        for shard in shards:
            if (path := location.find(shard)) is None:
                raise FileNotFoundError(f"there is no {shard}")
            if file == PICKLE:  # weights_only lets it hold tensors, but no code
                weights |= torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
            else:
                weights |= load_file(path)
        if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()):
            raise ValueError(f"{file} holds more than named tensors")
    return weights


def name_from_top(weights: Weights) -> Weights:
    """A model saved without its last linear has names that lack the leading `model.`."""
    if any(name.startswith("model.") for name in weights):
        return weights
    return {f"model.{name}": weight for name, weight in weights.items()}


def build_model(
    location: Location,
    model_class: Any,
    config: PreTrainedConfig,
    weights: Weights,
    folder: Path | None = None,
    **options: Any,
) -> PreTrainedModel:
    """The model with exactly these weights. `options` are those of `from_pretrained`.

    Given the `folder` that the weights came from, `device_map` can leave them on disk there.
    """
    outline = _outline(location, model_class, config, len(weights))
    expected = outline.state_dict(keep_vars=True)
    tied_names = defaultdict(list)
    for name, weight in expected.items():
        tied_names[id(weight)].append(name)

    optional = outline._keys_to_ignore_on_load_missing or ()
    missing = [
        names[0]
        for names in tied_names.values()
        if not any(name in weights for name in names) and not any(re.search(p, names[0]) for p in optional)
    ]
    refuse_weights(location, "missing", missing)
    both = weights.keys() & expected.keys()
    misshapen = [name for name in both if weights[name].shape != expected[name].shape]
    refuse_weights(location, "of another shape than config.json says", misshapen)
    refuse_broken_values(location, {name: weights[name] for name in both}, expected)

    if any(_differ([weights[name] for name in names if name in weights]) for names in tied_names.values()):
        # Left as it is, the config would have a later `tie_weights` throw one of them away.
        config.tie_word_embeddings, folder = False, None
        for names in tied_names.values():
            first = next((weights[name] for name in names if name in weights), None)
            if len(names) > 1 and first is not None:
                weights = weights | {name: weights.get(name, first).clone() for name in names}

    with reading(location, "weights"):
        model, report = model_class.from_pretrained(
            folder, state_dict=None if folder else weights, config=config, output_loading_info=True, **options
        )
    refuse_weights(location, "missing", report["missing_keys"])
    refuse_weights(location, "not in the model that config.json describes", report["unexpected_keys"])
    return model


def refuse_broken_values(location: Location, weights: Weights, expected: Weights) -> None:
    """`expected` holds the model's own tensors. A buffer may be a counter, or a mask with infinities."""
    fixed = {n for n, w in expected.items() if not (isinstance(w, nn.Parameter) and w.is_floating_point())}
    learned = {name: weight for name, weight in weights.items() if name not in fixed}
    refuse_weights(
        location, "not floating-point", [n for n, w in learned.items() if not w.is_floating_point()]
    )
    with reading(location, "weights"):
        broken = [n for n, w in weights.items() if (w.isnan() if n in fixed else ~w.isfinite()).any()]
    refuse_weights(location, "not finite", broken)


def refuse_weights(location: Location, fault: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise UserError(f"Weights in {location} are {fault}: {min(names)}{others}. {REPAIR}")


def _outline(location: Location, model_class: Any, config: PreTrainedConfig, stored: int) -> PreTrainedModel:
    """The model with shapes but no values, which takes no memory whatever sizes the config gives."""
    for name in ("encoder_layers", "decoder_layers"):  # each layer still takes time
        if getattr(config, name) > stored:
            raise UserError(
                f"The config.json of {location} gives {getattr(config, name):,} {name}, but the checkpoint "
                f"holds only {stored:,} tensors. {REPAIR}"
            )
    with reading(location, CONFIG_FILE):
        with torch.device("meta"), no_init_weights():
            outline = model_class(config)
        outline.tie_weights()
    return outline


def _differ(weights: list[Tensor]) -> bool:
    return any(not torch.equal(weights[0], other) for other in weights[1:])
