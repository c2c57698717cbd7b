"""From a checkpoint's config.json to the model's class and its config."""

import re
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from transformers import MarianConfig, MarianMTModel, PreTrainedConfig

from vanilla_transformer.checkpoints.parts.reading import Location, bad_setting, reading
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.hf_subclasses import class_to_load
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

CONFIG_FILE = "config.json"
# With these, transformers would fetch a kernel from the Hub, read the weights in another way, or build a
# table of any size for a classifier.
IGNORED_SETTING = re.compile(
    "_?(attn|experts)_implementation.*|(quantization|fusion)_config|transformers_weights|num_labels"
)
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    NoneType: "null",
}


def read_settings(location: Location) -> dict[str, Any]:
    settings = location.read_json(CONFIG_FILE)
    if settings is None:
        raise UserError(f"{location} is not a checkpoint: it has no config.json. Give a folder that has one.")
    return settings


def is_marian(settings: dict[str, Any]) -> bool:
    return settings.get("model_type") == MarianConfig.model_type


def class_and_config(location: Location, settings: dict[str, Any]) -> tuple[Any, PreTrainedConfig]:
    """For a checkpoint of ours, of a subclass of ours, or of Marian."""
    settings = {name: value for name, value in settings.items() if not IGNORED_SETTING.fullmatch(name)}
    if is_marian(settings):
        model_class, stock_config = MarianMTModel, MarianConfig
        known = {field.name for field in fields(MarianConfig)}
        settings = {name: value for name, value in settings.items() if name in known}
    else:
        model_class, stock_config = _our_class(location, settings), VanillaTransformerConfig
    _check_types(location, settings, stock_config)
    with reading(location, CONFIG_FILE):
        return model_class, model_class.config_class.from_dict(settings)


def _our_class(location: Location, settings: dict[str, Any]) -> Any:
    model_type, names = settings.get("model_type"), settings.get("architectures")
    # A subclass's config may have a model_type of its own, but it still has our fields.
    if model_type != VanillaTransformerConfig.model_type and not (names and "learned_positions" in settings):
        raise _another_type(location, model_type)
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise bad_setting(location, CONFIG_FILE, "architectures", names, "a list with the model's class name")
    try:
        model_class = class_to_load(VanillaTransformerForConditionalGeneration, names)
    except ValueError as error:
        raise UserError(f"Cannot load {location}. {one_line(error)}") from error
    if model_type not in (model_class.config_class.model_type, VanillaTransformerConfig.model_type):
        raise _another_type(location, model_type)
    return model_class


def _another_type(location: Location, model_type: Any) -> UserError:
    return UserError(
        f"{location} holds a model of type {model_type!r}. Give one made by `train`, or a Marian one."
    )


def _check_types(location: Location, settings: dict[str, Any], config_class: Any) -> None:
    """Compare each plain value with its field's annotation. The config itself checks the ranges."""
    for field in fields(config_class):
        types = get_args(field.type) if get_origin(field.type) is UnionType else (field.type,)
        if field.name not in settings or not all(kind in TYPE_NAMES for kind in types):
            continue
        value = settings[field.name]
        if type(value) not in types and not (type(value) is int and float in types):
            expected = " or ".join(TYPE_NAMES[kind] for kind in types)
            raise bad_setting(location, CONFIG_FILE, field.name, value, expected)
    if settings.get("is_encoder_decoder") is False:
        raise bad_setting(location, CONFIG_FILE, "is_encoder_decoder", False, "true")
