"""The mean of several checkpoints' weights, which often translates better than any of them (section 6.1)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.cards import write_average_card
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.selection import WeightAverage

# Checkpoints may differ in these and still compute the same function of their weights.
INCIDENTAL_FIELDS = {
    "dropout",
    "label_smoothing",
    "use_cache",
    "dtype",
    "transformers_version",
    "_name_or_path",
}


def average_checkpoints(
    paths: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write to `output` the mean of checkpoints of one model, with the last one's generation settings."""
    if isinstance(paths, str | os.PathLike) or not paths:
        raise UserError("There is nothing to average: give a list of checkpoints.")
    folder = OutputFolder(output)
    folder.refuse_finished_model(overwrite)
    for path in paths:
        folder.refuse_own_checkpoint(path)
    average, first = WeightAverage(), None
    for path in paths:
        model, tokenizer = load_checkpoint(path)
        identity = _identity(model, tokenizer)
        first = first or identity
        for name in first | identity:
            if identity.get(name) != first.get(name):
                raise UserError(f"{path} and {paths[0]} differ in {name}: average checkpoints of one model.")
        average.add(model.state_dict())
    model.load_state_dict(average.weights)

    def write(staged: Path) -> None:
        save_model(model, tokenizer, staged)
        write_average_card(staged, model.config, folder.path.resolve().name, paths)

    try:
        folder.claim({"averaged": paths}, overwrite)
        folder.begin()
        folder.stage_final_model(write)
        folder.publish()
        folder.release(finished=True)
    finally:
        folder.release(finished=False)


def _identity(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    config = {name: value for name, value in model.config.to_dict().items() if name not in INCIDENTAL_FIELDS}
    return config | {"vocabulary": (tokenizer.get_vocab(), getattr(tokenizer, "target_encoder", None))}
