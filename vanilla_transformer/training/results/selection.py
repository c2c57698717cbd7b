"""Which weights a run ends with: those that validated best, or the average of its last snapshots."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from vanilla_transformer.training.plan.recipes import Plan

Scores = dict[str, Any]


def is_better(scores: Scores, than: Scores) -> bool:
    """Loss breaks ties, as when BLEU is still 0 or already 100."""
    return not than or (scores["bleu"], -scores["loss"]) > (than["bleu"], -than["loss"])


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


@dataclass
class WeightAverage:
    """A running mean, so that any number of checkpoints take the memory of one."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0

    def add(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        if self.count == 1:
            self.weights = copy_weights(weights)
            return
        for name, mean in self.weights.items():
            mean.lerp_(weights[name].cpu(), 1 / self.count)


@dataclass
class Selection:
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_scores: Scores = field(default_factory=dict)
    best_step: int = 0
    average: WeightAverage = field(default_factory=WeightAverage)
    marks_passed: int = 0

    def note_validation(self, model: nn.Module, scores: Scores, step: int) -> None:
        if is_better(scores, than=self.best_scores):
            self.best_weights, self.best_scores, self.best_step = (
                copy_weights(model.state_dict()),
                scores,
                step,
            )

    def note_step(self, model: nn.Module, progress: float, plan: Plan) -> None:
        """Take a snapshot at each of the evenly spaced marks that lead up to the end of the run."""
        marks_ahead = math.ceil(round((1 - progress) / plan.average_spacing, 6))
        if plan.average_count - marks_ahead > self.marks_passed:
            self.marks_passed = plan.average_count - marks_ahead
            self.average.add(model.state_dict())
