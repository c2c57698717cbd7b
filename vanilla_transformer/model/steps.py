"""The search's steps on torch's operators: any device, any precision, adapters included."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .scope import KeysAndValues, Layout, Scope
from .shortcuts import input_device


def number_hypotheses(sentences: Sequence[int]) -> list[tuple[int, int]]:
    """Each row as (sentence, hypothesis), given its sentence. A sentence's rows lie together."""
    places: list[tuple[int, int]] = []
    for sentence in sentences:
        places.append((sentence, places[-1][1] + 1 if places and places[-1][0] == sentence else 0))
    return places


class TorchSteps:
    """Implements `search.Steps` with the model's own layers."""

    def __init__(self, model: Any, sources: Sequence[Sequence[int]]) -> None:
        self.model, self.device, self.heads = model, input_device(model), model.config.num_heads
        lengths = self._indices([len(source) for source in sources])
        self.source_real = torch.arange(max(1, *map(len, sources)), device=self.device) < lengths[:, None]
        self.source = Layout.packed(self.source_real)
        ids = self.source.to_grid(self._indices([token for source in sources for token in source]))
        encoded = model.model.encoder(ids, self.source_real, return_dict=True)
        self.memory = self.source.to_rows(encoded.last_hidden_state)
        self.sentences = self._indices(range(len(sources)))  # those still being translated
        self.sentence_of_row = list(range(len(sources)))
        self.position = 0
        self.past: dict[int, KeysAndValues] = {}  # by layer: [rows, heads, position, d_head]
        self.projected_memory: dict[int, KeysAndValues] = {}  # [sentences, heads, source length, d_head]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        decoder = self.model.model.decoder
        self.parents = self._indices(parents)
        rows = Layout(len(parents), 1)
        self_scope = Scope(rows, rows, mask=None, cache=self._extend_past)
        queries = self._group_by_sentence(parents)
        cross_scope = Scope(
            queries, self.source, self.source_real[:, None, None, :], cache=self._recall_memory
        )
        encoding = decoder.embed_positions(self._indices([self.position]))
        x = decoder.add_positions(decoder.embed_tokens(self._indices(tokens)), encoding)
        self.hidden = decoder.run_layers(x, rows, self.memory, self_scope, cross_scope)
        self.position += 1

    def logits(self) -> Tensor:
        return self.model.lm_head(self.hidden).float()

    def best_tokens(
        self, count: int, banned: tuple[int, ...], banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> tuple[list[list[float]], list[list[int]]]:
        scores = self.logits() if renormalize else self.logits().log_softmax(dim=1)
        scores[:, list(banned)] = -math.inf
        if banned_in_row:
            scores[self._indices(banned_in_row).unbind(1)] = -math.inf
        if renormalize:
            scores = scores.log_softmax(dim=1)
        log_probs, tokens = scores.topk(min(count, scores.shape[1]))
        return log_probs.tolist(), tokens.tolist()

    def _group_by_sentence(self, parents: list[int]) -> Layout:
        """Lay a sentence's hypotheses out as its query positions, so that they share one source."""
        origins = [self.sentence_of_row[parent] for parent in parents]
        kept = list(dict.fromkeys(origins))
        renumbered = {sentence: index for index, sentence in enumerate(kept)}
        self.sentence_of_row = [renumbered[sentence] for sentence in origins]
        places = number_hypotheses(self.sentence_of_row)
        if len(kept) < len(self.source_real):  # finished sentences leave the batch
            index = self._indices(kept)
            self.sentences, self.source_real = self.sentences[index], self.source_real[index]
            self.projected_memory = {
                layer: (keys[index], values[index]) for layer, (keys, values) in self.projected_memory.items()
            }
        width = 1 + max(hypothesis for _, hypothesis in places)
        if len(places) == len(kept) * width:
            return Layout(len(kept), width)
        return Layout(len(kept), width, self._indices([s * width + hypothesis for s, hypothesis in places]))

    def _extend_past(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        keys, values = (rows.unflatten(1, (self.heads, 1, -1)) for rows in project())
        if layer in self.past:
            past_keys, past_values = (past.index_select(0, self.parents) for past in self.past[layer])
            keys, values = torch.cat([past_keys, keys], dim=2), torch.cat([past_values, values], dim=2)
        self.past[layer] = keys, values
        return keys, values

    def _recall_memory(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        if layer not in self.projected_memory:
            keys, values = (self.source.split_heads(rows, self.heads)[self.sentences] for rows in project())
            self.projected_memory[layer] = keys, values
        return self.projected_memory[layer]

    def _indices(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
