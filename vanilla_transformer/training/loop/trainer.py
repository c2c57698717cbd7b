"""Seq2SeqTrainer with token batches, the plan's optimiser and schedule, and crash-proof checkpoints."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerControl,
    TrainerState,
    set_seed,
)
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_callback import PrinterCallback

from vanilla_transformer.backends.stand_ins.memory import keeping_freed_memory
from vanilla_transformer.backends.stand_ins.precision import int16_products
from vanilla_transformer.checkpoints.ownership import HISTORY
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.training.loop.callbacks import Pace, Progress, SetEpoch
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.collating import both_ways
from vanilla_transformer.training.loop.muon import Muon
from vanilla_transformer.training.loop.prepared import Prepared
from vanilla_transformer.training.loop.validation import Diverged
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.resuming import list_checkpoints, seal
from vanilla_transformer.training.results.selection import Scores, is_better
from vanilla_transformer.training.results.verdict import measure_learning


class TranslationTrainer(Seq2SeqTrainer):
    optimizer: Any
    control: TrainerControl

    def __init__(
        self,
        run: Prepared,
        args: Seq2SeqTrainingArguments,
        options: dict[str, Any],
        clock: Clock,
        folder: OutputFolder,
    ) -> None:
        super().__init__(model=run.model, args=args, train_dataset=run.pairs, eval_dataset=run.validation)
        set_seed(args.seed + args.process_index)  # or every process would draw the same dropout masks
        self.run, self.options, self.clock, self.folder = run, options, clock, folder
        self.plan, self.schedule, self.selection = run.state.plan, run.state.schedule, run.state.selection
        self.weights = [weight.detach() for weight in self.model.parameters()]
        self.last_good_weights = [weight.clone() for weight in self.weights]

        saves_by_clock = not options.keys() & {"save_steps", "save_strategy"}
        self.pace = Pace(run.state, clock, saves_by_clock)
        self.add_callback(self.pace)
        self.add_callback(SetEpoch(run.sampler, run.steps_per_epoch))
        self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)

    def fit(self, checkpoint: Path | None) -> dict[str, Any]:
        """Train to the end and leave the chosen weights in the model. Returns how that went."""
        if self.clock.budget < math.inf:  # the first search may compile kernels, so count that time now
            self.run.validation.warm_up(self.model)
        self.args.eval_on_start &= checkpoint is None  # an unbroken run would not validate here
        step_tokens = self.run.counts["target_tokens"] / self.run.steps_per_epoch
        self.clock.start_training(self.schedule.progress, self.run.validation.tokens / step_tokens)
        progress = Progress(self.schedule, hidden=self.args.disable_tqdm or not self.is_world_process_zero())
        self.add_callback(progress)
        try:
            with progress.bar, keeping_freed_memory() if self.args.device.type == "cpu" else nullcontext():
                if checkpoint and self.schedule.finished:  # killed after its very last step
                    self.state = TrainerState.load_from_json(checkpoint / HISTORY)
                else:
                    self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            ending = self._ending()
        except Diverged:
            ending = "diverged"
            for weight, good in zip(self.weights, self.last_good_weights, strict=True):
                weight.copy_(good)
            with suppress(Diverged):
                self.selection.note_validation(self.model, self._score(), self.state.global_step - 1)
        weights, scores = self._choose_weights(may_average=ending != "diverged")
        position = {
            "steps": self.state.global_step,
            "epochs": self.state.global_step / self.run.steps_per_epoch,
        }
        learning = measure_learning(self.model, self.run.pairs.unvaried())
        return position | {"ending": ending, "weights": weights, "scores": scores, "learning": learning}

    def _ending(self) -> str:
        if self.state.global_step < self.schedule.last_step:
            return "time"
        return "steps" if self.schedule.last_step == self.plan.max_steps else "plateau"

    def _choose_weights(self, may_average: bool) -> tuple[str, Scores]:
        selection = self.selection
        if may_average and (selection.average.count > 1 or self.plan.always_average):
            self.model.load_state_dict(selection.average.weights)
            scores = self._score()
            if self.plan.always_average or is_better(scores, than=selection.best_scores):
                return f"the average of the last {selection.average.count} snapshots", scores
        if not selection.best_weights:
            return "the last weights with a finite training loss", {}
        self.model.load_state_dict(selection.best_weights)
        return f"the weights of step {selection.best_step}", selection.best_scores

    # Steps

    def get_train_dataloader(self) -> DataLoader:
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.run.sampler,
            collate_fn=dict,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory,
            # Drawing from the global generator would change a resumed run's dropout masks.
            generator=torch.Generator(),
        )
        return self.accelerator.prepare(loader)

    def get_batch_samples(self, batches: Iterator[dict[str, Tensor]], *args: Any) -> Any:
        if self.schedule.progress < self.plan.both_ways_share:  # before Trainer counts the labels
            batches = (both_ways(batch, self.model) for batch in batches)
        return super().get_batch_samples(batches, *args)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is None and self.plan.optimizer == "muon":
            plan = self.plan
            self.optimizer = Muon(
                self.model,
                block_rows=plan.muon_block_rows,
                lr=plan.learning_rate,
                betas=(plan.adam_beta1, plan.adam_beta2),
                eps=plan.adam_epsilon,
                weight_decay=plan.weight_decay,
            )
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        if "lr_scheduler_type" not in self.options:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer, lambda steps_done: self.schedule.rate(steps_done + 1, self.plan)
            )
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        with int16_products() if self.plan.precision == "int16" else nullcontext():
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not self.accelerator.reduce(loss).isfinite():  # summed, so that all processes stop together
            raise Diverged
        if self.accelerator.sync_gradients:
            torch._foreach_copy_(self.last_good_weights, self.weights)
        return loss

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate counts padding, and recounts the parameters at every step

    # Validation

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        scores = self._score()
        self.selection.note_validation(self.model, scores, self.state.global_step)
        metrics = {f"eval_{name}": scores[name] for name in ("bleu", "chrf", "loss", "segments")}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _score(self) -> Scores:
        num_beams = self.args.generation_num_beams or 1
        with self.clock.timing("validation"):
            scores = self.run.validation.score(
                self.model, num_beams, self.options.get("per_device_eval_batch_size")
            )
        return scores | {"num_beams": num_beams}

    # Checkpoints

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.folder.staging)

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """Trainer's own would also write training_args.bin, a pickle that may hold the Hub token."""
        if self.is_world_process_zero():
            save_model(self.model, self.run.tokenizer, Path(output_dir))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if not all(weight.isfinite().all() for weight in self.weights):
            raise Diverged
        name = f"checkpoint-{self.state.global_step}"
        staged = self.folder.staging / name
        with self.clock.timing("saving"), self.folder.writing():
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()  # each process writes its own random state
            if self.is_world_process_zero():
                self.run.state.save(staged)
                seal(staged)
                self.folder.commit(staged, self.folder.path / name)
                if self.args.save_total_limit:
                    self.folder.discard(list_checkpoints(self.folder.path)[: -self.args.save_total_limit])
            self.accelerator.wait_for_everyone()  # a launcher kills the rest as soon as one process exits

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Does nothing: `prepare` has loaded the weights already, more strictly than Trainer would."""
