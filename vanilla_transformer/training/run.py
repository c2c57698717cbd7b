"""`train`: from a corpus to a folder that `from_pretrained` loads."""

import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel, TrainingArguments

from vanilla_transformer.checkpoints.cards import describe_origin, write_card
from vanilla_transformer.checkpoints.ownership import CURVES, HISTORY, SUMMARY
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.data.preparation import fingerprint
from vanilla_transformer.errors import UserError
from vanilla_transformer.files import outliving_readers
from vanilla_transformer.model.hf_subclasses import STOCK_NAMES
from vanilla_transformer.plots.figures import plot_training_curves
from vanilla_transformer.training.loop.building import Start, as_requested_class, load_start
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.prepared import Prepared, prepare
from vanilla_transformer.training.loop.trainer import TranslationTrainer
from vanilla_transformer.training.plan.arguments import build_arguments, gather_options, keeps_checkpoints
from vanilla_transformer.training.plan.budget import affordable_bytes
from vanilla_transformer.training.plan.machine import Machine
from vanilla_transformer.training.plan.recipes import count_parameters
from vanilla_transformer.training.plan.request import Request, config_class_of
from vanilla_transformer.training.plan.splits import Corpus, read_corpora
from vanilla_transformer.training.processes import on_main_process, say
from vanilla_transformer.training.results import delivery, uploading
from vanilla_transformer.training.results.output import OutputFolder

SMALL_VOCABULARY = 4000  # stands in for the one that is not learned yet, when estimating a model's speed


@outliving_readers()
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
    revision: str | None = None,
    language_tag: str | None = None,
    model_class: type[PreTrainedModel] | None = None,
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
    target. `model_class` is a subclass of the model, and `model_settings` are fields of its config.
    `revision` is that of `from_checkpoint` on the Hub, and `language_tag` goes before each source for a
    model that writes several languages. Further keywords are fields of `Seq2SeqTrainingArguments` or of
    `recipes.Plan`. Whatever is not given is chosen to suit the corpus, the machine and `max_minutes`,
    within which the whole call ends.

    Returns the summary that is also saved as training_summary.json: data, plan, validation scores and times.
    """
    clock = Clock(max_minutes)
    config_settings, options = gather_options(
        model_settings or {}, trainer_arguments | {"precision": precision}, config_class_of(model_class)
    )
    request = Request(
        source=source,
        target=target,
        preset=preset,
        vocab_size=vocab_size,
        recipe=recipe,
        max_minutes=max_minutes,
        fine_tuning=from_checkpoint is not None,
        model_class=model_class,
        language_tag=language_tag,
        config_settings=config_settings,
        options=options,
    )
    folder = OutputFolder(output, overwrite)
    arguments = build_arguments(folder.path, options)
    on_main_process(folder.check_early)
    base = _load_base(request, from_checkpoint, revision, folder)

    # The first process's hardware stands for all, as machines that differ would otherwise plan differently.
    machine = on_main_process(lambda: Machine.of(arguments.device, arguments.world_size))
    text_limit = on_main_process(lambda: _text_limit(request, base, machine, folder))
    with arguments.main_process_first():  # the others then find the result in the cache
        splits = read_corpora(corpus, validation, request.source, request.target, encoding, text_limit)
    settings = request.settings() | {
        "corpus": fingerprint(splits.training),
        "validation": fingerprint(splits.validation),
        "from_checkpoint": base and _fingerprint_weights(base[0]),
        "processes": arguments.world_size,
    }

    try:
        on_main_process(lambda: folder.claim(settings, text_limit=text_limit))
        hub_id = None
        if push_to_hub:
            hub_id = on_main_process(lambda: uploading.create_repository(folder.path, arguments, overwrite))
        if not on_main_process(lambda: folder.has_final_model):
            checkpoint = on_main_process(folder.checkpoint_to_resume)
            with arguments.main_process_first():
                run = prepare(request, splits, arguments, machine, base, checkpoint)
            on_main_process(lambda: folder.check_room(_names_of_files(run)))
            if checkpoint is None:
                on_main_process(clock.refuse_if_spent)
            origins = {
                "corpus": describe_origin(corpus),
                "validation": None if validation is None else describe_origin(validation),
                "fine_tuned_from": describe_origin(from_checkpoint) if base else None,
            }
            _train_and_stage(request, run, checkpoint, clock, folder, origins, hub_id)
        return on_main_process(
            lambda: delivery.deliver(folder, arguments, hub_id, keeps_checkpoints(options))
        )
    except UnpicklingError as error:  # torch.load refused, as it is only ever called with weights_only
        raise UserError(f"The last checkpoint in {output} holds more than tensors: delete it.") from error
    finally:
        folder.release(finished=False)


def _load_base(
    request: Request, path: str | os.PathLike[str] | None, revision: str | None, folder: OutputFolder
) -> Start | None:
    """The model to fine-tune, whose languages fill in those that the request leaves open."""
    if path is None:
        if revision is not None:
            raise UserError("--revision names a version of the model to fine-tune: add --from.")
        return None
    folder.refuse_own_checkpoint(path)
    model, tokenizer = load_start(path, revision)
    request.source = request.source or model.config.source_language
    request.target = request.target or model.config.target_language
    return as_requested_class(model, request), tokenizer


def _text_limit(request: Request, base: Start | None, machine: Machine, folder: OutputFolder) -> int | None:
    """How many bytes of the corpus to use. A resumed run keeps its limit, even on another machine."""
    if request.max_minutes is None:
        return None
    if record := folder.record_of(request.settings()):
        return record.get("text_limit")
    preset = request.preset or ("base" if request.recipe == "paper" else "tiny")
    config = base[0].config if base else request.new_config(preset, request.vocab_size or SMALL_VOCABULARY)
    return affordable_bytes(request.max_minutes, machine, count_parameters(config))


def _names_of_files(run: Prepared) -> list[str]:
    """Those of the tokenizer and of the model's code, so that a clash is found before training."""
    with tempfile.TemporaryDirectory() as scratch:
        run.tokenizer.save_pretrained(scratch)
        run.model.config.save_pretrained(scratch)
        return [file.name for file in Path(scratch).iterdir()]


