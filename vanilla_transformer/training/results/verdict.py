"""Whether a run has learned anything, and so whether its model may take the place of another.

BLEU cannot tell: it is 0 for a good model on a handful of pairs, and its scale depends on the language.
The test here is whether the model predicts a target better from its own source than from another pair's.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from vanilla_transformer.training.loop.collating import IGNORED, PaddedPairs

Summary = dict[str, Any]

SAMPLE_PAIRS, BATCH_PAIRS = 32, 4
# What the source is worth, in nats a token. On Multi30k it is 0.1 at BLEU 0.2, 0.4 at BLEU 1.4,
# 1.1 at BLEU 8.7, and 5 for a trained model.
GAIN_OF_READING, GAIN_OF_TRANSLATING = 0.25, 1.0
CLEAR_BLEU = 10  # a model that scores this translates, whatever its gain
NOISE_BLEU = 1  # noise can score this much
LONGEST_TRIAL_STEPS = 500  # a run this short may be a trial of the set-up, and need not translate yet
UNTRAINED_LOSS_MARGIN = 1.0  # a new model's loss is within this of guessing
LEAST_TIMED_PROGRESS = 0.5  # nats; the user of --max-minutes did not choose so few steps


@torch.no_grad()
def measure_learning(model: PreTrainedModel, pairs: PaddedPairs) -> dict[str, float]:
    """The loss on some training pairs, the same with their sources swapped, and that of guessing."""
    model.eval()
    rows = np.linspace(0, len(pairs) - 1, min(len(pairs), SAMPLE_PAIRS)).round().astype(int)
    losses, tokens = [0.0, 0.0], 0
    for indices in np.array_split(rows, math.ceil(len(rows) / BATCH_PAIRS)):
        batch = {name: ids.to(model.device) for name, ids in pairs.__getitems__(indices.tolist()).items()}
        labels = batch.pop("labels")
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        tokens += int((labels != IGNORED).sum())
        for shift in (0, 1):
            sources = {name: ids.roll(shift, dims=0) for name, ids in batch.items()}
            logits = model(**sources, decoder_input_ids=shifted, use_cache=False).logits.flatten(0, 1).float()
            losses[shift] += nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum").item()
    return {
        "loss": losses[0] / tokens,
        "loss_with_wrong_sources": losses[1] / tokens,
        "loss_of_guessing": math.log(model.config.output_vocab_size),
    }


def reads_source(summary: Summary) -> bool:
    return translates(summary) or _gain(summary) >= GAIN_OF_READING


def translates(summary: Summary) -> bool:
    return _gain(summary) >= GAIN_OF_TRANSLATING or _bleu(summary) >= CLEAR_BLEU


def failure(summary: Summary) -> str | None:
    """Why the run has failed, and what to do about it. None if it has not."""
    steps, lower_rate = summary["steps"], f"a --learning-rate below {summary['plan']['learning_rate']:.2g}"
    if summary["ending"] == "diverged":
        return f"The loss was no longer finite by step {steps:,}, so the run failed: train with {lower_rate}."
    if translates(summary) or "learning" not in summary:
        return None
    loss, guessing = summary["learning"]["loss"], summary["learning"]["loss_of_guessing"]
    if not (loss < guessing + UNTRAINED_LOSS_MARGIN or reads_source(summary)):
        return f"The model ended worse than an untrained one: train with {lower_rate}."
    progress = min(guessing, summary.get("loss_at_start", guessing)) - loss
    if summary["ending"] == "time" and progress < LEAST_TIMED_PROGRESS:
        return f"The model learned nothing in the {steps:,} steps that fitted: give more --max-minutes."
    if steps > LONGEST_TRIAL_STEPS and not reads_source(summary):
        return (
            f"After {steps:,} steps the model still ignores its source: check that the corpus's sides are "
            "aligned, and train for longer or with another --learning-rate."
        )
    return None


def objection_to_replacing(summary: Summary, earlier: Summary) -> str | None:
    """Why this run's model must not take the place of the one that `earlier` describes."""
    if reason := failure(summary):
        return reason
    # Trials may replace each other. A model that `train` did not make has no summary, and is no trial.
    is_no_loss = (
        "scores" in earlier and not translates(earlier) and _bleu(earlier) < _bleu(summary) + NOISE_BLEU
    )
    if translates(summary) or is_no_loss:
        return None
    return (
        f"After {summary['steps']:,} steps the model does not translate yet: "
        "train for longer, or choose another output."
    )


def _gain(summary: Summary) -> float:
    learning = summary.get("learning")  # earlier releases did not measure it
    if not learning or not learning["loss"] < learning["loss_of_guessing"]:
        return 0
    return learning["loss_with_wrong_sources"] - learning["loss"]


def _bleu(summary: Summary) -> float:
    return summary["scores"].get("bleu", 0)
