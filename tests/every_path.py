"""Compares each way of running a model with its plain `forward`, called step by step."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from toy_checkpoints import PAIRS, toy_tokenizer
from toy_models import SIZES, gradients, padded, search_options

from vanilla_transformer import (
    Translator,
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
)
from vanilla_transformer.backends.stand_ins import launching
from vanilla_transformer.backends.stand_ins.precision import int16_products
from vanilla_transformer.model.search import beam_search
from vanilla_transformer.model.steps import PlainSteps

TOKENIZER = toy_tokenizer()
SOURCES, TARGETS = (list(side) for side in zip(*PAIRS[1::5], strict=True))
SOURCE_IDS, TARGET_IDS = (TOKENIZER(side)["input_ids"] for side in (SOURCES, TARGETS))
BATCH = {"input_ids": padded(SOURCE_IDS), "labels": padded(TARGET_IDS, -100)}
BATCH["attention_mask"] = (BATCH["input_ids"] != TOKENIZER.pad_token_id).long()
STEPS = 6


def seeded(model_class=VanillaTransformerForConditionalGeneration, **settings):
    """Each weight follows from its name, so that a changed model differs from the stock one by the change."""
    settings = SIZES | {"vocab_size": len(TOKENIZER), "dropout": 0.0} | settings
    model = model_class(VanillaTransformerConfig(**settings))
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(sum(name.encode())))
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data = noise * (weight.shape[-1] ** -0.5 if weight.dim() == 2 else 0.1) + is_gain
    return model.eval()


def as_written(model):
    plain = copy.deepcopy(model)
    plain.config._attn_implementation = "eager"
    return plain


@torch.no_grad()
def next_log_probs(plain, source, prefix):
    ids = torch.tensor([source])
    output = plain(
        input_ids=ids, attention_mask=ids * 0 + 1, decoder_input_ids=torch.tensor([prefix]), use_cache=False
    )
    return output.logits[0, -1].log_softmax(dim=0)


def token_scores(model):
    plain, pairs = as_written(model), zip(SOURCE_IDS, TARGET_IDS, strict=True)
    return [next_log_probs(plain, s, [0, *t[:n]])[t[n]].item() for s, t in pairs for n in range(len(t))]


def greedy(plain, source):
    tokens = [0]
    while len(tokens) <= STEPS and tokens[-1] != 2:
        tokens.append(2 + int(next_log_probs(plain, source, tokens)[2:].argmax()))
    return tokens[1:]


def unpadded(output):
    return [[token for token in row[1:] if token != 1] for row in output.tolist()]


def assert_decoding_follows(model, backend, change=0.3):
    """`change` is how far the model's scores lie from the stock model's. Rounding must be well below it."""
    plain, scores = as_written(model), token_scores(model)
    expected = [greedy(plain, source) for source in SOURCE_IDS]
    options = search_options(model, max_new_tokens=STEPS)
    beams = [
        found[0].tokens for found in beam_search(PlainSteps(plain, SOURCE_IDS), [0] * len(SOURCES), options)
    ]

    inputs = {
        "input_ids": BATCH["input_ids"],
        "attention_mask": BATCH["attention_mask"],
        "max_new_tokens": STEPS,
    }
    assert unpadded(model.generate(**inputs, num_beams=1)) == expected
    assert unpadded(model.generate(**inputs)) == beams
    assert unpadded(model.generate(BATCH["input_ids"].repeat(4, 1), max_new_tokens=STEPS)) == beams * 4
    passing = {"logits_processor": [lambda ids, scores: scores]}
    for source, tokens, best in zip(SOURCE_IDS, expected, beams, strict=True):  # in transformers' loop
        alone = {"input_ids": torch.tensor([source]), "max_new_tokens": STEPS}
        assert unpadded(model.generate(**alone, num_beams=1, do_sample=True, top_k=1, **passing)) == [tokens]
        assert unpadded(model.generate(**alone, **passing)) == [best]

    for precision, tolerance in {"int8": change / 2, "bf16": change / 4, "fp32": 1e-4}.items():
        translator = Translator(model, TOKENIZER, precision)
        assert translator.backend.name == backend, translator.backend
        errors = torch.tensor(sum(translator.token_log_probs(SOURCES, TARGETS), [])) - torch.tensor(scores)
        assert errors.abs().mean() < tolerance, (precision, errors.abs().mean(), change)
    assert sum(translator.score(SOURCES, TARGETS)) == pytest.approx(sum(scores), abs=1e-2)
    texts = [
        TOKENIZER.decode(tokens, skip_special_tokens=True).replace("\n", " ").replace("\r", " ")
        for tokens in beams
    ]
    assert translator.translate(SOURCES, max_new_tokens=STEPS, raw=True) == texts


def assert_training_follows(model):
    def step(model, precision=nullcontext, **options):
        with precision():
            loss = model(**BATCH, **options).loss
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients(model, loss).values()])

    expected_loss, expected = step(as_written(model).train())
    # Rounding can move a value across ReLU's kink, which is most of int16's error.
    precisions = {nullcontext: 1e-4, int16_products: 0.03, lambda: torch.autocast("cpu", torch.bfloat16): 0.2}
    with patch.object(launching, "SMALLEST_KERNEL_INPUT", 1):
        for precision, tolerance in precisions.items():
            loss, gradient = step(
                model.train(), precision, num_items_in_batch=(BATCH["labels"] != -100).sum()
            )
            assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
            assert (gradient - expected).norm() < tolerance * expected.norm(), (
                tolerance,
                (gradient - expected).norm() / expected.norm(),
            )
    model.eval()


def assert_every_path_follows(model, backend, stock_scores):
    change = (torch.tensor(token_scores(model)) - torch.tensor(stock_scores)).abs().mean()
    assert_decoding_follows(model, backend, change)
    assert_training_follows(model)
