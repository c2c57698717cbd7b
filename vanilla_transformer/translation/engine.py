"""Token ids in, hypotheses out, at a chosen precision. torch is imported only if the model is needed."""

import copy
import logging
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.model.decoding import Choice, Decoding, ModelFacts
from vanilla_transformer.model.hf_settings import search_options
from vanilla_transformer.model.search import Hypothesis, SearchOptions
from vanilla_transformer.runtime.driving.runner import KernelDecoding
from vanilla_transformer.runtime.driving.workspace import TooLong
from vanilla_transformer.translation.quick_start import Origin, Prepared, code_is_as_on_disk

logger = logging.getLogger(__name__)

PRECISIONS = ("fp32", "bf16", "int8")
REMEMBERED_OPTIONS = 100


class Engine:
    """Follows a model, which it never changes. Several threads may call it at once."""

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        self._model, self.precision = model, precision
        self._reset()
        self.decoding()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._chosen: tuple[Any, Decoding] | None = None  # and the state of the model that it was chosen for
        self._options: tuple[dict[str, Any], dict[str, SearchOptions | None]] = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy lays the weights out for itself."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_chosen", "_options")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @property
    def model(self) -> Any:
        return self._model

    @property
    def settings(self) -> dict[str, Any]:
        """The model's generation settings."""
        return vars(self.model.generation_config)

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts.of(self.model.config)

    @property
    def choice(self) -> Choice:
        return self.decoding().choice

    def decoding(self) -> Decoding:
        """Chosen again whenever the model has changed."""
        chosen = self._chosen
        if chosen is None or chosen[0].has_changed(self.model):
            from vanilla_transformer.backends.choice import choose_decoding
            from vanilla_transformer.model.probing import still_snapshot

            with self._lock:
                if self._chosen is chosen:
                    state = still_snapshot(self.model, weights=True)
                    self._chosen = state, choose_decoding(self.model, self.precision)
                    self._report_precision(self._chosen[1], chosen and chosen[1])
                chosen = self._chosen
        assert chosen is not None
        return chosen[1]

    def search(
        self,
        sources: list[list[int]],
        settings: dict[str, Any],
        batch_size: int | None = None,
        with_scores: bool = False,
    ) -> list[list[Hypothesis]]:
        """`settings` are `generate`'s, and `beam_margin`. Without `with_scores`, scores may be NaN."""
        settings = dict(settings)
        margin = settings.pop("beam_margin", None)
        if margin is not None and not (isinstance(margin, int | float) and margin > 0):
            raise UserError(f"beam_margin cannot be {margin!r}: give a number above 0.")
        try:
            options = self._search_options(settings)
            if options is None:
                return self._generate(sources, settings, batch_size, with_scores)
        except (ValueError, TypeError) as error:
            raise UserError(f"Cannot translate with these settings: {one_line(error)}") from error

        def search(some: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
            return self._run(lambda decoding: decoding.search(some, options, batch_size, None, with_scores))

        results = search(sources, replace(options, beam_margin=margin or math.inf))
        # Pruning picks the best translation however many are asked for. The exact search adds runners-up.
        if margin and (
            short := [index for index, found in enumerate(results) if len(found) < options.num_results]
        ):
            for index, others in zip(
                short, search([sources[index] for index in short], options), strict=True
            ):
                results[index] = _filled(results[index], others, options.num_results)
        if not all(results):
            raise UserError(
                "The search found no translation: either the settings forbid every token, so relax them, "
                "or the model's weights are not finite, so use an earlier checkpoint."
            )
        return results

    def score(self, sources: list[list[int]], targets: list[list[int]]) -> list[list[float]]:
        """The log-probability of each target token."""
        return self._run(lambda decoding: decoding.score(sources, targets))

    def source_attention[Result](
        self, sources: list[list[int]], targets: list[list[int]], reduce: Callable[[Any], Result]
    ) -> list[Result]:
        return self._run(lambda decoding: decoding.source_attention(sources, targets, reduce))

    def _run[Result](self, work: Callable[[Decoding], Result]) -> Result:
        decoding = self.decoding()
        try:
            with nullcontext() if isinstance(decoding, KernelDecoding) else self._torch_precision():
                return work(decoding)
        except TooLong:
            from vanilla_transformer.backends.choice import decoding_for_long_sentences

            return work(decoding_for_long_sentences(self.model))

    def _search_options(self, settings: dict[str, Any]) -> SearchOptions | None:
        """None if only `generate` can do it. Kept, as a short sentence would feel the cost."""
        if self._has_a_search_of_its_own():
            return None
        stored, known = self._options
        if stored != self.settings or len(known) > REMEMBERED_OPTIONS:
            stored, known = self._options = copy.deepcopy(self.settings), {}
        key = repr(settings)
        if key not in known:
            known[key] = search_options(stored, self.facts, **settings)
        return known[key]

    def _has_a_search_of_its_own(self) -> bool:
        from vanilla_transformer.model.hf_generation import changes_generate

        return changes_generate(self.model)

    def _generate(self, *arguments: Any) -> list[list[Hypothesis]]:
        from vanilla_transformer.translation.stock_search import search_with_generate

        with self._torch_precision():
            return search_with_generate(self.model, *arguments)

    def _torch_precision(self) -> AbstractContextManager:
        """Without the kernels, only a GPU gains from bf16."""
        import torch

        device = self.model.device.type
        is_mixed = self.precision == "bf16" and device not in ("cpu", "meta")
        return torch.autocast(device, torch.bfloat16) if is_mixed else nullcontext()

    def _report_precision(self, decoding: Decoding, before: Decoding | None) -> None:
        is_honoured = isinstance(decoding, KernelDecoding) or self.precision == "fp32"
        is_honoured |= self.precision == "bf16" and self.model.device.type not in ("cpu", "meta")
        if not is_honoured and (before is None or before.choice != decoding.choice):
            logger.warning(f"This model runs in its own precision, not {self.precision}: {decoding.choice}.")


class LiveEngine(Engine):
    """Reads the model's weights anew on each call, as `generate` does, so it notices any change to them."""

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        self._model, self.precision = model, precision
        self._reset()

    def decoding(self) -> Decoding:
        return self.model.backend.decoding(self.model)


class QuickEngine(Engine):
    """Starts from what quick_start.py has saved. It loads the model only when something needs it."""

    def __init__(self, prepared: Prepared, origin: Origin, precision: str) -> None:
        self._model, self._tokenizer, self.precision = None, None, precision
        self._prepared, self._origin = prepared._replace(codec=None), origin  # type: ignore[arg-type]
        self._reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._prepared and self._prepared.decoding is None:  # it was packed for another processor
            self._prepared = None  # type: ignore[assignment]

    @property
    def model(self) -> Any:
        with self._lock:
            if self._model is None:
                from vanilla_transformer.checkpoints.loading import load_checkpoint

                name, revision, _ = self._origin
                if Origin.of(name, revision) != self._origin:
                    raise UserError(f"{name} has changed or gone since it was opened: make a new Translator.")
                self._model, self._tokenizer = load_checkpoint(name, revision=revision)
                self._prepared = None  # type: ignore[assignment]
        return self._model

    @property
    def tokenizer(self) -> Any:
        return self.model and self._tokenizer

    @property
    def settings(self) -> dict[str, Any]:
        return prepared.settings if (prepared := self._prepared) else super().settings

    @property
    def facts(self) -> ModelFacts:
        return prepared.decoding.facts if (prepared := self._prepared) else super().facts

    def decoding(self) -> Decoding:
        prepared = self._prepared
        return prepared.decoding if prepared and code_is_as_on_disk() else super().decoding()

    def _has_a_search_of_its_own(self) -> bool:
        return not (self._prepared and code_is_as_on_disk()) and super()._has_a_search_of_its_own()


def _filled(found: list[Hypothesis], others: list[Hypothesis], count: int) -> list[Hypothesis]:
    """One that outscores the first would break the order, so it is the last resort."""
    both = found + [other for other in others if all(other.tokens != own.tokens for own in found)]
    return sorted(both, key=lambda hypothesis: (hypothesis.score > both[0].score, -hypothesis.score))[:count]