def _train_and_stage(
    request: Request,
    run: Prepared,
    checkpoint: Path | None,
    clock: Clock,
    folder: OutputFolder,
    origins: dict[str, Any],
    hub_id: str | None,
) -> None:
    is_subclass = type(run.model).__name__ not in STOCK_NAMES
    arguments = build_arguments(folder.path, request.options, run.state.plan, is_subclass)
    trainer = TranslationTrainer(run, arguments, request.options, clock, folder)
    _announce(request, run, arguments, checkpoint)
    on_main_process(folder.begin)

    def write(staged: Path) -> None:
        save_model(run.model, run.tokenizer, staged)
        name = hub_id.rpartition("/")[2] if hub_id else folder.path.resolve().name
        write_card(staged, run.model.config, name, hub_id, summary)
        trainer.state.save_to_json(staged / HISTORY)
        plot_training_curves(trainer.state.log_history).savefig(staged / CURVES)
        summary["seconds"] = clock.total | {"total": clock.elapsed}
        (staged / SUMMARY).write_text(json.dumps(summary, indent=2), encoding="utf-8")

    with trainer.pace.catching_stop_signals():
        summary = trainer.fit(checkpoint) | origins | run.counts
        summary |= {"recipe": request.recipe, "plan": asdict(run.state.plan), "seed": arguments.seed}
        summary |= {"hardware": _describe_hardware(arguments), "processes": arguments.world_size}
        summary |= {"language_tag": request.language_tag} if request.language_tag else {}
        on_main_process(lambda: delivery.stage(folder, summary, write))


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
