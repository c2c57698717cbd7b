"""What the wall clock decides: how many more steps fit, and when a checkpoint is due."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from vanilla_transformer.errors import UserError

SAVE_INTERVAL_SECONDS = 30
SAVE_TIME_SHARE = 0.02  # a large model is saved less often
# Time to keep back: the last weights and their average are validated, and a beam finds the length penalty.
FINAL_VALIDATIONS = 4
VALIDATION_TIME_SHARE = 0.05
STEPS_TO_KNOW_THE_PACE = 10
UNTRAINED_VALIDATION_COST = 3  # training tokens per validation token: a young model writes long outputs


class Clock:
    def __init__(self, max_minutes: float | None) -> None:
        self.started = time.monotonic()
        self.budget = 60 * max_minutes if max_minutes else math.inf
        self.deadline = math.inf
        self.latest: dict[str, float] = {}  # seconds that each kind of work took last time
        self.total: dict[str, float] = defaultdict(float)  # seconds that each kind has taken in all
        self.last_step_ended: float | None = None
        self.last_saved = self.started
        self.quickest_step = math.inf
        self.steps_timed = 0
        self.steps_per_validation = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def seconds_to_train(self) -> float:
        reserve = min(max(3, self.budget / 5), 14)  # for starting Python, and for writing the model
        return self.budget - reserve - self.elapsed

    def refuse_if_spent(self) -> None:
        if self.seconds_to_train <= 0:
            raise UserError(
                f"--max-minutes {self.budget / 60:g} leaves no time to train, after {self.elapsed:.0f} "
                "seconds of preparation and with the model still to be saved: give more."
            )

    def start_training(self, progress: float, validation_batches: float) -> None:
        """A resumed run gets the share of the time that it had left."""
        self.total["preparation"] = self.elapsed
        self.last_saved = time.monotonic()
        self.steps_per_validation = UNTRAINED_VALIDATION_COST * validation_batches
        if self.budget < math.inf:
            self.deadline = time.monotonic() + (1 - progress) * self.seconds_to_train

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.latest[work] = time.monotonic() - began
        self.total[work] += self.latest[work]
        if work == "saving":
            self.last_saved = time.monotonic()

    def end_step(self) -> tuple[float, bool, bool]:
        """How many more steps fit at this one's pace, whether a validation does, and whether to save."""
        now = time.monotonic()
        previous, self.last_step_ended = self.last_step_ended, now
        if previous is None:  # the first step also compiles and allocates, so it says nothing about the pace
            return (0 if self.is_out_of_time else math.inf), True, False
        step = max(now - previous, 1e-6)
        self.quickest_step, self.steps_timed = min(self.quickest_step, step), self.steps_timed + 1
        guess = self.steps_per_validation * self.quickest_step
        if self.steps_timed < STEPS_TO_KNOW_THE_PACE:  # or a moment's load on the machine could end the run
            guess = min(guess, self.budget / 20)
        validation = self.latest.get("validation", guess)
        saving = self.latest.get("saving", 0)
        time_left = self.deadline - now - FINAL_VALIDATIONS * validation - 2 * saving
        save_is_due = now - self.last_saved > max(SAVE_INTERVAL_SECONDS, saving / SAVE_TIME_SHARE)
        # Those at the end are certain, and the others share what they leave.
        spare = VALIDATION_TIME_SHARE * self.budget - FINAL_VALIDATIONS * validation
        is_affordable = self.total["validation"] + validation <= spare * min(1, self.elapsed / self.budget)
        return (
            time_left / step,
            self.budget == math.inf or (time_left > validation and is_affordable),
            save_is_due,
        )
