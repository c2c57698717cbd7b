"""A change to the model counts on every path, whether made in the source, in a subclass or by a patch."""

import json
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import MethodType

import pytest
import torch
from every_path import (
    BATCH,
    SOURCES,
    TARGETS,
    TOKENIZER,
    as_written,
    assert_decoding_follows,
    assert_every_path_follows,
    assert_training_follows,
    seeded,
    token_scores,
)
from torch import nn
from toy_models import padded, sentences

import vanilla_transformer
from vanilla_transformer import Translator, VanillaTransformerForConditionalGeneration, describe_backend
from vanilla_transformer.backends.stand_ins import launching
from vanilla_transformer.model import attention, modeling, transformer
from vanilla_transformer.model.transformer import (
    AddNorm,
    DecoderLayer,
    EncoderLayer,
    FeedForward,
    OutputLayer,
    Stack,
)

# Each is the file, the backend that should decode, and the text to replace.
SOURCE_EDITS = {
    "positions halved": [
        "transformer.py",
        "kernels",
        ("+ positions.to(embeddings)", "+ positions.to(embeddings) / 2"),
    ],
    "a final norm": [
        "transformer.py",
        "kernels",
        (
            "        self.layers = nn.",
            "        self.final_norm = nn.LayerNorm(config.d_model)\n        self.layers = nn.",
        ),
        ("*arguments)\n        return x", "*arguments)\n        return self.final_norm(x)"),
    ],
    "the residual times 1.5": [
        "transformer.py",
        "kernels",
        ("forward(x + self.dropout(", "forward(1.5 * x + self.dropout("),
    ],
    "a temperature": ["attention.py", "kernels", ("/ math.sqrt(d_k)", "/ math.sqrt(d_k) / 4")],
    "the feed-forward output halved": ["transformer.py", "kernels", ("(self.fc1(x)))", "(self.fc1(x))) / 2")],
    "a gated feed-forward": [
        "transformer.py",
        "kernels",
        (
            "        self.fc2 = nn.",
            "        self.gate = nn.Linear(config.d_model, config.d_ff)\n        self.fc2 = nn.",
        ),
        ("self.activation(self.fc1(x))", "nn.functional.silu(self.gate(x)) * self.fc1(x)"),
    ],
    "pre-norm, with AddNorm removed": [
        "transformer.py",
        "kernels",
        ("AddNorm(config)", "nn.LayerNorm(config.d_model)"),
        ("class AddNorm", "class Unused"),
        (
            "self.self_attention_norm(x, self.self_attention(x, x,",
            "(x + self.self_attention(y := self.self_attention_norm(x), y,",
        ),
        (
            "self.cross_attention_norm(x, self.cross_attention(x,",
            "(x + self.cross_attention(self.cross_attention_norm(x),",
        ),
        (
            "self.feed_forward_norm(x, self.feed_forward(x))",
            "x + self.feed_forward(self.feed_forward_norm(x))",
        ),
    ],
    "forward's logits halved": [
        "modeling.py",
        "kernels",
        ("logits = self.lm_head(", "logits = 0.5 * self.lm_head("),
    ],
    "a window": [
        "scope.py",
        "torch",
        (
            "return key_positions[None, :] <= query_positions[:, None]",
            "return query_positions[:, None] == key_positions",
        ),
    ],
}


@pytest.fixture(scope="module")
def stock_scores():
    return token_scores(seeded())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_edits_to_the_source(tmp_path, stock_scores):
    package = Path(vanilla_transformer.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__", "runtime"))
    (tmp_path / package.name / "runtime").symlink_to(package / "runtime")  # so that nothing is compiled again
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("edited_copy.py"), tmp_path],
        input=json.dumps([SOURCE_EDITS, stock_scores]),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert result.returncode == 0 and json.loads(result.stdout) == dict.fromkeys(SOURCE_EDITS, 0), (
        result.stderr
    )


def halved_positions(self, embeddings, positions):
    return self.dropout(embeddings * self.embedding_scale + 0.5 * positions)


def with_a_final_norm(self, *arguments, run_layers=Stack.run_layers):
    x = run_layers(self, *arguments)
    return nn.functional.layer_norm(x, x.shape[1:]) * 0.7


def larger_residual(self, x, update):
    return nn.functional.layer_norm(x * 1.5 + update, x.shape[1:], self.weight, self.bias)


def halved_output(self, x):
    return self.fc2(torch.relu(self.fc1(x))) * 0.5


def gated_in_halves(self, x):
    values, gates = self.fc1(x).chunk(2, dim=-1)
    gated = values * nn.functional.gelu(gates, approximate="tanh")
    return nn.functional.linear(gated, self.fc2.weight[:, : gated.shape[1]], self.fc2.bias)


def squared_in_place(self, x):
    hidden = self.fc1(x).relu()
    output = self.fc2(hidden * hidden - hidden.tanh())
    output += 1 - x.sigmoid()
    return output


