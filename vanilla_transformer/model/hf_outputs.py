"""What `generate` returns from our search: the sequences alone, or transformers' output classes."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamEncoderDecoderOutput, GenerateEncoderDecoderOutput

from .decoding import Decoding, Sentences, repeat_each
from .recording import Record, reports_log_probs
from .sampling import new_seeds
from .search import Candidates, Hypothesis, SearchOptions, Steps, Tokens
from .steps import for_sampling, without_banned

OUTPUT_SETTINGS = ("return_dict_in_generate", "output_scores", "output_logits")


class Outputs(NamedTuple):
    as_dict: bool
    scores: bool
    logits: bool

    @classmethod
    def of(cls, settings: dict[str, Any], wants_the_cache: bool) -> Self | None:
        """None if only transformers' loop can give them: our search has no cache of its kind."""
        as_dict, scores, logits = (bool(settings.get(name)) for name in OUTPUT_SETTINGS)
        return None if as_dict and wants_the_cache else cls(as_dict, as_dict and scores, as_dict and logits)

    def search(
        self,
        decoding: Decoding,
        sources: Sentences,
        prefixes: list[list[int]],
        options: SearchOptions,
        pad_id: int | None,
        device: torch.device,
    ) -> Any:
        if pad_id is None:
            pad_id = options.end_tokens[0] if options.end_tokens else -1
        fields: dict[str, Any] = {}
        if self.scores or self.logits:
            if options.sampling:  # each sample is a sentence of its own
                sources, prefixes = (repeat_each(options.num_results, rows) for rows in (sources, prefixes))
                options = replace(options, num_results=1)
            results, record = self._recorded(decoding, sources, prefixes, options)
            fields = _fields(results, record, sources, options)
        else:
            results = decoding.search(sources, options, None, prefixes, with_scores=False)
        rows = zip(
            repeat_each(options.num_results, prefixes), _flat(results, options.num_results), strict=True
        )
        sequences = _padded([prefix + found.tokens for prefix, found in rows], pad_id).to(device)
        if not self.as_dict:
            return sequences
        kind = GenerateEncoderDecoderOutput if options.num_beams == 1 else GenerateBeamEncoderDecoderOutput
        return kind(sequences=sequences, **{name: _on(device, value) for name, value in fields.items()})

    def _recorded(
        self, decoding: Decoding, sources: Sentences, prefixes: Sentences, options: SearchOptions
    ) -> tuple[list[list[Hypothesis]], Record]:
        record = Record(len(sources), options.num_beams, decoding.facts.output_vocab_size)
        if not (self.logits or options.sampling) and (
            results := decoding.search_with_scores(sources, options, prefixes, record)
        ):
            return results, record

        def recorded(steps: Steps, batch: list[int]) -> Any:
            return RecordedSteps(steps, batch, record, options, self)

        seeds = new_seeds(len(sources)) if options.sampling else None
        return decoding.search_in_steps(sources, options, None, prefixes, seeds, recorded), record


def _fields(
    results: list[list[Hypothesis]], record: Record, sources: Sentences, options: SearchOptions
) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: tuple(torch.from_numpy(steps[step]) for step in range(len(steps)))
        for name, steps in record.tables.items()
        if steps
    }
    scores, beams = record.tables["scores"], options.num_beams
    for sentence, limit in enumerate(map(options.limit, map(len, sources))):
        for length in {1, limit}:
            if length <= len(scores) and (forced := options.forced_token(length, limit)) is not None:
                rows = scores[length - 1][sentence * beams : (sentence + 1) * beams]
                rows[:], rows[:, forced] = -math.inf, 0
    if beams > 1:
        for first, *_ in fields.values():  # in the first step, all of a sentence's beams are one
            first.unflatten(0, (-1, beams))[:, 1:] = first[::beams, None]
        found = _flat(results, options.num_results)
        sentences = repeat_each(options.num_results, range(len(results)))
        paths = [
            record.path(sentence, tokens) for sentence, (tokens, _) in zip(sentences, found, strict=True)
        ]
        fields["beam_indices"] = _padded(paths, -1).int()
        if scores:
            fields["sequences_scores"] = torch.tensor([score for _, score in found], device="cpu")
    return fields


class RecordedSteps:
    """Passes each call on, and notes what transformers' loop would have chosen from."""

    def __init__(
        self, steps: Any, batch: list[int], record: Record, options: SearchOptions, outputs: Outputs
    ) -> None:
        self.steps, self.record, self.options, self.outputs, self.step = steps, record, options, outputs, -1
        self.places = [sentence * record.beams for sentence in batch]  # of each row, in the record

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self.steps.advance(parents, tokens)
        record, old_places, self.places = self.record, self.places, []
        origins, taken = record.origins(self.step + 1), Counter[int]()
        for parent, token in zip(parents, tokens, strict=True):
            rank = old_places[parent] % record.beams
            first = old_places[parent] - rank
            self.places.append(first + taken[first])
            taken[first] += 1
            origins[self.places[-1]] = rank * record.vocabulary + token

    def best_tokens(
        self, count: int, banned: Tokens, banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> Candidates:
        logits = self._begin_step()
        log_probs, tokens = self.steps.best_tokens(count, banned, banned_in_row, renormalize)
        if self.outputs.scores:
            table, logits = (
                self.record.table("scores", self.step),
                without_banned(logits, banned, banned_in_row),
            )
            for place, row, best, values in zip(self.places, logits, tokens, log_probs, strict=True):
                offset = row.item(best[0]) - values[0] if reports_log_probs(self.options) else 0
                np.subtract(row, offset, out=table[place])
        return log_probs, tokens

    def drawn_tokens(
        self, draws: list[float], sampling: Any, banned: Tokens, banned_in_row: list[tuple[int, int]]
    ) -> Candidates:
        logits = self._begin_step()
        if self.outputs.scores:
            scores = for_sampling(torch.from_numpy(without_banned(logits, banned, banned_in_row)), sampling)
            scores = scores.log_softmax(dim=1) if self.options.renormalize else scores
            self.record.table("scores", self.step)[self.places] = scores.numpy()
        return self.steps.drawn_tokens(draws, sampling, banned, banned_in_row)

    def _begin_step(self) -> np.ndarray:
        """The logits, of which banned ones may be overwritten."""
        self.step += 1
        logits = self.steps.logits
        logits = logits.to("cpu", copy=True).numpy() if isinstance(logits, Tensor) else logits
        if self.outputs.logits:
            self.record.table("logits", self.step)[self.places] = logits
        return logits


def _flat(results: list[list[Hypothesis]], count: int) -> list[Hypothesis]:
    """With empty ones where the settings left fewer than were asked for."""
    return [found for own in results for found in own + [Hypothesis([], -math.inf)] * (count - len(own))]


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows), default=1)
    padded = [row + [filler] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.long, device="cpu").view(len(rows), width)


def _on(device: torch.device, value: Any) -> Any:
    return tuple(part.to(device) for part in value) if isinstance(value, tuple) else value.to(device)
