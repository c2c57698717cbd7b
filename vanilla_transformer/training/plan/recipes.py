"""Every choice that `train` makes for the user: model size, vocabulary, optimiser, batches and schedule.

"paper" is section 5 as published. "default" aims to learn most per minute.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vanilla_transformer.model.configuration import VanillaTransformerConfig
from vanilla_transformer.training.plan.machine import Machine

RECIPES = ("default", "paper")
CHOICES = {"optimizer": ("muon", "adam"), "precision": ("fp32", "bf16", "fp16", "int16")}

MAX_SENTENCE_TOKENS = 256  # longer pairs are left out of training
MAX_VALIDATION_PAIRS = 3000
FEW_PAIRS = 2000  # in fine-tuning on no more than these, none stays held out
MOST_REPEATS, MOST_SAMPLED_UP = 1000, 20
SAMPLED_OUTPUTS = 1500  # tokens in the softmax of a training step on a CPU, beside the batch's own
MUON_SHARE = 0.05  # of a step's arithmetic
UNTIMED_MINUTES = 12 * 60  # a run with no limit is planned to take no longer than this

VARIATIONS = {
    "upper_case_share": 0.07,
    "title_case_share": 0.05,
    "no_stop_share": 0.2,
    "noise_share": 0.005,
    "name_share": 0.15,
    "term_share": 0.02,
}

# The default recipe's presets, largest first: the pairs that each needs, and its largest vocabulary.
SIZES = {"base": (1_000_000, 32_000), "small": (100_000, 32_000), "tiny": (0, 24_000)}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The facts that a plan is made from."""

    config: VanillaTransformerConfig
    machine: Machine
    corpus_tokens: int  # target tokens in an epoch
    max_minutes: float | None = None
    fine_tuning: bool = False
    has_monolingual_text: bool = False
    held_out_share: float = 0.0  # beside the training pairs, of those that are to join them


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one run trains. `train` takes each field as a keyword, and the command as an option."""

    optimizer: str  # "muon" (with AdamW for all but the layers' matrices) or "adam"
    muon_block_rows: int = 0  # Muon orthogonalizes blocks of this many rows; 0 for whole matrices
    learning_rate: float  # at its peak
    adam_beta1: float = 0.9
    adam_beta2: float = 0.98
    adam_epsilon: float = 1e-9
    weight_decay: float
    max_grad_norm: float  # 0 for no clipping
    dropout: float
    label_smoothing: float
    # A new model's starting weights: see loop/head_start.py.
    matches_cross_attention: bool = False
    embeds_by_company: bool = False
    sampled_outputs: int = 0  # see backends/stand_ins/sampled_softmax.py; 0 scores the whole vocabulary
    both_ways_share: float = 0.0  # the first share of the run also translates from target to source
    # The shares of the pairs that loop/variations.py changes.
    upper_case_share: float = 0.0
    title_case_share: float = 0.0
    no_stop_share: float = 0.0
    noise_share: float = 0.0
    name_share: float = 0.0
    term_share: float = 0.0
    anchor_weight: float = 0.0  # of staying close to the starting model: see loop/anchoring.py
    addition_start: float = 0.0  # the share of the run after which loop/late_data.py adds to the batches
    addition_share: float = 0.0  # the tokens that it adds, beside those of a batch
    precision: str  # of the matrix products; the weights stay in fp32

    batch_tokens: int  # on each side, on one device
    gradient_accumulation_steps: int
    mixes_lengths: bool = False  # in one batch

    max_steps: int | None  # None leaves the end to the clock
    warmup_steps: int
    warmup_share: float  # the warm-up ends by this share of the run, even if its steps turn out slow
    decay_share: float | None  # the last share of the run decays linearly; None is the paper's formula

    eval_steps: int
    validation_tokens: int  # a larger validation set is sampled
    patience: int  # validations without a gain that make a plateau; 0 never stops early
    average_count: int  # snapshots to average; the last is taken at the end of the run
    average_spacing: float  # the share of the run between two snapshots
    always_average: bool  # even if other weights validate better
    fits_length_penalty: bool = False


PLAN_FIELDS = frozenset(field.name for field in fields(Plan))


def held_out_pairs(pairs: int, parts: int = 1, joins_later: bool = False) -> int:
    """Of one of several parts. Pairs that are trained on later can be spared more easily."""
    return _clamp(pairs / (5 if joins_later else 20), 1, max(300, 1000 // parts))


def sampling_up(size: float, largest: float) -> float:
    """A small part's pairs are repeated, though not until it is as large as the largest."""
    return min(MOST_SAMPLED_UP, math.sqrt(largest / max(1, size)))