def pre_norm_encoder(self, x, scope):
    normed = nn.LayerNorm.forward(self.self_attention_norm, x)
    x = x + self.self_attention(normed, normed, scope)
    return x + self.feed_forward(nn.LayerNorm.forward(self.feed_forward_norm, x))


def parallel_decoder(self, x, memory, self_scope, cross_scope):
    attended = self.self_attention_norm(x, self.self_attention(x, x, self_scope))
    gathered = self.cross_attention_norm(x, self.cross_attention(x, memory, cross_scope))
    return self.feed_forward_norm(attended - gathered, self.feed_forward(x))


def root_mean_square(self, x, update):
    x = x + update
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True)) * self.weight + self.bias


def capped_logits(self, x):
    return 2 * torch.tanh(nn.functional.linear(x, self.weight) / 2)


def halved_logits(self, *arguments, forward=VanillaTransformerForConditionalGeneration.forward, **options):
    output = forward(self, *arguments, **options)
    output.logits = output.logits / 2
    return output


def reversed_source(
    self, input_ids, *arguments, forward=VanillaTransformerForConditionalGeneration.forward, **options
):
    return forward(self, input_ids.flip(1), *arguments, **options)


METHODS = [
    (Stack, "add_positions", halved_positions, "kernels"),
    (Stack, "run_layers", with_a_final_norm, "kernels"),
    (AddNorm, "forward", larger_residual, "kernels"),
    (AddNorm, "forward", root_mean_square, "torch"),
    (FeedForward, "forward", halved_output, "kernels"),
    (FeedForward, "forward", gated_in_halves, "torch"),  # it slices a weight
    (FeedForward, "forward", squared_in_place, "kernels"),
    (EncoderLayer, "forward", pre_norm_encoder, "kernels"),
    (DecoderLayer, "forward", parallel_decoder, "kernels"),
    (OutputLayer, "forward", capped_logits, "kernels"),
    (VanillaTransformerForConditionalGeneration, "forward", halved_logits, "kernels"),
    (VanillaTransformerForConditionalGeneration, "forward", reversed_source, "plain"),
]


@pytest.mark.parametrize("way", ["subclass", "patched class", "patched instance"])
@pytest.mark.parametrize(
    ("kind", "name", "method", "backend"), METHODS, ids=[row[2].__name__ for row in METHODS]
)
def test_changed_methods(kind, name, method, backend, way, stock_scores, monkeypatch):
    model = seeded()
    translator = Translator(model, TOKENIZER)  # whatever has been found out before the change must not count
    model.generate(BATCH["input_ids"], max_new_tokens=2)
    model.train()(**BATCH, num_items_in_batch=1)
    if way == "patched class":
        monkeypatch.setattr(kind, name, method)
    for module in (module for module in model.eval().modules() if isinstance(module, kind)):
        if way == "subclass":
            module.__class__ = type("Changed", (type(module),), {name: method})
        elif way == "patched instance":
            setattr(module, name, MethodType(method, module))
    assert_every_path_follows(model, backend, stock_scores)
    assert sum(translator.token_log_probs(SOURCES, TARGETS), []) == pytest.approx(
        token_scores(model), abs=1e-3
    )


def attending(change):
    def attend(queries, keys, values, mask=None):
        scores = change(queries @ keys.mT / math.sqrt(queries.shape[-1]))
        weights = scores.masked_fill(~mask, -1e9).softmax(dim=-1)
        return weights.to(values.dtype) @ values, weights

    return attend


def by_distance(scores):
    """As ALiBi is often written: it takes a query's row for its position, which a cache would break."""
    return scores - (torch.arange(scores.shape[2])[:, None] - torch.arange(scores.shape[3])).abs()


@pytest.mark.parametrize(
    ("attend", "backend"),
    [
        (attending(lambda scores: scores * 0.25), "kernels"),
        (
            lambda q, k, v, mask: (
                nn.functional.scaled_dot_product_attention(q / 2, k, v, mask, scale=0.1),
                None,
            ),
            "kernels",
        ),
        (attending(torch.tanh), "torch"),
        (attending(by_distance), "plain"),
        (attending(lambda scores: scores / scores.shape[3]), "plain"),
    ],
    ids=["a temperature", "torch's own", "capped scores", "a bias by distance", "a scale by length"],
)
def test_changed_attention(attend, backend, stock_scores, monkeypatch):
    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    assert_every_path_follows(seeded(), backend, stock_scores)


class Glu(FeedForward):
    def __init__(self, config):
        super().__init__(config)
        self.fc1 = nn.Linear(config.d_model, 4 * config.d_ff)

    def forward(self, x):
        values, gates = nn.functional.glu(self.fc1(x)).chunk(2, dim=-1)
        return self.fc2(values * nn.functional.gelu(gates, approximate="tanh"))


