"""The user's options, divided between the plan, the model's config and Trainer."""

import inspect
import math
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from transformers import Seq2SeqTrainingArguments
from transformers.integrations import get_reporting_integration_callbacks, is_tensorboard_available

from vanilla_transformer.backends.devices import default_device
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.training.plan.recipes import CHOICES, PLAN_FIELDS, VARIATIONS, Plan
from vanilla_transformer.training.plan.schedule import NO_STEP_LIMIT

TRAINER_FIELDS = frozenset(field.name for field in fields(Seq2SeqTrainingArguments) if field.init)

STEPS_BETWEEN_CHECKS = 10  # of the loss. Reading it makes the host wait for a GPU.
MOST_WORKERS = 6  # that prepare batches for a GPU

# What `train` does in any case, so asking for it changes nothing.
ALWAYS = ("do_train", "do_eval", "predict_with_generate", "load_best_model_at_end", "greater_is_better")
REFUSED = {
    "output_dir": "give `output`",
    "resume_from_checkpoint": "the same command resumes by itself, and --from starts from a checkpoint",
    "save_only_model": "a checkpoint must be able to resume the run",
    "enable_jit_checkpoint": "a stop signal always saves",
    "auto_find_batch_size": "use --set batch_tokens=N",
    "train_sampling_strategy": "batches are always grouped by length",
    "dataloader_drop_last": "every pair is used once an epoch",
    "metric_for_best_model": "weights are chosen by BLEU",
    "generation_config": "edit generation_config.json afterwards",
    "generation_max_length": "edit generation_config.json afterwards",
    "fsdp": "shard with the stock Seq2SeqTrainer",
    "deepspeed": "shard with the stock Seq2SeqTrainer",
}
# Options whose names begin like this cannot change the weights, so a resumed run may change them.
INCIDENTAL = ("log", "save_", "hub_", "dataloader_", "report_to", "run_name", "disable_tqdm")

# Each allowed range: its description for the user, its test, and the options that it applies to.
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "a whole number from 1 up": (
        lambda value: isinstance(value, int) and value > 0,
        "max_steps batch_tokens gradient_accumulation_steps per_device_train_batch_size validation_tokens "
        "average_count",
    ),
    "a number above 0": (
        lambda value: value > 0,
        "num_train_epochs learning_rate eval_steps average_spacing",
    ),
    "a number above 0, up to 1": (lambda value: 0 < value <= 1, "decay_share warmup_share"),
    "a number from 0 to below 1": (
        lambda value: 0 <= value < 1,
        "dropout label_smoothing both_ways_share addition_start adam_beta1 adam_beta2 "
        + " ".join(VARIATIONS),
    ),
    "a number from 0 up": (
        lambda value: value >= 0,
        "warmup_steps weight_decay max_grad_norm adam_epsilon patience muon_block_rows anchor_weight "
        "addition_share sampled_outputs",
    ),
    "true or false": (
        lambda value: value in (0, 1),
        "mixes_lengths matches_cross_attention embeds_by_company always_average fits_length_penalty",
    ),
}


def config_fields(config_class: Any) -> set[str]:
    """A config declares its fields as a dataclass does, or in the older style as arguments of `__init__`."""
    arguments = inspect.signature(config_class.__init__).parameters.values()
    optional = {argument.name for argument in arguments if argument.default is not argument.empty}
    return optional | {field.name for field in fields(config_class)}


