"""`train`: from a corpus to a folder that `from_pretrained` loads."""

import copy
import io
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel, TrainingArguments

from vanilla_transformer.checkpoints.cards import describe_origin, describe_origins, write_card
from vanilla_transformer.checkpoints.ownership import CURVES, HISTORY, SUMMARY
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.data.cleaning import RULES
from vanilla_transformer.data.preparation import fingerprint
from vanilla_transformer.errors import UserError
from vanilla_transformer.files import outliving_readers
from vanilla_transformer.model.hf_subclasses import STOCK_NAMES
from vanilla_transformer.plots.figures import plot_training_curves
from vanilla_transformer.training.loop.building import Start, as_requested_class, load_start
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.loop.late_data import read_monolingual
from vanilla_transformer.training.loop.prepared import Prepared, prepare
from vanilla_transformer.training.loop.trainer import TranslationTrainer
from vanilla_transformer.training.plan.arguments import build_arguments, gather_options, keeps_checkpoints
from vanilla_transformer.training.plan.budget import affordable_bytes
from vanilla_transformer.training.plan.machine import Machine
from vanilla_transformer.training.plan.recipes import count_parameters
from vanilla_transformer.training.plan.request import Request, config_class_of
from vanilla_transformer.training.plan.splits import Corpus, joined, read_corpora
from vanilla_transformer.training.processes import on_main_process, say
from vanilla_transformer.training.results import delivery, uploading
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.resuming import list_checkpoints
from vanilla_transformer.translation import streams

SMALL_VOCABULARY = 4000  # stands in for the one that is not learned yet, when estimating a model's speed


@outliving_readers()
def train(
    corpus: Corpus | Sequence[Corpus],
    *,
    output: str | os.PathLike[str],
    source: str | None = None,
    target: str | None = None,
    directions: Sequence[str] | None = None,
    weights: Sequence[float] | None = None,
    validation: Corpus | Sequence[Corpus] | None = None,
    monolingual: str | os.PathLike[str] | None = None,
    keep: Sequence[str] = (),
    left_out: str | os.PathLike[str] | None = None,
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
    target, or a list of those. `weights` say how often each corpus is seen. `directions`, such as
    ["en:de", "de:en"], take the place of `source` and `target`. `monolingual` is a file in the target
    language, which is back-translated. `keep` turns cleaning rules off, and the file `left_out` lists what
    they find.

    `model_class` is a subclass of the model, and `model_settings` are fields of its config.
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
        directions=directions,
        weights=weights,
        keep=keep,
    )
    corpora, validation_sets = _as_list(corpus), _as_list(validation)
    if not corpora or len(request.weights or corpora) != len(corpora):
        raise UserError(
            f"There are {len(corpora)} corpora: give at least one, and one weight for each or none."
        )
    if monolingual is not None and (request.fine_tuning or directions or recipe != "default"):
        raise UserError("--monolingual is for a new model of one direction, with the default recipe.")
    folder = OutputFolder(output, overwrite)
    arguments = build_arguments(folder.path, options)
    on_main_process(folder.check_early)
    base = _load_base(request, from_checkpoint, revision, folder)

    # The first process's hardware stands for all, as machines that differ would otherwise plan differently.
    machine = on_main_process(lambda: Machine.of(arguments.device, arguments.world_size))
    text_limit = on_main_process(lambda: _text_limit(request, base, machine, folder))
    # A run from before there were rules goes on with the pairs that it had.
    is_uncleaned = on_main_process(lambda: _is_from_before_cleaning(request, folder))
    texts = [] if monolingual is None else read_monolingual(monolingual, encoding)
    is_listed = left_out is not None and arguments.process_index == 0
    with (
        arguments.main_process_first(),  # the others then find the result in the cache
        _listing(left_out) if is_listed else nullcontext() as listing,
    ):
        reading = copy.copy(request)
        reading.keep = list(RULES) if is_uncleaned else request.keep
        splits = read_corpora(
            reading, corpora, validation_sets, encoding, text_limit, listing, not is_uncleaned
        )
    settings = request.settings() | {
        "corpus": fingerprint(joined(splits.training)),
        "validation": fingerprint(joined(splits.validation)),
        "monolingual": xxhash.xxh3_128_hexdigest("\n".join(texts).encode()) if texts else None,
        "from_checkpoint": base and _fingerprint_weights(base[0]),
        "processes": arguments.world_size,
    }

    try:
        on_main_process(lambda: folder.claim(settings, text_limit=text_limit, is_cleaned=not is_uncleaned))
        hub_id = None
        if push_to_hub:
            hub_id = on_main_process(lambda: uploading.create_repository(folder.path, arguments, overwrite))
        if not on_main_process(lambda: folder.has_final_model):
            checkpoint = on_main_process(folder.checkpoint_to_resume)
            with arguments.main_process_first():
                run = prepare(request, splits, arguments, machine, base, checkpoint, texts)
            on_main_process(lambda: folder.check_room(_names_of_files(run)))
            if checkpoint is None:
                on_main_process(clock.refuse_if_spent)
            origins = {
                "corpus": describe_origins(corpora),
                "validation": describe_origins(validation_sets) if validation_sets else None,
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


def _as_list(corpora: Any) -> list[Corpus]:
    return [] if corpora is None else list(corpora) if isinstance(corpora, list | tuple) else [corpora]


def _is_from_before_cleaning(request: Request, folder: OutputFolder) -> bool:
    record = folder.record_of(request.settings())
    return bool(record and list_checkpoints(folder.path)) and not record.get("is_cleaned")


def _listing(path: Any) -> Any:
    file = Path(path).expanduser()
    if file.is_file() and file.stat().st_size and not file.read_bytes().startswith(b'{"reason": '):
        raise UserError(
            f"{path} is no list of pairs that were left out, and would be lost: name another file."
        )
    return streams.open_output(path, io.BytesIO(), overwrite=True)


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
    if model.config.directions and not (request.source or request.target or request.directions):
        raise UserError(f"{path} has several directions: say which to train with --directions.")
    if not request.directions:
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