def test_a_gate_that_shares_one_linear_runs_on_the_kernels(stock_scores, monkeypatch):
    monkeypatch.setattr(transformer, "FeedForward", Glu)
    assert_every_path_follows(seeded(), "kernels", stock_scores)


def test_a_window_counts_although_short_sentences_do_not_show_it(monkeypatch):
    def window(queries, keys):
        distance = queries[:, None] - keys
        return (distance >= 0) & (distance < 300)

    monkeypatch.setattr(transformer, "causal_mask", window)
    model, source, target = seeded(), sentences([5]), sentences([400], seed=1)
    expected = (
        as_written(model)(padded(source), labels=padded(target))
        .logits[0]
        .log_softmax(1)[range(400), target[0]]
    )
    assert Translator(model, TOKENIZER).engine.score(source, target)[0] == pytest.approx(
        expected.tolist(), abs=1e-3
    )


def test_a_changed_loss_is_the_one_that_trains(monkeypatch):
    def with_a_penalty(logits, labels, smoothing):
        return (
            nn.functional.cross_entropy(logits, labels, reduction="sum")
            + logits.logsumexp(dim=1).square().sum()
        )

    model = seeded()
    stock = model(**BATCH).loss
    monkeypatch.setattr(modeling, "smoothed_loss", with_a_penalty)
    assert model(**BATCH).loss > 2 * stock
    assert_training_follows(model)


SETTINGS = {"factor": 1.0}
FACTOR = 1.0


def scaled_output(self, x):
    return self.fc2(self.fc1(x).relu()) * (FACTOR * SETTINGS["factor"] * self.factor) * self.stored_factor


@pytest.mark.parametrize("where", ["global", "dictionary", "attribute", "buffer"])
def test_a_number_that_changes_later_counts(where, stock_scores, monkeypatch):
    monkeypatch.setattr(FeedForward, "forward", scaled_output)
    model = seeded()
    parts = [module for module in model.modules() if isinstance(module, FeedForward)]
    for part in parts:
        part.factor, part.stored_factor = 1.0, nn.Buffer(torch.ones(()))
    assert_decoding_follows(model, "kernels")
    if where in ("global", "dictionary"):
        monkeypatch.setitem(*((globals(), "FACTOR") if where == "global" else (SETTINGS, "factor")), 0.5)
    for part in parts:
        part.factor = 0.5 if where == "attribute" else 1.0
        if where == "buffer":
            part.stored_factor /= 2
    assert_every_path_follows(model, "kernels", stock_scores)


def test_code_that_keeps_what_it_sees_gets_real_tensors_and_no_others(monkeypatch):
    kept = []

    def keeping(self, x, forward=FeedForward.forward):
        kept.append(x)
        return forward(self, x)

    monkeypatch.setattr(FeedForward, "forward", keeping)
    seeded().generate(BATCH["input_ids"][:1], num_beams=1, max_new_tokens=1)
    assert [type(x) for x in kept] == [torch.Tensor] * 5  # once for each layer


def test_an_overridden_generate_is_what_a_translator_calls():
    class Terse(VanillaTransformerForConditionalGeneration):
        def generate(self, *arguments, **options):
            return super().generate(*arguments, **options | {"max_new_tokens": 2})

    assert Translator(seeded(Terse), TOKENIZER).translate(SOURCES) == Translator(
        seeded(), TOKENIZER
    ).translate(SOURCES, max_new_tokens=2)


def test_eager_turns_every_stand_in_off(monkeypatch, tmp_path):
    seeded(dropout=0.1).save_pretrained(tmp_path)
    model = VanillaTransformerForConditionalGeneration.from_pretrained(tmp_path, attn_implementation="eager")
    monkeypatch.setattr(launching, "SMALLEST_KERNEL_INPUT", 1)
    monkeypatch.setattr("vanilla_transformer.runtime.driving.runner.Workspace", None)
    monkeypatch.setattr("vanilla_transformer.backends.stand_ins.stand_in.StandIn.__call__", None)
    model.train()(**BATCH, num_items_in_batch=9).loss.backward()
    model.eval().generate(BATCH["input_ids"], max_new_tokens=3)
    assert Translator(model, TOKENIZER).backend == ("torch", 'attn_implementation is "eager"')
    assert "Every part runs as written" in describe_backend(model)


def test_a_user_can_ask_what_runs_and_why(monkeypatch):
    model = seeded().train()
    assert "Decoding: kernels" in describe_backend(model) and "as written" not in describe_backend(model)
    monkeypatch.setattr(AddNorm, "forward", root_mean_square)
    lines = describe_backend(model).splitlines()
    assert lines[0] == "Decoding: torch, as the kernels lack an operation that it uses (square)."
    assert [line.partition(":")[0] for line in lines if "as written" in line] == [
        "EncoderLayer",
        "AddNorm",
        "DecoderLayer",
    ]
