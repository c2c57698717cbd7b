"""From a checkpoint's name to an engine and a codec, by the quickest way that is known to be right."""

import logging
import os
import sys
from typing import Any, NamedTuple

from vanilla_transformer.errors import UserError
from vanilla_transformer.runtime.driving.runner import KernelDecoding
from vanilla_transformer.translation import quick_start
from vanilla_transformer.translation.codec import Codec, make_codec
from vanilla_transformer.translation.engine import Engine, QuickEngine

logger = logging.getLogger(__name__)

ANY_DEVICE = (None, "auto")


class Opened(NamedTuple):
    engine: Engine
    codec: Codec
    tokenizer: Any  # None until the engine has loaded the model


def open_checkpoint(
    checkpoint: str | os.PathLike[str], precision: str, device: Any, revision: str | None
) -> Opened:
    # Once torch is in, there is little time to save, and the model in memory needs its files no more.
    if "transformers" not in sys.modules and (device in ANY_DEVICE or str(device) == "cpu"):
        origin = quick_start.Origin.of(checkpoint, revision)
        may_take_a_gpu = device in ANY_DEVICE and precision != "int8"
        if origin and (prepared := quick_start.load(origin, precision, may_take_a_gpu)):
            return Opened(QuickEngine(prepared, origin, precision), prepared.codec, None)
    return _load(checkpoint, precision, device, revision)


def _load(checkpoint: str | os.PathLike[str], precision: str, device: Any, revision: str | None) -> Opened:
    is_a_slow_start = "transformers" not in sys.modules

    from vanilla_transformer.backends.devices import default_device
    from vanilla_transformer.checkpoints.loading import load_checkpoint
    from vanilla_transformer.model.modeling import VanillaTransformerForConditionalGeneration

    if device in ANY_DEVICE:
        device = "cpu" if precision == "int8" else default_device()
    device = _checked_device(device)
    if precision == "int8" and device.type != "cpu":
        raise UserError(f"int8 runs on the CPU only: on {device}, use bf16.")
    before = quick_start.Origin.of(checkpoint, revision)
    model, tokenizer = load_checkpoint(checkpoint, revision=revision)
    engine, codec = Engine(model.to(device), precision), make_codec(tokenizer)

    decoding, origin = engine.decoding(), quick_start.Origin.of(checkpoint, revision)
    is_stock = type(model) is VanillaTransformerForConditionalGeneration and quick_start.code_is_as_on_disk()
    # Loading from the Hub adds files. None may have changed under it.
    if (
        is_stock
        and isinstance(decoding, KernelDecoding)
        and before
        and origin
        and {*before.files} <= {*origin.files}
    ):
        is_saved = quick_start.save(
            origin, quick_start.Prepared(decoding, codec, engine.settings), default_device().type != "cpu"
        )
        if is_saved and is_a_slow_start:
            logger.warning(
                "This model is now compiled for the CPU, so it will start in a moment from now on."
            )
    return Opened(engine, codec, tokenizer)


def _checked_device(wanted: Any) -> Any:
    import torch

    try:
        device = torch.empty(0, device=wanted).device
        torch.zeros(1, device=device).item()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the kind of device
        raise UserError(f"There is no device {wanted!r} here: name another, such as cpu.") from error
    return device
