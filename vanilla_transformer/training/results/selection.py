"""Which weights a run ends with: those that validated best, or the average of its last snapshots."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from vanilla_transformer.checkpoints.averaging import WeightAverage, copy_weights
from vanilla_transformer.training.plan.recipes import Plan

Scores = dict[str, Any]


# Between two similar models, BLEU differs by chance by up to about this over the root of the segments.
BLEU_NOISE = 20
STARTING_WEIGHTS = "the starting weights, as none validated better"


def is_better(scores: Scores, than: Scores) -> bool:
    """Later weights win, unless their BLEU is clearly lower, or both their BLEU and their loss are worse."""
    if not than:
        return True
    return not is_clearly_lower(scores, than) and (
        scores["bleu"] > than["bleu"] or scores["loss"] < than["loss"]
    )


def is_clearly_lower(scores: Scores, than: Scores) -> bool:
    return scores["bleu"] < than["bleu"] - BLEU_NOISE / math.sqrt(scores["segments"])


def describe(scores: Scores) -> str:
    sets = "".join(
        f"\n  {name}: BLEU {own['bleu']:.2f}, chrF {own['chrf']:.2f}"
        for name, own in scores.get("sets", {}).items()
    )
    return f"BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}.{sets}"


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
