"""The recorded programs against the layers that they were recorded from."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toy_models import padded, sentences, toy_model

from vanilla_transformer import UserError
from vanilla_transformer.kernels.decoding import KernelDecoding, record
from vanilla_transformer.model.generation import search_options
from vanilla_transformer.translation.engine import Engine

SOURCES, TARGETS = sentences([5, 19, 1, 8, 0, 3, 11]), sentences([70, 3, 6, 1, 4, 0, 9], seed=1)


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def teacher_forced(model):
    scores = []
    for source, target in zip(SOURCES, TARGETS, strict=True):
        labels = torch.tensor([target or [3]])
        logits = model(torch.tensor([source or [model.config.pad_token_id]]), labels=labels).logits[0]
        scores += logits.log_softmax(1).gather(1, labels.T)[: len(target), 0].tolist()
    return scores


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("in place", 1e-4), ("fp32", 1e-4), ("bf16", 0.1), ("int8", 0.25)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"d_k": 40, "d_v": 8, "d_ff": 280, "activation": "swish", "output_bias": True},
        {
            "learned_positions": True,
            "max_position_embeddings": 70,
            "activation": "gelu",
            "d_model": 264,
            "num_heads": 3,
        },
        {
            "target_vocab_size": 50,
            "tie_word_embeddings": False,
            "scale_embedding": False,
            "decoder_layers": 1,
        },
    ],
    ids=str,
)
def test_scores_equal_a_teacher_forced_pass(settings, precision, tolerance, threads):
    model = toy_model(**settings)
    expected = teacher_forced(model)
    scores = KernelDecoding(model, precision).score(SOURCES, TARGETS)
    assert [score for row in scores for score in row] == pytest.approx(
        expected, abs=tolerance, rel=tolerance / 10
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_results_are_the_same_bits_in_any_batch_or_thread(precision, threads):
    model = toy_model()
    options, engine = search_options(model, max_new_tokens=12), Engine(model, precision)
    together = engine.search(SOURCES, options)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda source: engine.search([source], options)[0], SOURCES)) == together


def test_int8_keeps_no_float32_matrix():
    model = toy_model()
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    engine = Engine(model, "int8")
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    assert len(engine.score(SOURCES, TARGETS)[0]) == 70


def test_unsuited_models_run_on_torch_or_are_refused():
    model = toy_model(d_k=4)
    assert record(model, 4) is None
    assert sum(Engine(model).score(SOURCES, TARGETS), []) == pytest.approx(teacher_forced(model), abs=1e-4)
    with pytest.raises(UserError, match="width of 4"):
        Engine(model, "int8")


def test_bf16_leaves_a_working_model_that_shares_the_weights():
    model, source = toy_model(), padded(sentences([5]))
    engine = Engine(model, "bf16")
    assert model.generate(source).tolist() == toy_model().bfloat16().generate(source).tolist()
    assert engine._decoding.recording.target_embedding.values.ctypes.data == model.lm_head.weight.data_ptr()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("margin", [0.5, 2.0])  # the first often prunes the best translation
def test_int8s_best_translation_does_not_depend_on_how_many_are_asked_for(seed, margin, monkeypatch):
    monkeypatch.setattr("vanilla_transformer.translation.engine.INT8_BEAM_MARGIN", margin)
    model, sources = toy_model(seed, output_bias=True), sentences(range(2, 22), seed)
    model.lm_head.bias.data[2] += 1
    one, several = (search_options(model, max_new_tokens=9, num_return_sequences=n) for n in (1, 3))
    engine = Engine(model, "int8")
    for (best,), found in zip(engine.search(sources, one), engine.search(sources, several), strict=True):
        assert found[0] == best
        assert len({tuple(hypothesis.tokens) for hypothesis in found}) == 3
        if margin == 2.0:
            assert found == sorted(found, key=lambda hypothesis: -hypothesis.score)


def test_a_ban_outside_the_vocabulary_touches_no_other_row():
    model = toy_model()
    options, engine = search_options(model, max_new_tokens=6), Engine(model)
    beyond = dataclasses.replace(options, banned_tokens=options.banned_tokens + tuple(range(37, 74)))
    assert engine.search(SOURCES, beyond) == engine.search(SOURCES, options)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_torchs_default_device_does_not_matter(precision):
    model, expected = toy_model(), Engine(toy_model(), precision).score(SOURCES, TARGETS)
    with torch.device("meta"):  # stands in for a GPU
        assert Engine(model, precision).score(SOURCES, TARGETS) == expected
