"""The mean of several checkpoints' weights, which often translates better than any of them (section 6.1)."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.cards import write_average_card
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.checkpoints.parts.vocabulary import FINGERPRINT, fingerprint
from vanilla_transformer.checkpoints.publishing import check_destination, write_whole
from vanilla_transformer.checkpoints.relatedness import Probe, is_worse_than_all, share_a_start
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.errors import UserError

# Checkpoints may differ in these and still compute the same function of their weights.
INCIDENTAL_FIELDS = {
    *("dropout", "label_smoothing", "use_cache", "always_return_logits", "dtype", "bos_token_id"),
    *("architectures", "auto_map", "transformers_version", "_name_or_path"),
    *("max_position_embeddings", FINGERPRINT),  # compared as the position limit and the vocabulary
}
ADVICE = "average checkpoints of one run, or fine-tunings of one model."


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


@dataclass
class WeightAverage:
    """A running mean, so that any number of checkpoints take the memory of one."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0

    def add(self, weights: Mapping[str, Tensor]) -> None:
        self.count += 1
        if self.count == 1:
            self.weights = copy_weights(weights)
            return
        for name, mean in self.weights.items():
            latest = weights[name].cpu()
            if mean.is_floating_point() and not (mean.isinf() | latest.isinf()).any():
                mean.lerp_(latest, 1 / self.count)
            else:  # a subclass's counters and masks have no mean
                mean.copy_(latest)


def average_checkpoints(
    paths: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    revision: str | None = None,
) -> None:
    """Write to `output` the mean of checkpoints of one model, with the last one's generation settings.

    `revision` applies to each path that is a Hub id.
    """
    if isinstance(paths, str | os.PathLike) or not paths:
        raise UserError("There is nothing to average: give a list of checkpoints.")
    folder = Path(output).expanduser()
    for path in paths:
        check_destination(folder, os.path.expanduser(path), overwrite)  # noqa: PTH111 (a Hub id is not a path)
    average, first, probes = WeightAverage(), None, []
    for path in paths:
        model, tokenizer = load_checkpoint(path, revision=revision)
        identity = _identity(model, tokenizer)
        first = first or identity
        for name in first | identity:
            if identity.get(name) != first.get(name):
                raise UserError(f"{path} and {paths[0]} differ in {name}: average checkpoints of one model.")
        if average.count and not share_a_start(average.weights, model):
            raise UserError(f"{path} and {paths[0]} come from unrelated runs: {ADVICE}")
        average.add(model.state_dict())
        if average.count in (1, len(paths)):
            probes.append(Probe(model))
    model.load_state_dict(average.weights)
    members = (load_checkpoint(path, revision=revision)[0] for path in paths)
    if is_worse_than_all(model, members, probes):
        raise UserError(f"The mean is worse than each checkpoint, as with unrelated runs: {ADVICE}")

    def write(staged: Path) -> None:
        save_model(model, tokenizer, staged)
        write_average_card(staged, model.config, folder.resolve().name, paths)

    write_whole(folder, write, overwrite)


def _identity(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    config = {name: value for name, value in model.config.to_dict().items() if name not in INCIDENTAL_FIELDS}
    return config | {
        "class": type(model),
        "max_position_embeddings": model.config.position_limit,
        "vocabulary": fingerprint(tokenizer),
    }