def choose_preset(recipe: str, pairs: int, machine: Machine, max_minutes: float | None) -> str:
    """The largest model that the corpus can feed, and that has time to see 15 tokens a parameter."""
    if recipe == "paper":
        return "base"
    for preset, (pairs_needed, vocab_size) in SIZES.items():
        config = VanillaTransformerConfig.from_preset(preset, vocab_size=vocab_size)
        parameters = parameters_at_work(config, machine)
        affordable = machine.tokens_in(max_minutes or UNTIMED_MINUTES, parameters)
        if pairs >= pairs_needed and affordable >= 15 * parameters:
            return preset
    return "tiny"


def choose_vocab_size(recipe: str, pairs: int, preset: str) -> int:
    """Longer tokens make shorter sentences, but rare tokens are learned badly."""
    if recipe == "paper":
        return 37_000
    _, largest = SIZES.get(preset, SIZES["base"])
    return 64 * _clamp(60 * math.sqrt(pairs) / 64, 16, largest // 64)


def can_go_both_ways(config: VanillaTransformerConfig) -> bool:
    has_tags = config.target_language == "mul"
    return not (has_tags or config.target_vocab_size or config.decoder_start_token_id == config.eos_token_id)


def count_parameters(config: VanillaTransformerConfig) -> int:
    """The matrices only, which is near enough for planning."""
    assert config.d_k and config.d_v  # the config fills them in
    attention = 2 * config.d_model * config.num_heads * (config.d_k + config.d_v)
    feed_forward = 2 * config.d_model * config.d_ff
    encoder = config.encoder_layers * (attention + feed_forward)
    decoder = config.decoder_layers * (2 * attention + feed_forward)
    return encoder + decoder + config.vocab_size * config.d_model


def parameters_at_work(config: VanillaTransformerConfig, machine: Machine) -> int:
    """Those that a step of the default recipe multiplies by. The batch's own tokens double the sample."""
    passed_over = max(0, config.vocab_size - 2 * SAMPLED_OUTPUTS) if _samples_outputs(config, machine) else 0
    return count_parameters(config) - passed_over * config.d_model


def mixes_lengths(recipe: str, machine: Machine, given: dict[str, Any]) -> bool:
    """Only the CPU's attention skips padding."""
    return given.get("mixes_lengths", recipe == "default" and machine.is_cpu)


def plan_batches(recipe: str, work: Workload, given: dict[str, Any]) -> tuple[int, int]:
    """Tokens in a batch on one device, and batches accumulated for a step."""
    processes = work.machine.processes
    if recipe == "paper":
        step_tokens = min(25_000, work.corpus_tokens)
    else:
        # A short run gains more from many steps than it loses to each one's fixed cost.
        step_tokens = _clamp(
            math.sqrt(min(12.25 * work.corpus_tokens, _affordable_tokens(work))), 1000, 25_000
        )
        if work.fine_tuning:  # a few corrections need many steps
            step_tokens = min(step_tokens, max(MAX_SENTENCE_TOKENS, work.corpus_tokens // 8))
        if step_tokens <= work.machine.batch_tokens or "batch_tokens" in given:
            return given.get("batch_tokens", step_tokens), given.get("gradient_accumulation_steps", 1)
    # A large step keeps its size, however it is shared among processes and accumulated batches.
    accumulation = math.ceil(step_tokens / processes / given.get("batch_tokens", work.machine.batch_tokens))
    accumulation = given.get("gradient_accumulation_steps", accumulation)
    share = max(math.ceil(step_tokens / processes / accumulation), MAX_SENTENCE_TOKENS)
    return given.get("batch_tokens", share), accumulation


def make_plan(
    recipe: str, work: Workload, steps_per_epoch: int, validation_tokens: int, given: dict[str, Any]
) -> Plan:
    """The recipe's plan. Fields in `given` are the user's and stand; the rest are fitted around them."""
    step_tokens = work.corpus_tokens / steps_per_epoch
    affordable_steps = math.ceil(_affordable_tokens(work) / step_tokens)
    if "max_steps" in given:
        max_steps = given["max_steps"]
    elif recipe == "paper":
        max_steps = 300_000 if _is_big(work.config) else 100_000
    elif work.max_minutes is None:
        epochs, fewest_steps = (10, 200) if work.fine_tuning else (40, 2000)
        max_steps = min(max(epochs * steps_per_epoch, fewest_steps), 100_000, affordable_steps)
    else:
        max_steps = None
    steps = min(max_steps or math.inf, affordable_steps if work.max_minutes else math.inf)  # expected

    if work.max_minutes:  # validating must leave time to train
        validation_tokens = min(validation_tokens, max(500, int(steps * step_tokens / 100)))
    # A validation token costs about as much as 1.5 training tokens, so this spends at most 5% on validation.
    affordable_interval = math.ceil(30 * validation_tokens / step_tokens)
    batch_tokens, accumulation = plan_batches(recipe, work, given)
    shared = {
        "batch_tokens": batch_tokens,
        "gradient_accumulation_steps": accumulation,
        "mixes_lengths": mixes_lengths(recipe, work.machine, given),
        "precision": work.machine.precision,
        "label_smoothing": work.config.label_smoothing,
        "max_steps": max_steps,
        "validation_tokens": validation_tokens,
        "eval_steps": max(affordable_interval, _clamp(min(steps / 20, 4 * steps_per_epoch), 25, 1000)),
    }
    # As in Trainer, a number of steps below 1 is a share of the run.
    given = given | {
        name: math.ceil(given[name] * steps if given[name] < 1 else given[name])
        for name in given.keys() & {"warmup_steps", "eval_steps"}
    }
    if "warmup_steps" in given:
        given.setdefault("warmup_share", 1.0)
    if recipe == "paper":
        return replace(_paper(work.config, given.get("warmup_steps", 4000), shared), **given)
    return replace(_default(work, steps, steps / steps_per_epoch, shared, given), **given)


def _paper(config: VanillaTransformerConfig, warmup_steps: int, shared: dict[str, Any]) -> Plan:
    # Section 6.1 averages checkpoints written 10 minutes apart: 1,500 of base's steps, 600 of big's.
    count, spacing = (20, 600 / 300_000) if _is_big(config) else (5, 1500 / 100_000)
    return Plan(
        optimizer="adam",
        learning_rate=(config.d_model * max(1, warmup_steps)) ** -0.5,  # the peak of equation 3
        weight_decay=0.0,
        max_grad_norm=0.0,
        dropout=config.dropout,
        warmup_steps=warmup_steps,
        warmup_share=1.0,
        decay_share=None,
        patience=0,
        average_count=count,
        average_spacing=spacing,
        always_average=True,
        **shared,
    )


def _default(
    work: Workload, steps: float, epochs: float, shared: dict[str, Any], given: dict[str, Any]
) -> Plan:
    # Measured at d_model 128. A wider post-norm model needs a lower rate and a longer warm-up.
    width = max(1, work.config.d_model / 128)
    learning_rate = 0.004 / width
    if not work.fine_tuning:  # few steps must each go further
        learning_rate = round(learning_rate * float(np.clip((3000 / steps) ** 0.25, 1, 1.5)), 6)
    # Only with many epochs.
    both_ways_share = round(float(np.interp(epochs, [8, 25], [0, 0.5])), 2) * can_go_both_ways(work.config)
    plan = Plan(
        optimizer="muon",
        muon_block_rows=_muon_block_rows(work, work.corpus_tokens * epochs / steps),
        learning_rate=learning_rate,
        weight_decay=_weight_decay(given.get("learning_rate", learning_rate), steps / epochs),
        max_grad_norm=1.0,
        dropout=_dropout(epochs, count_parameters(work.config) / work.corpus_tokens),
        both_ways_share=both_ways_share,
        warmup_steps=math.ceil(min(100 * width, steps / 5)),
        warmup_share=0.2,
        decay_share=0.6,
        patience=4,
        average_count=8,
        average_spacing=0.025,
        always_average=False,
        **shared,
    )
    if work.fine_tuning:  # move gently, and do not decay what the checkpoint already knows
        return replace(
            plan,
            optimizer="adam",
            learning_rate=plan.learning_rate / 10,
            anchor_weight=4.0,
            addition_start=0.5 * bool(work.held_out_share),
            addition_share=round(2 * work.held_out_share, 3),  # they have half the run
            weight_decay=0.0,
            dropout=max(work.config.dropout, 0.1),  # a new model may have needed none
            both_ways_share=0.0,
        )
    if work.has_monolingual_text:  # the model is its own back-translator, once it has learned both ways
        share = given.get("both_ways_share", 0.4)
        plan = replace(plan, both_ways_share=share, addition_start=share, addition_share=1.0)
    return replace(
        plan,
        matches_cross_attention=True,
        embeds_by_company=True,
        sampled_outputs=SAMPLED_OUTPUTS * _samples_outputs(work.config, work.machine),
        fits_length_penalty=True,
        **VARIATIONS,  # type: ignore[arg-type]
    )


def _samples_outputs(config: VanillaTransformerConfig, machine: Machine) -> bool:
    return machine.is_cpu and config.output_vocab_size > 3 * SAMPLED_OUTPUTS


def _muon_block_rows(work: Workload, step_tokens: float) -> int:
    """Muon's cost does not shrink with the batch, so on a CPU it could be most of a wide model's step."""
    width = rows = work.config.d_model
    if not work.machine.is_cpu or width <= 128:
        return 0
    # In operations a parameter, Muon costs about this, and the rest of a step 6 a token.
    while rows > 64 and rows % 2 == 0 and 4 * rows + 34 * rows**2 / width > MUON_SHARE * 6 * step_tokens:
        rows //= 2
    return rows if rows < width else 0


def _dropout(epochs: float, parameters_per_token: float) -> float:
    """Dropout slows learning, so it pays only over many epochs of a corpus that could be memorised."""
    exposure = math.log(max(1, (epochs - 1) * parameters_per_token))
    return round(float(np.interp(exposure, np.log([5, 40, 190, 800]), [0, 0.1, 0.17, 0.3])), 2)


def _weight_decay(learning_rate: float, steps_per_epoch: float) -> float:
    """Decay erases an update in about 1 / (rate * decay) steps. Six epochs' worth of them worked best."""
    return round(float(np.clip(1 / (learning_rate * 6 * steps_per_epoch), 0.1, 0.6)), 2)


def _affordable_tokens(work: Workload) -> float:
    parameters = (
        count_parameters(work.config) if work.fine_tuning else parameters_at_work(work.config, work.machine)
    )
    return work.machine.tokens_in(work.max_minutes or UNTIMED_MINUTES, parameters)


def _is_big(config: VanillaTransformerConfig) -> bool:
    return config.d_model >= 1024


def _clamp(value: float, lowest: int, highest: int) -> int:
    return max(lowest, min(round(value), highest))
