"""What the user asked `train` for, checked before any work is done."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.training.plan.arguments import INCIDENTAL
from vanilla_transformer.training.plan.recipes import RECIPES


@dataclass
class Request:
    source: str | None
    target: str | None
    preset: str | None
    vocab_size: int | None
    recipe: str
    max_minutes: float | None
    fine_tuning: bool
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
        if self.fine_tuning:
            sizes = {"preset": self.preset, "vocab_size": self.vocab_size} | self.config_settings
            for name, value in sizes.items():
                if value is not None and name not in ("dropout", "label_smoothing"):
                    raise UserError(
                        f"Fine-tuning keeps the checkpoint's model and tokenizer: leave out {name}."
                    )
        for name in self.config_settings:
            if name.endswith("_token_id") or name == "target_vocab_size":
                raise UserError(f"{name} follows from the tokenizer that train learns: leave it out.")
        self.new_config(self.preset or "tiny", 1000 if self.vocab_size is None else self.vocab_size)

    def new_config(self, preset: str, vocab_size: int) -> VanillaTransformerConfig:
        try:
            return VanillaTransformerConfig.from_preset(preset, vocab_size=vocab_size, **self.config_settings)
        except ValueError as error:
            raise UserError(str(error)) from error

    def settings(self) -> dict[str, Any]:
        """Everything in the request that can change the weights, and so must not change on resuming."""
        settings = asdict(self)
        options = {
            name: value for name, value in settings.pop("options").items() if not name.startswith(INCIDENTAL)
        }
        return settings.pop("config_settings") | options | settings
