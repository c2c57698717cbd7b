"""Seq2SeqTrainer with token batches, the plan's optimiser and schedule, and crash-proof checkpoints."""

import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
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

from vanilla_transformer.backends.mirrored import to_device
from vanilla_transformer.backends.stand_ins.memory import keeping_freed_memory
from vanilla_transformer.backends.stand_ins.precision import int16_products
from vanilla_transformer.backends.stand_ins.sampled_softmax import chances_of_being_drawn, sampling_outputs
from vanilla_transformer.checkpoints.ownership import HISTORY
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.training.loop.callbacks import Pace, Progress, SetEpoch, stop_only_for_the_parent
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.collating import both_ways
from vanilla_transformer.training.loop.late_data import LateData
from vanilla_transformer.training.loop.muon import Muon
from vanilla_transformer.training.loop.prepared import Prepared
from vanilla_transformer.training.loop.validation import Diverged
from vanilla_transformer.training.plan.arguments import STEPS_BETWEEN_CHECKS
from vanilla_transformer.training.processes import say
from vanilla_transformer.training.results.length_penalty import choose_length_penalty
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.resuming import list_checkpoints, seal
from vanilla_transformer.training.results.selection import (
    STARTING_WEIGHTS,
    Scores,
    describe,
    is_better,
    is_clearly_lower,
)
from vanilla_transformer.training.results.verdict import CLEAR_BLEU, measure_learning