def gather_options(
    model_settings: dict[str, Any], trainer_arguments: dict[str, Any], config_class: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check every name. Returns the settings of the config, and the options of the plan and Trainer."""
    in_config = config_fields(config_class)
    for name in sorted(model_settings.keys() - in_config - PLAN_FIELDS):
        raise UserError(f"{name} is a field of neither the model's config nor the plan: check its spelling.")
    for name in sorted(trainer_arguments.keys() - TRAINER_FIELDS - PLAN_FIELDS):
        raise UserError(f"{name} is an argument of neither train nor Trainer: check its spelling.")
    options = {name: value for name, value in model_settings.items() if name in PLAN_FIELDS}
    options |= {
        name: value
        for name, value in trainer_arguments.items()
        if value is not None and not (name in ALWAYS and value)
    }
    if options.get("max_steps") == -1:  # Trainer's way to give no limit
        del options["max_steps"]
    if "label_smoothing_factor" in options:  # the model smooths its own loss, and faster
        options["label_smoothing"] = options.pop("label_smoothing_factor")
    if switches := {name: options.pop(name) for name in ("bf16", "fp16") if name in options}:
        options.setdefault("precision", next((name for name, is_on in switches.items() if is_on), "fp32"))
    if os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):  # from `accelerate launch`
        options.setdefault("precision", os.environ["ACCELERATE_MIXED_PRECISION"])

    for name in sorted(options.keys() & REFUSED):
        if options[name]:
            raise UserError(f"train does not take {name}: {REFUSED[name]}.")
    for wanted, (is_allowed, names) in RANGES.items():
        for name in sorted(options.keys() & names.split()):
            value = options[name]
            if not (isinstance(value, int | float) and math.isfinite(value) and is_allowed(value)):
                raise UserError(f"{name} cannot be {value!r}: give {wanted}.")
    for name in options.keys() & CHOICES:
        if options[name] not in CHOICES[name]:
            raise UserError(
                f"There is no {name} {options[name]!r}: choose one of {', '.join(CHOICES[name])}."
            )
    if options.get("save_strategy") == "best":
        raise UserError("train does not take save_strategy=best: the best weights are kept in any case.")
    return {name: value for name, value in model_settings.items() if name in in_config}, options


def planned_options(
    options: dict[str, Any], tokens_per_pair: float, steps_per_epoch: int = 1
) -> dict[str, Any]:
    """The options that belong to the plan, with those that count in pairs or epochs converted."""
    given = {name: value for name, value in options.items() if name in PLAN_FIELDS}
    if "per_device_train_batch_size" in options:
        given.setdefault("batch_tokens", math.ceil(options["per_device_train_batch_size"] * tokens_per_pair))
    if "num_train_epochs" in options:
        given.setdefault("max_steps", math.ceil(options["num_train_epochs"] * steps_per_epoch))
    if options.get("eval_strategy") in ("epoch", "no"):  # the last step is always validated
        given["eval_steps"] = steps_per_epoch if options["eval_strategy"] == "epoch" else NO_STEP_LIMIT
    if "optim" in options:
        given["optimizer"] = "adam"  # anything but "muon" leaves the optimiser to Trainer
    return given


def keeps_checkpoints(options: dict[str, Any]) -> bool:
    """Checkpoints that the user asked for stay. The others only serve to resume."""
    return bool(options.keys() & {"save_steps", "save_strategy", "save_total_limit"})


def build_arguments(
    output: Path, options: dict[str, Any], plan: Plan | None = None, is_subclass: bool = False
) -> Seq2SeqTrainingArguments:
    """Trainer's arguments. Building them also joins the other processes, if there are any."""
    values = {
        "output_dir": str(output),
        "use_cpu": default_device().type == "cpu",
        "report_to": "none",
        "logging_steps": STEPS_BETWEEN_CHECKS,
        "logging_nan_inf_filter": False,  # it would wait for the device at every step
        "save_strategy": "steps" if "save_steps" in options else "no",  # "no": Pace saves by the clock
        "save_total_limit": None if keeps_checkpoints(options) else 2,
        "disable_tqdm": False,
        "ddp_find_unused_parameters": is_subclass,  # it costs time, and the stock model uses every one
        "use_cache": True,  # Trainer copies this into the config that is saved
    } | options
    if plan is not None:
        if plan.max_steps is None and "lr_scheduler_type" in options:
            raise UserError("lr_scheduler_type needs the length of the run in steps: add --max-steps.")
        if plan.max_steps is None and any(
            0 < options.get(name, 1) < 1 for name in ("save_steps", "logging_steps")
        ):
            raise UserError("A timed run has no known number of steps to take a share of: give whole steps.")
        values |= asdict(plan) | {"max_steps": plan.max_steps or NO_STEP_LIMIT, "eval_strategy": "steps"}
        values |= {"bf16": plan.precision == "bf16", "fp16": plan.precision == "fp16"}
    try:
        arguments = Seq2SeqTrainingArguments(
            **{name: values[name] for name in values.keys() & TRAINER_FIELDS}
        )
        get_reporting_integration_callbacks(arguments.report_to)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"Trainer refuses its arguments: {one_line(error)}") from error
    if values.get("precision") == "int16" and arguments.device.type != "cpu":
        raise UserError("int16 is for CPUs: choose another precision, or add --use-cpu.")
    if "tensorboard" in arguments.report_to and not is_tensorboard_available():
        raise UserError("TensorBoard is not installed: run `pip install tensorboard`.")
    if arguments.device.type != "cpu" and "dataloader_num_workers" not in options and sys.platform == "linux":
        spare_cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
        arguments.dataloader_num_workers = max(0, min(MOST_WORKERS, spare_cores))
    # One GPU a process: Trainer would otherwise use DataParallel, which cannot divide token batches.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
