"""What the user asked `train` for, checked before any work is done."""

import math
import re
from dataclasses import dataclass, fields
from typing import Any

from vanilla_transformer.data.cleaning import RULES
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration
from vanilla_transformer.text.languages import bracketed_tag
from vanilla_transformer.training.plan.arguments import INCIDENTAL, config_fields
from vanilla_transformer.training.plan.recipes import MOST_REPEATS, RECIPES

Direction = tuple[str | None, str | None]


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
    directions: Any = None  # such as ["en:de", "de:en"]
    weights: Any = None  # of each corpus
    keep: Any = ()  # the cleaning rules that are off

    def __post_init__(self) -> None:
        self.source, self.target = (
            None if name is None else str(name) for name in (self.source, self.target)
        )
        self.vocab_size = self.config_settings.pop("vocab_size", self.vocab_size)
        self._check_corpora()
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

    def _check_corpora(self) -> None:
        self.keep = sorted({self.keep} if isinstance(self.keep, str) else {*(self.keep or ())})
        self.keep = list(RULES) if "all" in self.keep else self.keep
        for rule in {*self.keep} - {*RULES}:
            raise UserError(f"There is no rule {rule!r} to turn off: choose among all, {', '.join(RULES)}.")
        if self.weights is not None:
            self.weights = list(self.weights)
            are_numbers = all(
                isinstance(weight, int | float) and 0 < weight < math.inf for weight in self.weights
            )
            if not (self.weights and are_numbers and max(self.weights) <= MOST_REPEATS * min(self.weights)):
                raise UserError(
                    f"--weights takes numbers above 0, of which none is over {MOST_REPEATS} times another."
                )
        if self.directions is None:
            return
        given = self.directions.split() if isinstance(self.directions, str) else self.directions
        self.directions = list(dict.fromkeys(one if isinstance(one, str) else ":".join(one) for one in given))
        for direction in self.directions or [""]:
            if not re.fullmatch(r"([\w-]+):(?!\1$)[\w-]+", direction):
                raise UserError(f"{direction!r} is no direction: give two languages, as in en:de.")
        if self.source or self.target or self.language_tag:
            raise UserError(
                "--directions names the languages: leave out --source, --target and --language-tag."
            )

    @property
    def all_directions(self) -> list[Direction]:
        pairs = (direction.split(":") for direction in self.directions or ())
        return [(source, target) for source, target in pairs] or [(self.source, self.target)]

    @property
    def languages(self) -> Direction:
        """For the config. "mul" is ISO's code for several."""
        sources, targets = map(set, zip(*self.all_directions, strict=True))
        return sources.pop() if len(sources) == 1 else "mul", targets.pop() if len(targets) == 1 else "mul"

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
        settings["keep"] = self.keep or None
        return settings.pop("config_settings") | options | settings
