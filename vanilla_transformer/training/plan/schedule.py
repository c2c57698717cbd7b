"""How far a run has come, what the learning rate is there, and when validation has stopped improving.

A run may end by steps, by the clock or on a plateau. All three move one number, `progress`, from 0 to 1,
and the rate follows that number, so the rate has decayed whichever of them ends the run.
"""

import math
from dataclasses import dataclass

from vanilla_transformer.training.plan.recipes import Plan

NO_STEP_LIMIT = 10**9

PLATEAU_SHARE = 1 / 3  # of the steps so far: gains come ever more slowly, so patience grows with the run
WIND_DOWN_SHARE = 1 / 2  # of the steps so far, spent on the decay after a plateau
LEAST_BLEU_GAIN, LEAST_LOSS_GAIN = 0.05, 0.005


@dataclass
class Schedule:
    last_step: int
    progress: float = 0.0
    plateau_step: int | None = None

    @property
    def finished(self) -> bool:
        return self.progress >= 1

    def advance(self, step: int, steps_in_time_left: float = math.inf) -> None:
        """Count `step` as done. The progress still to make is divided evenly among it and the steps left."""
        steps_left = min(self.last_step - step, steps_in_time_left)
        self.progress = 1.0 if steps_left < 1 else self.progress + (1 - self.progress) / (1 + steps_left)

    def wind_down(self, step: int, plan: Plan) -> None:
        """End soon, but decay first: a plateau at a high rate usually gives way once the rate falls."""
        self.plateau_step = step
        self.last_step = min(self.last_step, step + math.ceil(step * WIND_DOWN_SHARE))
        self.progress = max(self.progress, 1 - (plan.decay_share or 1))

    def rate(self, step: int, plan: Plan) -> float:
        """The learning rate of `step`, counted from 1, as a share of the peak."""
        warmup = step / max(1, plan.warmup_steps)
        if plan.decay_share is None:
            return min(warmup, warmup**-0.5)  # equation 3 of the paper, divided by its peak
        warmup = max(warmup, self.progress / plan.warmup_share)
        return min(warmup, 1.0, (1 - self.progress) / plan.decay_share)


def has_plateaued(log_history: list[dict[str, float]], patience: int) -> bool:
    """Both must have stalled: loss falls long before BLEU moves, and BLEU rises after loss has turned."""
    validations = [entry for entry in log_history if "eval_bleu" in entry]
    best_bleu, best_loss, last_gain = -math.inf, math.inf, 0
    for index, entry in enumerate(validations):
        if entry["eval_bleu"] > best_bleu + LEAST_BLEU_GAIN:
            best_bleu, last_gain = entry["eval_bleu"], index
        if entry["eval_loss"] < best_loss - LEAST_LOSS_GAIN:
            best_loss, last_gain = entry["eval_loss"], index
    if not 0 < patience < len(validations) - last_gain:
        return False
    return validations[last_gain]["step"] <= (1 - PLATEAU_SHARE) * validations[-1]["step"]
