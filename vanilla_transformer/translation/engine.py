"""Token ids in, hypotheses out, at a chosen precision."""

from dataclasses import replace
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.kernels.decoding import KernelDecoding
from vanilla_transformer.kernels.recording import Unsupported
from vanilla_transformer.model.decoding import Decoding
from vanilla_transformer.model.search import Hypothesis, SearchOptions
from vanilla_transformer.model.shortcuts import is_watched

PRECISIONS = ("fp32", "bf16", "int8")
# int8 drops hypotheses whose log-probability is this far behind the best one's.
INT8_BEAM_MARGIN = 2.0


class Engine:
    """`search` and `score` are those of `model.decoding.Decoding`, and safe to call from several threads.

    fp32 copies the weights and leaves the model as it is, bf16 converts it, and int8 uses it up: no
    float32 copy of it remains.
    """

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        self.precision = precision
        self._decoding = _prepare(model, precision)
        self.score = self._decoding.score

    def search(
        self, sources: list[list[int]], options: SearchOptions, batch_size: int | None = None
    ) -> list[list[Hypothesis]]:
        search = self._pruned_search if self.precision == "int8" else self._decoding.search
        results = search(sources, options, batch_size)
        if not all(results):
            raise UserError(
                "The search found no translation: either the settings forbid every token, so relax them, "
                "or the model's weights are not finite, so use an earlier checkpoint."
            )
        return results

    def _pruned_search(
        self, sources: list[list[int]], options: SearchOptions, batch_size: int | None
    ) -> list[list[Hypothesis]]:
        """Pruning picks the best translation however many are asked for; a wider search adds runners-up."""
        results = self._decoding.search(sources, replace(options, beam_margin=INT8_BEAM_MARGIN), batch_size)
        if short := [index for index, found in enumerate(results) if len(found) < options.num_results]:
            width = options.num_beams + options.num_results
            wider = replace(options, num_beams=width, num_results=width)
            more = self._decoding.search([sources[index] for index in short], wider, batch_size)
            for index, others in zip(short, more, strict=True):
                found = results[index] + [h for h in others if h not in results[index]]
                # One that outscores the first would break the order, so it is the last resort.
                ranked = sorted(found, key=lambda h: (h.score > found[0].score, -h.score))
                results[index] = ranked[: options.num_results]
        return results


def _prepare(model: Any, precision: str) -> Decoding:
    if precision == "bf16":
        model.bfloat16()  # the kernels share these weights with transformers' loop
    try:
        if any(map(is_watched, model.modules())):
            raise Unsupported("it has hooks")
        decoding = KernelDecoding(model, precision)
    except Unsupported as reason:
        if precision == "int8":
            raise UserError(f"This model cannot run in int8, as {reason}: choose fp32 or bf16.") from None
        return Decoding(model)
    if precision == "int8":
        for name, parameter in model.named_parameters():
            # Small tensors are copied, as they would keep the whole of a memory-mapped checkpoint open.
            converted = parameter.dim() == 2 and "embed_positions" not in name
            parameter.data = parameter.new_empty(0) if converted else parameter.data.clone()
    return decoding
