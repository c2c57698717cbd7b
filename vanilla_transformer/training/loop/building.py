"""The model that a run trains: a new one, or one with a checkpoint's weights."""

import os
from itertools import chain
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.training.plan.arguments import config_fields
from vanilla_transformer.training.plan.request import Request

Start = tuple[PreTrainedModel, PreTrainedTokenizerBase]


def load_start(path: str | os.PathLike[str], revision: str | None = None) -> Start:
    """Weights are mapped from their file, which the run may later delete. NFS forbids that, so copy them."""
    model, tokenizer = load_checkpoint(path, revision=revision)
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    return model, tokenizer


def as_requested_class(model: PreTrainedModel, request: Request) -> PreTrainedModel:
    """The model to fine-tune, as an instance of `request.model_class` if that is given."""
    if request.model_class is None:
        return model
    config_class = request.config_class
    shared = config_fields(config_class) & config_fields(type(model.config))
    settings = {name: getattr(model.config, name) for name in shared - {"architectures"}}
    try:
        config = config_class(**settings | request.config_settings)
    except (ValueError, TypeError) as error:
        raise UserError(one_line(error)) from error
    return rebuild(model, request.model_class, config)


def rebuild(start: PreTrainedModel, model_class: Any, config: Any) -> PreTrainedModel:
    """A new model that shares the weights of `start`. None may be dropped, and none left random."""
    model = model_class(config)
    ours, theirs = model.state_dict(), start.state_dict()
    reshaped = {name for name in ours.keys() & theirs.keys() if ours[name].shape != theirs[name].shape}
    misfits = {"missing": ours.keys() - theirs.keys(), "left over": theirs.keys() - ours.keys()}
    for fault, names in (misfits | {"of another shape": reshaped}).items():
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(
                f"The weights do not fit {model_class.__name__} ({fault}: {min(names)}{others}): "
                "train that class from scratch, or leave out model_class."
            )
    model.load_state_dict(theirs, assign=True)
    model.tie_weights()
    model.generation_config = start.generation_config
    return model
