"""What the user asked `train` for, checked before any work is done."""

import math
from dataclasses import dataclass, fields
from typing import Any

from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.text.languages import bracketed_tag
from vanilla_transformer.training.plan.arguments import INCIDENTAL, config_fields
from vanilla_transformer.training.plan.recipes import RECIPES


def config_class_of(model_class: Any) -> Any:
    """Also checks `model_class`, where None stands for the stock model or the checkpoint's class."""
    stock = VanillaTransformerForConditionalGeneration
    if model_class is None:
        return VanillaTransformerConfig
    if not (isinstance(model_class, type) and issubclass(model_class, stock)):
        given = model_class.__name__ if isinstance(model_class, type) else f"a {type(model_class).__name__}"
        raise UserError(f"model_class cannot be {given}: give a subclass of {stock.__name__}.")
    if not issubclass(model_class.config_class, VanillaTransformerConfig):
        raise UserError(
            f"The config_class of {model_class.__name__} must be a subclass of VanillaTransformerConfig."
        )
    return model_class.config_class


@dataclass(kw_only=True)
class Request:
    source: str | None
    target: str | None
    preset: str | None
    vocab_size: int | None
    recipe: str
    max_minutes: float | None
    fine_tuning: bool
    model_class: Any
    language_tag: str | None
    config_settings: dict[str, Any]
    options: dict[str, Any]  # of the plan and of Trainer

    def __post_init__(self) -> None:
        self.source, self.target = (
            None if name is None else str(name) for name in (self.source, self.target)
        )
        self.vocab_size = self.config_settings.pop("vocab_size", self.vocab_size)
        if self.recipe not in RECIPES:
            raise UserError(f"There is no recipe {self.recipe!r}: choose {' or '.join(RECIPES)}.")
        if self.max_minutes is not None and not 0 < self.max_minutes < math.inf:
            raise UserError(f"--max-minutes cannot be {self.max_minutes}: give a positive number.")
        if self.language_tag is not None:
            if not self.fine_tuning:
                raise UserError("--language-tag is for fine-tuning a model that has tags: add --from.")
            self.language_tag = bracketed_tag(self.language_tag)
        if self.fine_tuning:
            fixed = config_fields(VanillaTransformerConfig) - {"dropout", "label_smoothing"} | {"preset"}
            sizes = {"preset": self.preset, "vocab_size": self.vocab_size} | self.config_settings
            for name, value in sizes.items():
                if value is not None and name in fixed:
                    raise UserError(
                        f"Fine-tuning keeps the checkpoint's model and tokenizer: leave out {name}."
                    )
        for name in self.config_settings:
            if name.endswith("_token_id") or name == "target_vocab_size":
                raise UserError(f"{name} follows from the tokenizer that train learns: leave it out.")
        self.new_config(self.preset or "tiny", 1000 if self.vocab_size is None else self.vocab_size)

    @property
    def config_class(self) -> Any:
        return config_class_of(self.model_class)

    def new_config(self, preset: str, vocab_size: int) -> VanillaTransformerConfig:
        try:
            return self.config_class.from_preset(preset, vocab_size=vocab_size, **self.config_settings)
        except ValueError as error:
            raise UserError(one_line(error)) from error

    def settings(self) -> dict[str, Any]:
        """Everything in the request that can change the weights, and so must not change on resuming."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        options = {
            name: value for name, value in settings.pop("options").items() if not name.startswith(INCIDENTAL)
        }
        # Without its module, which is __main__ or not depending on how the script was started.
        settings["model_class"] = self.model_class and self.model_class.__name__
        return settings.pop("config_settings") | options | settings