ANCHOR_TOKENS = 1000  # in a step, at most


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
        self.last_good_step, self.last_saved_step = 0, -1
        self.summed_loss = torch.zeros((), device=args.device)

        saves_by_clock = not options.keys() & {"save_steps", "save_strategy"}
        self.notes, self.late_data = run.state.notes, LateData(run, clock, self._score)
        self.pace = Pace(run.state, clock, saves_by_clock)
        self.add_callback(self.pace)
        self.add_callback(SetEpoch(run.sampler, run.steps_per_epoch))
        self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)

    def fit(self, checkpoint: Path | None) -> dict[str, Any]:
        """Train to the end and leave the chosen weights in the model. Returns how that went."""
        if self.clock.budget < math.inf:  # the first search may compile kernels, so count that time now
            self.run.validation.warm_up(self.model)
            if self.plan.embeds_by_company and checkpoint is None:  # it beats guessing with no training
                self.notes["loss_at_start"] = measure_learning(self.model, self.run.pairs.unvaried())["loss"]
        if self.run.is_fine_tuning and checkpoint is None:
            self.notes["before"] = self._score()
            self.selection.note_validation(self.model, self.notes["before"], 0)
            say(f"Before fine-tuning: validation {describe(self.notes['before'])}")
        if checkpoint:
            self.last_good_step = TrainerState.load_from_json(checkpoint / HISTORY).global_step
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
                self._note_validation(self._score(), self.last_good_step)
        weights, scores = self._choose_weights(may_average=ending != "diverged")
        position = {
            "steps": self.state.global_step,
            "epochs": self.state.global_step / self.run.steps_per_epoch,
        }
        learning = measure_learning(self.model, self.run.pairs.unvaried())
        found: dict[str, Any] = {"ending": ending, "weights": weights, "scores": scores, "learning": learning}
        found |= {f"scores_{name}": self.notes[name] for name in ("before", "unseen") if name in self.notes}
        if "loss_at_start" in self.notes:
            found["loss_at_start"] = self.notes["loss_at_start"]
        if "back_translations" in self.notes:
            found["back_translated"] = int((self.notes["back_translations"][1] > 0).sum())
        if self.plan.fits_length_penalty and scores.get("bleu", 0) >= CLEAR_BLEU / 2:
            with self.clock.timing("validation"):
                found["length_penalty"] = choose_length_penalty(self.model, self.run.validation)
            self.model.generation_config.length_penalty = (
                found["length_penalty"] or self.model.generation_config.length_penalty
            )
        return position | found

    def _ending(self) -> str:
        if self.state.global_step < self.schedule.last_step:
            return "time"
        return "steps" if self.schedule.last_step == self.plan.max_steps else "plateau"

    def _choose_weights(self, may_average: bool) -> tuple[str, Scores]:
        selection = self.selection
        if (
            may_average
            and not self._has_done_harm()
            and (selection.average.count > 1 or self.plan.always_average)
        ):
            self.model.load_state_dict(selection.average.weights)
            scores = self._score()
            if self.plan.always_average or (
                is_better(scores, than=selection.best_scores) and self._is_no_worse(scores)
            ):
                return f"the average of the last {selection.average.count} snapshots", scores
        if not selection.best_weights:
            return "the last weights with a finite training loss", {}
        self.model.load_state_dict(selection.best_weights)
        is_start = selection.best_step == 0 and self.run.is_fine_tuning
        return (
            STARTING_WEIGHTS if is_start else f"the weights of step {selection.best_step}",
            selection.best_scores,
        )

    def _note_validation(self, scores: Scores, step: int) -> None:
        """Where validation pairs are to join the training ones, only weights that have seen them count."""
        is_early = self.run.late_pairs and "unseen" not in self.notes and not self.schedule.finished
        if self._is_no_worse(scores) and not self._has_done_harm() and not is_early:
            self.selection.note_validation(self.model, scores, step)

    def _is_no_worse(self, scores: Scores) -> bool:
        return "before" not in self.notes or scores["bleu"] >= self.notes["before"]["bleu"]

    def _has_done_harm(self) -> bool:
        """By the last scores on validation pairs that the model had not seen."""
        before, unseen = self.notes.get("before"), self.notes.get("unseen")
        return bool(
            before and unseen and is_clearly_lower(unseen, before) and unseen["loss"] > before["loss"]
        )

    # Steps

    def get_train_dataloader(self) -> DataLoader:
        has_workers = self.args.dataloader_num_workers > 0
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.run.sampler,
            collate_fn=dict,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=has_workers,
            # Other ways to start one would import the user's script again.
            multiprocessing_context="fork" if has_workers and sys.platform == "linux" else None,
            worker_init_fn=stop_only_for_the_parent,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
            # Drawing from the global generator would change a resumed run's dropout masks.
            generator=torch.Generator(),
        )
        return self.accelerator.prepare(loader, device_placement=[False])

    def get_batch_samples(self, batches: Iterator[dict[str, Tensor]], *args: Any) -> Any:
        if self.schedule.progress < self.plan.both_ways_share:  # before Trainer counts the labels
            batches = (both_ways(batch, self.model) for batch in batches)
        elif self.plan.addition_share and self.schedule.progress >= self.plan.addition_start:
            seed = [self.args.seed, self.state.global_step, self.args.process_index]
            batches = self.late_data.added_to(batches, seed, self.state.global_step)
        if self.args.device.type == "cuda" and not self.args.torch_compile:
            batches = (
                {name: to_device(ids, self.args.device) for name, ids in batch.items()} for batch in batches
            )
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
            if (
                self.run.anchor and self.accelerator.sync_gradients
            ):  # once a step, and shared with what follows
                seed = [self.args.seed, self.state.global_step, self.args.process_index]
                with self.accelerator.no_sync(model):
                    drift = self.run.anchor.loss(
                        model.train(), min(self.plan.batch_tokens, ANCHOR_TOKENS), seed
                    )
                    self.accelerator.backward(self.plan.anchor_weight * drift)
            with sampling_outputs(self.chances):
                loss = super().training_step(model, inputs, num_items_in_batch)
        self.summed_loss += loss
        step = self.state.global_step
        is_due = (step + 1) % STEPS_BETWEEN_CHECKS == 0 or step == self.last_saved_step
        if is_due and self.accelerator.sync_gradients:
            self._check_the_loss()
        return loss

    def _check_the_loss(self) -> None:
        """Before the update, as only the weights that gave this loss are known to be good."""
        if not self.accelerator.reduce(self.summed_loss).isfinite():  # so that all processes stop together
            raise Diverged
        torch._foreach_copy_(self.last_good_weights, self.weights)
        self.last_good_step = self.state.global_step

    @cached_property
    def chances(self) -> Tensor | None:
        """Each token's, of being in a step's softmax."""
        if not self.plan.sampled_outputs:
            return None
        columns = ["labels", "input_ids"] if self.plan.both_ways_share else ["labels"]
        counts = [self.run.pairs.count_tokens(name, self.model.config.output_vocab_size) for name in columns]
        return chances_of_being_drawn(torch.stack(counts).sum(dim=0), self.plan.sampled_outputs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate counts padding, and recounts the parameters at every step

    # Validation

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        scores = self._score()
        self._note_validation(scores, self.state.global_step)
        metrics = {f"eval_{name}": scores[name] for name in ("bleu", "chrf", "loss", "segments")}
        metrics |= {f"eval_bleu {name}": own["bleu"] for name, own in scores.get("sets", {}).items()}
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
        if not torch.stack([weight.isfinite().all() for weight in self.weights]).all():
            raise Diverged
        name, self.last_saved_step = f"checkpoint-{self.state.global_step}", self.state.global_step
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
