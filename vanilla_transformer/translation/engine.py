"""Token ids in, hypotheses out, at a chosen precision."""

import dataclasses
from typing import Any

import torch

from ..errors import UserError
from ..kernels.decoding import KernelDecoding
from ..kernels.recording import Unsupported
from ..model.decoding import Decoding
from ..model.search import Hypothesis, SearchOptions
from ..model.shortcuts import decoding_kernels, is_watched

PRECISIONS = ("fp32", "bf16", "int8")
# int8 drops hypotheses whose log-probability is this far behind the best one's.
INT8_BEAM_MARGIN = 2.0


class Engine:
    """`search` and `score` are those of `model.decoding.Decoding`, and safe to call from several threads.

    In fp32 the model is left as it is. In bf16 and int8 it is used up: no float32 copy of it remains.
    """

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        if precision not in PRECISIONS:
            raise UserError(f"There is no precision {precision!r}: choose one of {', '.join(PRECISIONS)}.")
        self.precision = precision
        self._decoding = _prepare(model, precision)
        self.score = self._decoding.score

    def search(
        self, sources: list[list[int]], options: SearchOptions, batch_size: int | None = None
    ) -> list[list[Hypothesis]]:
        if self.precision == "int8" and options.num_results == 1:
            options = dataclasses.replace(options, beam_margin=INT8_BEAM_MARGIN)
        return self._decoding.search(sources, options, batch_size)


def _prepare(model: Any, precision: str) -> Decoding:
    try:
        if any(map(is_watched, model.modules())):
            raise Unsupported("it has hooks")
        if precision == "fp32":
            return decoding_kernels(model) or Decoding(model)
        decoding = KernelDecoding(model, precision)
    except Unsupported as reason:
        if precision == "int8":
            raise UserError(f"This model cannot run in int8, as {reason}: choose fp32 or bf16.") from None
        return Decoding(model.bfloat16() if precision == "bf16" else model)
    for name, parameter in model.named_parameters():
        # Small tensors are copied, as they would keep the whole of a memory-mapped checkpoint open.
        converted = parameter.dim() == 2 and "embed_positions" not in name
        parameter.data = torch.empty(0) if converted else parameter.data.clone()
    return decoding
