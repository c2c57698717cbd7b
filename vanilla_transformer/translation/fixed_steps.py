"""The search's steps at fixed shapes, which a CUDA graph can replay with one launch.

This has never run on a GPU, so only scripts/benchmark_gpu.py uses it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vanilla_transformer.model.decoding import Decoding, Sentences
from vanilla_transformer.model.scope import KeysAndValues, Layout, Scope
from vanilla_transformer.model.search import Steps
from vanilla_transformer.model.steps import TorchSteps, number_hypotheses

SHORTEST_BUCKET = 32  # tokens
BUCKETS_KEPT = 64
Projection = Callable[[], KeysAndValues]


class Bucket(NamedTuple):
    """Sizes are rounded up to powers of two, so that few graphs serve all batches."""

    sentences: int
    source_length: int
    target_length: int

    @classmethod
    def holding(cls, sentences: int, source_length: int, target_length: int) -> "Bucket":
        sizes = sentences, max(source_length, SHORTEST_BUCKET), max(target_length, SHORTEST_BUCKET)
        return cls(*(1 << (size - 1).bit_length() for size in sizes))


class FixedStep:
    """One decoding step that reads and writes only its own buffers.

    Keys and values are never reordered. Each step adds a slot for each beam, and a hypothesis's mask
    marks the slots of its ancestors.
    """

    def __init__(self, model: Any, beams: int, bucket: Bucket) -> None:
        self.model, self.bucket, config = model, bucket, model.config
        sentences, source_length, target_length = bucket
        zeros = functools.partial(torch.zeros, device=model.device, dtype=model.dtype)

        def by_layer(length: int) -> list[Tensor]:  # keys, then values
            shape = config.decoder_layers, sentences, config.num_heads, length
            return [zeros(*shape, d_head) for d_head in (config.d_k, config.d_v)]

        self.queries = Layout(sentences, beams)
        self.choices = zeros(2, sentences, beams, dtype=torch.long)  # each beam's parent beam, and its token
        self.position = zeros(1, dtype=torch.long)
        self.encodings = zeros(target_length, config.d_model)
        self.ancestry = zeros(sentences, beams, target_length * beams, dtype=torch.bool)
        self.source_real = zeros(sentences, source_length, dtype=torch.bool)
        # A tensor for each layer: a compiler would copy a shared one whole at every write.
        self.past = [[layer.clone() for layer in part] for part in by_layer(target_length * beams)]
        self.memory = by_layer(source_length)

    def __call__(self) -> Tensor:
        """Returns the logits, [sentences * beams, vocabulary]."""
        decoder, (parents, tokens), beams = self.model.model.decoder, self.choices, self.queries.length
        all_slots = torch.arange(self.ancestry.shape[2], device=parents.device)
        slots = self.position * beams + all_slots[:beams]
        inherited = self.ancestry.gather(1, parents[:, :, None].expand_as(self.ancestry))
        self.ancestry.copy_(inherited | (all_slots == slots[:, None]))

        def extend_past(layer: int, project: Projection) -> KeysAndValues:
            for past, rows in zip(self.past, project(), strict=True):
                past[layer].index_copy_(2, slots, self.queries.split_heads(rows, self.model.config.num_heads))
            return self.past[0][layer], self.past[1][layer]

        def recall_memory(layer: int, project: Projection) -> KeysAndValues:
            return self.memory[0][layer], self.memory[1][layer]

        self_scope = Scope(self.queries, self.queries, self.ancestry[:, None], cache=extend_past)
        cross_scope = Scope(self.queries, self.queries, self.source_real[:, None, None], cache=recall_memory)
        x = decoder.add_positions(decoder.embed_tokens(tokens.flatten()), self.encodings[self.position])
        return self.model.lm_head(decoder.run_layers(x, self.queries, None, self_scope, cross_scope)).float()


def as_cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Each call overwrites the result of the one before."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


Runnable = tuple[FixedStep, Callable[[], Tensor]]


class FixedSteps(TorchSteps):
    """Implements `search.Steps`. The batch moves to another bucket as sentences end or grow."""

    def __init__(
        self, model: Any, sources: Sentences, beams: int, runnable: Callable[[Bucket], Runnable]
    ) -> None:
        super().__init__(model, sources)
        self.beams, self.runnable = beams, runnable
        self.places = [(sentence, 0) for sentence in range(len(sources))]  # of each row: (sentence, beam)
        self._enter(Bucket.holding(len(sources), self.source.length, 1))
        _fill(self.step.source_real, self.source_real)
        for index, layer in enumerate(model.model.decoder.layers):
            projections = layer.cross_attention.k_proj, layer.cross_attention.v_proj
            for memory, project in zip(self.step.memory, projections, strict=True):
                _fill(memory[index], self.source.split_heads(project(self.memory), self.heads))
        for buffer in (self.step.ancestry, *self.step.past[0], *self.step.past[1]):
            buffer.zero_()

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        origins = [self.places[parent] for parent in parents]
        live = list(dict.fromkeys(sentence for sentence, _ in origins))
        bucket = Bucket.holding(len(live), self.source.length, self.position + 1)
        if bucket != self.step.bucket:
            self._move(bucket, live)
            renumbered = {sentence: index for index, sentence in enumerate(live)}
            origins = [(renumbered[sentence], beam) for sentence, beam in origins]
        self.places = number_hypotheses([sentence for sentence, _ in origins])
        if max(beam for _, beam in self.places) >= self.beams:
            raise ValueError(f"These steps have room for {self.beams} beams: make them for more.")
        if self.position >= self.known_positions:
            self.model.model.decoder.embed_positions(
                self._indices([self.position])
            )  # raises, naming the limit
        cells = [sentence * self.beams + beam for sentence, beam in self.places]
        sent = self._indices([cells, [beam for _, beam in origins], tokens])
        self.cells = sent[0]
        self.step.choices.flatten(1).index_copy_(1, self.cells, sent[1:])
        self.step.position.fill_(self.position)
        self.all_logits = self.run()
        self.position += 1

    def logits(self) -> Tensor:
        return self.all_logits[self.cells]

    def _enter(self, bucket: Bucket) -> None:
        self.step, self.run = self.runnable(bucket)
        limit = self.model.config.max_position_embeddings if self.model.config.learned_positions else None
        self.known_positions = min(bucket.target_length, limit or bucket.target_length)
        positions = self._indices(range(self.known_positions))
        _fill(self.step.encodings, self.model.model.decoder.embed_positions(positions))

    def _move(self, bucket: Bucket, live: list[int]) -> None:
        def state(step: FixedStep) -> list[Tensor]:  # sentences first
            return [
                step.ancestry,
                step.source_real,
                *step.past[0],
                *step.past[1],
                *step.memory[0],
                *step.memory[1],
            ]

        old, kept = self.step, self._indices(live)
        self._enter(bucket)
        for target, source in zip(state(self.step), state(old), strict=True):
            _fill(target, source[kept])


def _fill(buffer: Tensor, values: Tensor) -> None:
    """Puts the values in the buffer's first corner, and zeros in the rest."""
    buffer.zero_()[tuple(slice(size) for size in values.shape)] = values


class FixedDecoding(Decoding):
    """For one thread at a time, and up to `beams` beams. `prepare` may compile or capture each step."""

    def __init__(self, model: Any, beams: int, prepare: Callable[[FixedStep], Callable[[], Tensor]]) -> None:
        super().__init__(model)
        self.beams = beams

        @functools.lru_cache(BUCKETS_KEPT)
        def runnable(bucket: Bucket) -> Runnable:
            step = FixedStep(model, beams, bucket)
            return step, prepare(step)

        self.runnable = runnable

    def start(self, sources: Sentences) -> Steps:
        return FixedSteps(self.model, sources, self.beams, self.runnable)
