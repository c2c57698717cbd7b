"""What `generate` returns from our search: the sequences alone, or transformers' output classes."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamEncoderDecoderOutput, GenerateEncoderDecoderOutput

from .decoding import Decoding, Sentences, repeat_each
from .sampling import new_seeds
from .search import Candidates, Hypothesis, SearchOptions, Tokens, beam_search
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
            results, fields = Recording(self, decoding, sources, prefixes, options).search()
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


class Recording:
    """A search that keeps each step's rows, [sentences * beams, vocabulary]. Unused rows are zeros."""

    def __init__(
        self,
        outputs: Outputs,
        decoding: Decoding,
        sources: Sentences,
        prefixes: Sentences,
        options: SearchOptions,
    ) -> None:
        self.outputs, self.decoding, self.options = outputs, decoding, options
        self.sources, self.prefixes = sources, prefixes
        self.shape = len(sources) * options.num_beams, decoding.facts.output_vocab_size
        self.tables: dict[str, dict[int, np.ndarray]] = {"scores": {}, "logits": {}}  # by step
        self.rows: dict[tuple[int, Tokens], int] = {}  # by sentence and tokens so far

    def search(self) -> tuple[list[list[Hypothesis]], dict[str, Any]]:
        options, seeds = self.options, new_seeds(len(self.sources)) if self.options.sampling else None

        def work(steps: Any, batch: list[int]) -> list[list[Hypothesis]]:
            sources, prefixes = ([rows[index] for index in batch] for rows in (self.sources, self.prefixes))
            recorded: Any = RecordedSteps(steps, batch, self)
            return beam_search(
                recorded, list(map(len, sources)), options, prefixes, seeds and [seeds[i] for i in batch]
            )

        results = self.decoding.in_batches(work, self.sources, options.num_beams, None)
        fields: dict[str, Any] = {
            name: tuple(torch.from_numpy(steps[step]) for step in range(len(steps)))
            for name, steps in self.tables.items()
            if steps
        }
        if options.num_beams > 1:
            for first, *_ in fields.values():  # in the first step, all of a sentence's beams are one
                first.unflatten(0, (-1, options.num_beams))[:, 1:] = first[:: options.num_beams, None]
            found = _flat(results, options.num_results)
            sentences = repeat_each(options.num_results, range(len(results)))
            paths = [
                [
                    self.rows[sentence, (*self.prefixes[sentence], *tokens[:step])]
                    for step in range(len(tokens))
                ]
                for sentence, (tokens, _) in zip(sentences, found, strict=True)
            ]
            fields["beam_indices"] = _padded(paths, -1).int()
            if self.outputs.scores:
                fields["sequences_scores"] = torch.tensor([score for _, score in found], device="cpu")
        return results, fields

    def table(self, name: str, step: int) -> np.ndarray:
        """Threads share it, and each writes the rows of its own sentences."""
        steps = self.tables[name]
        return steps[step] if step in steps else steps.setdefault(step, np.zeros(self.shape, np.float32))


class RecordedSteps:
    """Passes each call on, and notes what transformers' loop would have chosen from."""

    def __init__(self, steps: Any, batch: list[int], recording: Recording) -> None:
        self.steps, self.recording, self.step = steps, recording, -1
        self.histories: list[tuple[int, Tokens]] = [(sentence, ()) for sentence in batch]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self.steps.advance(parents, tokens)
        old = (self.histories[parent] for parent in parents)
        self.histories = [
            (sentence, (*so_far, token)) for (sentence, so_far), token in zip(old, tokens, strict=True)
        ]

    def best_tokens(
        self, count: int, banned: Tokens, banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> Candidates:
        places, logits = self._begin_step()
        log_probs, tokens = self.steps.best_tokens(count, banned, banned_in_row, renormalize)
        if self.recording.outputs.scores:
            offsets = [0.0] * len(logits)  # greedy search reports logits, and beam search log-probabilities
            if renormalize or self.recording.options.num_beams > 1:
                offsets = [
                    row.item(best[0]) - values[0]
                    for row, best, values in zip(logits, tokens, log_probs, strict=True)
                ]
            self._note_scores(places, without_banned(logits, banned, banned_in_row), offsets)
        return log_probs, tokens

    def drawn_tokens(
        self, draws: list[float], sampling: Any, banned: Tokens, banned_in_row: list[tuple[int, int]]
    ) -> Candidates:
        places, logits = self._begin_step()
        if self.recording.outputs.scores:
            scores = for_sampling(torch.from_numpy(without_banned(logits, banned, banned_in_row)), sampling)
            scores = scores.log_softmax(dim=1) if self.recording.options.renormalize else scores
            self._note_scores(places, scores.numpy(), [0.0] * len(scores))
        return self.steps.drawn_tokens(draws, sampling, banned, banned_in_row)

    def _begin_step(self) -> tuple[list[int], np.ndarray]:
        """Each row's place in the step's table, and the logits. Banned ones may be overwritten."""
        self.step += 1
        recording, taken, places = self.recording, defaultdict[int, int](int), []
        for history in self.histories:
            sentence = history[0]
            places.append(
                recording.rows.setdefault(history, sentence * recording.options.num_beams + taken[sentence])
            )
            taken[sentence] += 1
        logits = self.steps.logits
        logits = logits.to("cpu", copy=True).numpy() if isinstance(logits, Tensor) else logits
        if recording.outputs.logits:
            recording.table("logits", self.step)[places] = logits
        return places, logits

    def _note_scores(self, places: list[int], scores: np.ndarray, offsets: list[float]) -> None:
        recording, length = self.recording, self.step + 1
        table, options = recording.table("scores", self.step), recording.options
        for place, row, offset, (sentence, _) in zip(places, scores, offsets, self.histories, strict=True):
            forced = options.forced_token(length, options.limit(len(recording.sources[sentence])))
            if forced is None:
                np.subtract(row, offset, out=table[place])
            else:
                table[place], table[place, forced] = -math.inf, 0


def _flat(results: list[list[Hypothesis]], count: int) -> list[Hypothesis]:
    """With empty ones where the settings left fewer than were asked for."""
    return [found for own in results for found in own + [Hypothesis([], -math.inf)] * (count - len(own))]


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows), default=1)
    padded = [row + [filler] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.long, device="cpu").view(len(rows), width)


def _on(device: torch.device, value: Any) -> Any:
    return tuple(part.to(device) for part in value) if isinstance(value, tuple) else value.to(device)
