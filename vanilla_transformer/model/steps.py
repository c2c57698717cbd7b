"""The search's steps, computed by the model's own `forward`: any device, any precision, any change."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.modeling_outputs import BaseModelOutput

from .decoding import Choice, Decoding, ModelFacts, Result, Sentences
from .hf_caches import CACHE_NAME
from .hf_workarounds import forward_in_full_precision
from .probing import evaluating, has_hooks, input_device, trial
from .sampling import Sampling
from .search import Candidates, Steps, Tokens

ROWS_IN_BATCH_OFF_THE_CPU = 1024
SCORED_AT_ONCE = 1024  # tokens, each with a row of logits
TRIAL_SOURCE_LENGTHS, TRIAL_TARGET_LENGTH = (9, 4), 40


class PlainSteps:
    """Implements `search.Steps` with no shortcut: each step runs the whole model on each sentence alone."""

    def __init__(self, model: Any, sources: Sentences, forward: Callable[..., Any] | None = None) -> None:
        self.model, self.forward, self.sources = model, forward or model, sources
        self.tensor = functools.partial(torch.tensor, dtype=torch.long, device=input_device(model))
        self.sentence_of_row = list(range(len(sources)))
        self.prefixes: list[list[int]] = [[] for _ in sources]

    @torch.no_grad()
    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self.sentence_of_row = [self.sentence_of_row[parent] for parent in parents]
        self.prefixes = [
            [*self.prefixes[parent], token] for parent, token in zip(parents, tokens, strict=True)
        ]
        logits = []
        for sentence in dict.fromkeys(self.sentence_of_row):  # a sentence's rows lie together
            rows = [
                row for row, own in zip(self.prefixes, self.sentence_of_row, strict=True) if own == sentence
            ]
            inputs = padded_sources(self.model, [self.sources[sentence]] * len(rows))
            logits.append(plain_logits(self.forward, **inputs, decoder_input_ids=self.tensor(rows)))
        self.logits = torch.cat([sentence[:, -1] for sentence in logits]).float()  # [rows, vocabulary]

    def best_tokens(
        self, count: int, banned: Tokens, banned_in_row: list[tuple[int, int]], renormalize: bool
    ) -> Candidates:
        scores = without_banned(self.logits.log_softmax(dim=1), banned, banned_in_row)
        if renormalize:
            scores = scores.log_softmax(dim=1)
        log_probs, tokens = scores.topk(min(count, scores.shape[1]))
        return log_probs.tolist(), tokens.tolist()

    def drawn_tokens(
        self, draws: list[float], sampling: Sampling, banned: Tokens, banned_in_row: list[tuple[int, int]]
    ) -> Candidates:
        scores = for_sampling(without_banned(self.logits.clone(), banned, banned_in_row), sampling)
        sums = scores.softmax(dim=1).cumsum(dim=1)
        tokens = (sums <= sums.new_tensor(draws)[:, None] * sums[:, -1:]).sum(dim=1, keepdim=True)
        return torch.where(sums[:, -1:] > 0, 0.0, -math.inf).tolist(), tokens.tolist()

    def score(self, start_token: int, targets: Sentences) -> list[list[float]]:
        scores: list[list[float]] = [[] for _ in targets]
        left, position = list(range(len(targets))), 0
        while parents := [row for row, index in enumerate(left) if position < len(targets[index])]:
            left = [left[row] for row in parents]
            self.advance(
                parents, [targets[index][position - 1] if position else start_token for index in left]
            )
            tokens = [targets[index][position] for index in left]
            for index, log_prob in zip(
                left, self.logits.log_softmax(dim=1)[range(len(left)), tokens].tolist(), strict=True
            ):
                scores[index].append(log_prob)
            position += 1
        return scores

    @torch.no_grad()
    def source_attention(self, start_token: int, targets: Sentences) -> list[Any]:
        """A changed model that gives no weights has no heads here."""
        found = []
        for source, target in zip(self.sources, targets, strict=True):
            inputs = {"decoder_input_ids": self.tensor([[start_token, *target[:-1]]]), "use_cache": False}
            maps = torch.zeros(0, len(target), len(source), device="cpu")
            with suppress(Exception):  # the user's own code can fail in any way
                output = self.forward(
                    **padded_sources(self.model, [source]), **inputs, output_attentions=True
                )
                maps = torch.cat([layer[0].float().cpu() for layer in output["cross_attentions"]])
            found.append(maps.numpy())
        return found


def without_banned(scores: Any, banned: Tokens, banned_in_row: list[tuple[int, int]]) -> Any:
    """In place, on a tensor or an array."""
    scores[:, list(banned)] = -math.inf
    if banned_in_row:
        scores[tuple(map(list, zip(*banned_in_row, strict=True)))] = -math.inf
    return scores


def for_sampling(logits: Tensor, sampling: Sampling) -> Tensor:
    """Over the temperature, and minus infinity for each token that is not kept."""
    scores = logits / sampling.temperature
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ordered = scores.sort(descending=True).values
        last_kept = (ordered.softmax(dim=1).cumsum(dim=1)[:, :-1] < sampling.top_p).sum(dim=1, keepdim=True)
        scores = scores.masked_fill(scores < ordered.gather(1, last_kept), -math.inf)
    return scores


class TorchSteps(PlainSteps):
    """The usual way: the encoder runs once, and a cache keeps the keys and values of the earlier tokens."""

    @torch.no_grad()
    def __init__(self, model: Any, sources: Sentences, forward: Callable[..., Any] | None = None) -> None:
        super().__init__(model, sources, forward)
        inputs = padded_sources(model, sources)
        with model.backend.standing_in(model):
            self.memory = model.get_encoder()(**inputs, return_dict=True).last_hidden_state
        self.source_mask = inputs["attention_mask"]
        self.cache: Any = None

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self.extend(parents, [[token] for token in tokens])

    def score(self, start_token: int, targets: Sentences) -> list[list[float]]:
        """Many of a target's tokens go through the decoder together, as in training."""
        scores: list[list[float]] = [[] for _ in targets]
        left, start = list(range(len(targets))), 0
        while parents := [row for row, index in enumerate(left) if start < len(targets[index])]:
            left = [left[row] for row in parents]
            stop = min(start + max(1, SCORED_AT_ONCE // len(left)), max(map(len, targets)))
            rows = [[start_token, *targets[index], *[start_token] * stop][start : stop + 1] for index in left]
            log_probs = self.extend(parents, [row[:-1] for row in rows]).float().log_softmax(dim=2)
            chosen = log_probs.gather(2, self.tensor(rows)[:, 1:, None].to(log_probs.device))
            for index, row in zip(left, chosen[..., 0].tolist(), strict=True):
                scores[index] += row[: len(targets[index]) - start]
            start = stop
        return scores

    @torch.no_grad()
    def extend(self, parents: list[int], tokens: list[list[int]]) -> Tensor:
        """By several tokens a row. Returns the logits after each of them."""
        rows, sentences = self.tensor(parents), [self.sentence_of_row[parent] for parent in parents]
        if sentences != self.sentence_of_row:  # a sentence's hypotheses all see the same source
            self.memory, self.source_mask = self.memory[rows.to(self.memory.device)], self.source_mask[rows]
            if self.cache is not None:
                self.cache.cross_attention_cache.reorder_cache(rows)
        if self.cache is not None:
            self.cache.self_attention_cache.reorder_cache(rows)
        self.sentence_of_row = sentences
        output = self.forward(
            attention_mask=self.source_mask,
            decoder_input_ids=self.tensor(tokens),
            encoder_outputs=BaseModelOutput(self.memory),
            use_cache=True,
            **{CACHE_NAME: self.cache},
        )
        self.cache, self.logits = output[CACHE_NAME], output["logits"][:, -1].float()
        return output["logits"]


class TorchDecoding(Decoding):
    """`TorchSteps` if they give what `PlainSteps` do. `reason` says why nothing faster is used."""

    def __init__(self, model: Any, reason: str) -> None:
        self.model, self.facts = model, ModelFacts.of(model.config)
        self.steps = TorchSteps if works_with_a_cache(model) else PlainSteps
        self.choice = Choice("torch", reason)
        if self.steps is PlainSteps:
            self.choice = Choice("plain", f"{reason}, and its results change with a cache or with padding")
        if model.device.type != "cpu":
            self.rows_in_batch = ROWS_IN_BATCH_OFF_THE_CPU

    def run_batches(
        self, work: Callable[[Steps, list[int]], Result], sources: Sentences, batches: list[list[int]]
    ) -> list[Result]:
        with evaluating(self.model):
            return [work(self.steps(self.model, [sources[i] for i in batch]), batch) for batch in batches]


def works_with_a_cache(model: Any) -> bool:
    """A changed model may not: it could count positions from a tensor's shape, or mix tokens in a new way."""
    return model.findings.get(model, "cache", lambda: _compare_steps(model), weights=True)


def _compare_steps(model: Any) -> bool:
    facts, longest = ModelFacts.of(model.config), model.config.position_limit or TRIAL_TARGET_LENGTH
    sources = [
        [7 * n % facts.vocab_size for n in range(1, min(length, longest) + 1)]
        for length in TRIAL_SOURCE_LENGTHS
    ]
    target = [5 * n % facts.output_vocab_size for n in range(min(TRIAL_TARGET_LENGTH, longest))]
    if any(map(is_fsdp_managed_module, model.modules())):
        return True  # a trial would need the other processes to join in
    rows, forward = [0, 1], model if has_hooks(model) else forward_in_full_precision(model)
    with evaluating(model), trial(model):
        plain = PlainSteps(model, sources, forward)
        plain.prefixes = [target[:-1]] * 2
        try:
            plain.advance(rows, target[-1:] * 2)
            cached = TorchSteps(model, sources, forward)
            for tokens in filter(None, (target[:1], target[1:-1], target[-1:])):
                cached.extend(rows, [tokens] * 2)
        except Exception:
            # The user's own code can fail in any way. If the plain way fails too, they see why.
            return False
    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps) * plain.logits.std()
    return not ((cached.logits - plain.logits).abs() > tolerance).any()


def plain_logits(forward: Callable[..., Any], **inputs: Any) -> Tensor:
    """Without a cache. An overridden `forward` may take fewer arguments, or return another kind of result."""
    taken = inspect.signature(getattr(forward, "forward", forward)).parameters
    inputs["use_cache"] = False
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
        inputs = {name: value for name, value in inputs.items() if name in taken}
    output = forward(**inputs)
    if isinstance(output, tuple):
        return next(part for part in output if part is not None)  # any loss comes first, and there is none
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def padded_sources(model: Any, sources: Sentences) -> dict[str, Tensor]:
    """`forward`'s first two arguments. An empty sentence is one column of padding."""
    pad_id, device = model.config.pad_token_id, input_device(model)
    rows = [torch.tensor(source or [pad_id], dtype=torch.long, device="cpu") for source in sources]
    ids = pad_sequence(rows, batch_first=True, padding_value=min(pad_id, model.config.vocab_size - 1))
    lengths = torch.tensor([len(source) for source in sources], device="cpu")
    real = torch.arange(ids.shape[1], device="cpu") < lengths[:, None]
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device)}
