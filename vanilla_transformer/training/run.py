"""`train`: from a corpus to a folder that `from_pretrained` loads."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel, TrainingArguments

from vanilla_transformer.checkpoints.cards import describe_origin, write_card
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.data.preparation import fingerprint
from vanilla_transformer.errors import UserError
from vanilla_transformer.plots.figures import plot_training_curves
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.prepared import Prepared, prepare
from vanilla_transformer.training.loop.trainer import TranslationTrainer
from vanilla_transformer.training.plan.arguments import build_arguments, gather_options, keeps_checkpoints
from vanilla_transformer.training.plan.request import Request
from vanilla_transformer.training.plan.splits import Corpus, read_corpora
from vanilla_transformer.training.processes import on_main_process, say
from vanilla_transformer.training.results import uploading
from vanilla_transformer.training.results.output import CURVES, HISTORY, SUMMARY, OutputFolder
from vanilla_transformer.training.results.resuming import list_checkpoints


def train(
    corpus: Corpus,
    *,
    output: str | os.PathLike[str],
    source: str | None = None,
    target: str | None = None,
    validation: Corpus | None = None,
    preset: str | None = None,
    max_minutes: float | None = None,
    recipe: str = "default",
    from_checkpoint: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    precision: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    push_to_hub: bool = False,
    model_settings: dict[str, Any] | None = None,
    **trainer_arguments: Any,
) -> dict[str, Any]:
    """Train a translation model into the folder `output`, or resume the same call if it was interrupted.

    `corpus` and `validation` are anything that `read_corpus` reads, or a Dataset with columns source and
    target. `model_settings` are fields of the config. Further keywords are fields of
    `Seq2SeqTrainingArguments` or of `recipes.Plan`. Whatever is not given is chosen to suit the corpus,
    the machine and `max_minutes`, within which the whole call ends.

    Returns the summary that is also saved as training_summary.json: data, plan, validation scores and times.
    """
    clock = Clock(max_minutes)
    config_settings, options = gather_options(
        model_settings or {}, trainer_arguments | {"precision": precision}
    )
    fine_tuning = from_checkpoint is not None
    request = Request(
        source, target, preset, vocab_size, recipe, max_minutes, fine_tuning, config_settings, options
    )
    folder = OutputFolder(output)
    arguments = build_arguments(folder.path, options)
    on_main_process(lambda: folder.refuse_finished_model(overwrite))

    base = None
    if from_checkpoint is not None:
        folder.refuse_own_checkpoint(from_checkpoint)
        base = load_checkpoint(from_checkpoint)
        request.source = source or base[0].config.source_language
        request.target = target or base[0].config.target_language
    with arguments.main_process_first():  # the others then find the result in the cache
        pairs, validation_pairs = read_corpora(corpus, validation, request.source, request.target, encoding)
    settings = request.settings() | {
        "corpus": fingerprint(pairs),
        "validation": fingerprint(validation_pairs),
        "from_checkpoint": base and _fingerprint_weights(base[0]),
        "processes": arguments.world_size,
    }

    try:
        on_main_process(lambda: folder.claim(settings, overwrite))
        hub_id = (
            on_main_process(lambda: uploading.create_repository(folder.path, arguments))
            if push_to_hub
            else None
        )
        if not on_main_process(lambda: folder.has_final_model):
            checkpoint = on_main_process(folder.checkpoint_to_resume)
            with arguments.main_process_first():
                run = prepare(request, pairs, validation_pairs, arguments, base, checkpoint)
            origins = {
                "corpus": describe_origin(corpus),
                "validation": None if validation is None else describe_origin(validation),
                "fine_tuned_from": describe_origin(from_checkpoint) if fine_tuning else None,
            }
            _train_and_stage(request, run, checkpoint, clock, folder, origins, hub_id)
        return on_main_process(lambda: _deliver(folder, request, arguments, hub_id))
    except UnpicklingError as error:  # torch.load refused, as it is only ever called with weights_only
        raise UserError(f"The last checkpoint in {output} holds more than tensors: delete it.") from error
    finally:
        folder.release(finished=False)


def _train_and_stage(
    request: Request,
    run: Prepared,
    checkpoint: Path | None,
    clock: Clock,
    folder: OutputFolder,
    origins: dict[str, Any],
    hub_id: str | None,
) -> None:
    arguments = build_arguments(folder.path, request.options, run.state.plan)
    trainer = TranslationTrainer(run, arguments, request.options, clock, folder)
    _announce(request, run, arguments, checkpoint)
    on_main_process(folder.begin)

    def write(staged: Path) -> None:
        save_model(run.model, run.tokenizer, staged)
        write_card(staged, run.model.config, folder.path.resolve().name, hub_id, summary)
        trainer.state.save_to_json(staged / HISTORY)
        plot_training_curves(trainer.state.log_history).savefig(staged / CURVES)
        summary["seconds"] = clock.total | {"total": clock.elapsed}
        (staged / SUMMARY).write_text(json.dumps(summary, indent=2), encoding="utf-8")

    with trainer.pace.catching_stop_signals():
        summary = trainer.fit(checkpoint) | origins | run.counts
        summary |= {"recipe": request.recipe, "plan": asdict(run.state.plan), "seed": arguments.seed}
        summary |= {"hardware": _describe_hardware(arguments), "processes": arguments.world_size}
        on_main_process(lambda: folder.stage_final_model(write))


def _deliver(
    folder: OutputFolder, request: Request, arguments: TrainingArguments, hub_id: str | None
) -> dict[str, Any]:
    """Safe to repeat, so a run that is killed here or fails to upload goes on from here."""
    files = folder.publish()
    summary = json.loads((folder.path / SUMMARY).read_text(encoding="utf-8"))
    diverged = summary["ending"] == "diverged"
    if hub_id and not diverged:
        uploading.upload(folder.path, files, hub_id, arguments)
    if not keeps_checkpoints(request.options):
        folder.discard(list_checkpoints(folder.path))
    folder.release(finished=True)
    if diverged:
        raise UserError(
            f"The loss stopped being finite after step {summary['steps']:,}, and {folder.path} keeps the "
            f"last good weights: train with a --learning-rate below {summary['plan']['learning_rate']:.2g}, "
            "and --overwrite or another output."
        )
    scores = summary["scores"]
    say(f"Kept {summary['weights']}: validation BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}.")
    say(f"Saved to {folder.path}" + (f" and uploaded to {hub_id}" if hub_id else ""))
    return summary


def _announce(request: Request, run: Prepared, arguments: TrainingArguments, checkpoint: Path | None) -> None:
    plan, config = run.state.plan, run.model.config
    say(
        f"Model: {config.encoder_layers} + {config.decoder_layers} layers, d_model {config.d_model}, "
        f"{run.model.num_parameters():,} parameters, dropout {plan.dropout}, "
        f"vocabulary size {config.vocab_size:,}"
    )
    say(f"Precision: {plan.precision} on {_describe_hardware(arguments)}")
    if arguments.world_size == 1 and arguments.device.type == "cuda" and torch.cuda.device_count() > 1:
        say("Using one GPU. To use all of them, start the command with torchrun or `accelerate launch`.")

    limits = [f"{plan.max_steps:,} steps"] if plan.max_steps else []
    limits += [f"{request.max_minutes:g} minutes"] if request.max_minutes else []
    decay = (
        f"linear decay over the last {plan.decay_share:.0%}"
        if plan.decay_share
        else "inverse square root decay"
    )
    say(
        f"Schedule: {request.recipe} recipe for at most {' or '.join(limits)}; "
        f"{run.counts['target_tokens'] // run.steps_per_epoch:,} tokens a step, "
        f"{run.steps_per_epoch:,} steps an epoch; "
        f"{request.options.get('optim', plan.optimizer)} at {plan.learning_rate:.2g} "
        f"after {plan.warmup_steps:,} warm-up steps, then {request.options.get('lr_scheduler_type', decay)}"
    )
    if checkpoint:
        say(f"Resuming from {checkpoint}")


def _describe_hardware(arguments: TrainingArguments) -> str:
    if arguments.device.type == "cpu":
        device = f"a CPU with {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    else:
        device = torch.cuda.get_device_name() if arguments.device.type == "cuda" else arguments.device.type
    return device if arguments.world_size == 1 else f"{arguments.world_size} processes, each on {device}"


def _fingerprint_weights(model: PreTrainedModel) -> str:
    digest = xxhash.xxh3_128()
    for weight in model.parameters():
        digest.update(weight.detach().contiguous().numpy().data)
    return digest.hexdigest()
