"""Which weights a run ends with: those that validated best, or the average of its last snapshots."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from vanilla_transformer.checkpoints.averaging import WeightAverage, copy_weights
from vanilla_transformer.training.plan.recipes import Plan

Scores = dict[str, Any]


def is_better(scores: Scores, than: Scores) -> bool:
    """Loss breaks ties, as when BLEU is still 0 or already 100."""
    return not than or (scores["bleu"], -scores["loss"]) > (than["bleu"], -than["loss"])


@dataclass
class Selection:
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_scores: Scores = field(default_factory=dict)
    best_step: int = 0
    average: WeightAverage = field(default_factory=WeightAverage)
    marks_passed: int = 0  # how many of the points for a snapshot the run has reached

    def note_validation(self, model: nn.Module, scores: Scores, step: int) -> None:
        if is_better(scores, than=self.best_scores):
            self.best_weights, self.best_scores, self.best_step = (
                copy_weights(model.state_dict()),
                scores,
                step,
            )

    def note_step(self, model: nn.Module, progress: float, plan: Plan) -> None:
        """Add the weights to the average at evenly spaced points, of which the last is the end of the run."""
        marks_ahead = math.ceil(round((1 - progress) / plan.average_spacing, 6))
        if plan.average_count - marks_ahead > self.marks_passed:
            self.marks_passed = plan.average_count - marks_ahead
            self.average.add(model.state_dict())
