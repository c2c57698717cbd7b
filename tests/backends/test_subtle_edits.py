"""Changes that a first look at the model's results does not show: in gradients, in state, or from outside."""

import os
import random

import numpy as np
import pytest
import torch
from every_path import (
    BATCH,
    SOURCES,
    TARGETS,
    TOKENIZER,
    as_written,
    assert_decoding_follows,
    assert_training_follows,
    seeded,
    token_scores,
)
from torch import nn

from vanilla_transformer import Translator, VanillaTransformerForConditionalGeneration, describe_backend
from vanilla_transformer.model import transformer
from vanilla_transformer.model.attention import Heads
from vanilla_transformer.model.transformer import AddNorm, FeedForward, Stack


def scores_by(translator):
    return sum(translator.token_log_probs(SOURCES, TARGETS), [])


def detached_residual(self, x, update):
    return nn.LayerNorm.forward(self, x.detach() + self.dropout(update))


def frozen_first_linear(self, x):
    with torch.no_grad():
        hidden = self.fc1(x)
    return self.fc2(self.activation(hidden)) + 0 * (self.fc1.weight.sum() + self.fc1.bias.sum())


def sharper_cross_attention(self, queries, keys, values, scope, forward=Heads.forward):
    return forward(self, queries * (1 if scope.queries is scope.keys else 3), keys, values, scope)


@pytest.mark.parametrize(
    ("kind", "method"),
    [(AddNorm, detached_residual), (FeedForward, frozen_first_linear), (Heads, sharper_cross_attention)],
)
def test_training_follows(kind, method, monkeypatch):
    monkeypatch.setattr(kind, "forward", method)
    assert_training_follows(seeded())


def test_a_linear_with_a_second_argument_trains_as_written(monkeypatch):
    class Scaled(nn.Linear):
        def forward(self, x, factor=1.0):
            return super().forward(x) * factor

    monkeypatch.setattr(FeedForward, "forward", lambda self, x: self.fc2(self.fc1(x, 0.5).relu()))
    model = seeded()
    for part in model.modules():
        if isinstance(part, FeedForward):
            part.fc1.__class__ = Scaled
    assert_training_follows(model)


def test_a_translator_follows_a_fused_optimizer():
    model = seeded()
    translator = Translator(model, TOKENIZER)
    before = scores_by(translator)
    model(**BATCH).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()
    assert before != pytest.approx(token_scores(model), abs=0.01)
    assert scores_by(translator) == pytest.approx(token_scores(model), abs=1e-3)


KEPT_UNITS = np.ones(1, np.float32)


def scaled_from_outside(self, x):
    factor = getattr(self, "factor", 1.0) * float(KEPT_UNITS[0]) * float(os.environ.get("TOY_FACTOR", 1))
    return self.fc2(self.activation(self.fc1(x))) * factor


CHANGES_FROM_OUTSIDE = {
    "a new class attribute": lambda patch: patch.setattr(FeedForward, "factor", 0.5, raising=False),
    "a function of torch": lambda patch: patch.setattr(nn.functional, "relu", lambda x, inplace: x.tanh()),
    "an array": lambda patch: KEPT_UNITS.fill(0.5),
    "the environment": lambda patch: patch.setenv("TOY_FACTOR", "0.5"),
}


@pytest.mark.parametrize("change", CHANGES_FROM_OUTSIDE)
def test_a_later_change_from_outside_counts(change, monkeypatch):
    monkeypatch.setattr(FeedForward, "forward", scaled_from_outside)
    KEPT_UNITS.fill(1)
    model = seeded()
    translator = Translator(model, TOKENIZER)
    before = scores_by(translator)
    CHANGES_FROM_OUTSIDE[change](monkeypatch)
    assert before != pytest.approx(token_scores(model), abs=0.01)
    assert scores_by(translator) == pytest.approx(token_scores(model), abs=1e-3)


def test_layers_that_are_dropped_by_chance_are_the_same_ones(monkeypatch):
    def sometimes(self, x, forward=FeedForward.forward):
        return forward(self, x) * (random.random() < 0.5)

    monkeypatch.setattr(FeedForward, "forward", sometimes)
    losses = []
    for model in (seeded().train(), as_written(seeded()).train()):
        random.seed(0)
        losses.append([model(**BATCH).loss.item() for _ in range(4)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(set(losses[1])) > 1


def test_a_counter_counts_only_real_calls(monkeypatch):
    def counting(self, x, forward=FeedForward.forward):
        self.calls += 1
        return forward(self, x)

    monkeypatch.setattr(FeedForward, "forward", counting)
    model = seeded().train()
    parts = [part for part in model.modules() if isinstance(part, FeedForward)]
    for part in parts:
        part.calls = nn.Buffer(torch.zeros(()))
    for _ in range(3):
        model(**BATCH)
    assert {int(part.calls) for part in parts} == {3}


def test_translating_switches_modes_by_the_models_own_method(monkeypatch):
    def train(self, mode=True):
        self.factor = 1.0 if mode else 0.5
        return nn.Module.train(self, mode)

    monkeypatch.setattr(FeedForward, "train", train)
    monkeypatch.setattr(FeedForward, "forward", scaled_from_outside)
    model = seeded()
    expected = token_scores(model)
    assert scores_by(Translator(model.train(), TOKENIZER)) == pytest.approx(expected, abs=1e-3)
    assert model.training and model.model.encoder.layers[0].feed_forward.factor == 1.0


def test_a_hook_that_mixes_tokens_gets_the_whole_sentence():
    model = seeded()
    model.model.decoder.layers[0].register_forward_hook(lambda layer, inputs, x: x + x.roll(1, 0) / 2)
    assert "Decoding: plain" in describe_backend(model)


class Terse(VanillaTransformerForConditionalGeneration):
    def forward(self, input_ids, attention_mask, decoder_input_ids):
        logits = super().forward(input_ids, attention_mask, decoder_input_ids).logits
        return {"logits": logits / 2}


def test_a_forward_with_few_arguments_that_returns_a_dictionary(monkeypatch):
    found, stock = scores_by(Translator(seeded(Terse), TOKENIZER)), seeded()
    monkeypatch.setattr(transformer.OutputLayer, "forward", lambda self, x: x @ self.weight.T / 2)
    assert found == pytest.approx(token_scores(stock), abs=1e-3)


@pytest.mark.parametrize("kept_as", ["buffer", "attribute"])
def test_a_table_that_is_not_saved_is_made_again(kept_as, monkeypatch, tmp_path):
    class Table(nn.Module):
        def __init__(self, d_model):
            super().__init__()
            table = torch.arange(100.0 * d_model).view(100, d_model).cos()
            self.table = nn.Buffer(table, persistent=False) if kept_as == "buffer" else table

        def forward(self, positions):
            return self.table[positions]

    monkeypatch.setattr(transformer, "SinusoidalPositions", Table)
    model = seeded()
    model.save_pretrained(tmp_path)
    assert token_scores(type(model).from_pretrained(tmp_path)) == token_scores(model)


def test_layers_that_share_their_weights_are_saved_and_loaded(monkeypatch, tmp_path):
    def sharing(self, config, vocab_size, layers, init=Stack.__init__):
        for layer in layers[1:]:
            layer.feed_forward = layers[0].feed_forward
        init(self, config, vocab_size, layers)

    monkeypatch.setattr(Stack, "__init__", sharing)
    model = seeded()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert token_scores(loaded) == token_scores(model)
    assert_decoding_follows(loaded, "kernels")
