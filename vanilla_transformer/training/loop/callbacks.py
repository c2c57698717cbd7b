"""What happens between steps: pacing the run, and showing it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from vanilla_transformer.data.batching import TokenBatchSampler
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.plan.schedule import Schedule, has_plateaued
from vanilla_transformer.training.processes import say
from vanilla_transformer.training.results.resuming import RunState


class Pace(TrainerCallback):
    """Moves the schedule on, and decides when to save and when to stop."""

    def __init__(self, run: RunState, clock: Clock, saves_by_clock: bool) -> None:
        self.plan, self.schedule, self.selection = run.plan, run.schedule, run.selection
        self.clock, self.saves_by_clock = clock, saves_by_clock
        self.signalled = self.stopping = False

    @contextmanager
    def catching_stop_signals(self) -> Iterator[None]:
        """Ctrl-C, or a job scheduler's SIGTERM, lets the step finish and saves before the run ends."""
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        before = {
            number: signal.signal(number, lambda *_: setattr(self, "signalled", True)) for number in numbers
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed run may have new save and log intervals

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # Processes have their own clocks and signals, but must all decide alike.
        views = gather_object([(*self.clock.end_step(), self.signalled)])
        steps_that_fit, validation_fits, save_is_due, signalled = zip(*views, strict=True)
        self.schedule.advance(state.global_step, min(steps_that_fit))
        self.selection.note_step(parts["model"], self.schedule.progress, self.plan)
        if self.schedule.finished:
            control.should_training_stop = control.should_evaluate = control.should_log = True
            return
        self.stopping = any(signalled)
        control.should_evaluate &= all(validation_fits)
        control.should_save |= self.stopping or (self.saves_by_clock and any(save_is_due))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        may_wind_down = self.schedule.plateau_step is None and not self.schedule.finished
        if may_wind_down and has_plateaued(state.log_history, self.plan.patience):
            self.schedule.wind_down(state.global_step, self.plan)
            say(f"Validation has stopped improving: the run winds down by step {self.schedule.last_step:,}.")

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self.stopping:
            say(f"Stopped and saved at step {state.global_step:,}. The same command resumes.")
            raise KeyboardInterrupt


def stop_only_for_the_parent(worker: int) -> None:
    """In a loader's worker. A scheduler signals every process, and the step must still be finished."""
    numbers = {signal.SIGINT, signal.SIGTERM}

    def wait() -> None:
        while signal.sigwaitinfo(numbers).si_pid != os.getppid():
            pass
        os._exit(0)

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=wait, daemon=True).start()


class SetEpoch(TrainerCallback):
    """On resuming, accelerate wraps the sampler so deeply that Trainer's own `set_epoch` misses it."""

    def __init__(self, sampler: TokenBatchSampler, steps_per_epoch: int) -> None:
        self.sampler, self.steps_per_epoch = sampler, steps_per_epoch

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self.sampler.set_epoch(state.global_step // self.steps_per_epoch)


class Progress(TrainerCallback):
    """A bar over the schedule's progress, since a timed run has no known number of steps."""

    def __init__(self, schedule: Schedule, hidden: bool) -> None:
        self.schedule = schedule
        self.bar = tqdm(
            total=1,
            initial=schedule.progress,
            desc="Training",
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 15,
            smoothing=0,
            disable=hidden,
        )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self.bar.update(self.schedule.progress - self.bar.n)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        logs, position = parts["logs"], f"step {state.global_step:,}, epoch {state.epoch or 0:.1f}"
        if "loss" in logs:
            self.bar.set_postfix_str(f"{position}, loss {logs['loss']:.3f}", refresh=False)
        if "eval_bleu" in logs:
            say(f"At {position}: validation BLEU {logs['eval_bleu']:.2f}, loss {logs['eval_loss']:.3f}")
            for name, value in logs.items():
                if name.startswith("eval_bleu "):
                    say(f"  {name.removeprefix('eval_bleu ')}: BLEU {value:.2f}")
