"""The traced programs against the model that they were traced from."""

import dataclasses
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from toy_models import padded, search_options, sentences, toy_batch, toy_model

from vanilla_transformer.backends import packing
from vanilla_transformer.backends.choice import choose_decoding
from vanilla_transformer.backends.tracing import whole_model
from vanilla_transformer.runtime import machine_code
from vanilla_transformer.runtime.driving import runner
from vanilla_transformer.runtime.driving.runner import KernelDecoding
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.products.processors import PORTABLE
from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.translation.engine import PRECISIONS, Engine

SOURCES, TARGETS = sentences([5, 19, 1, 8, 0, 3, 11]), sentences([70, 3, 6, 1, 4, 0, 9], seed=1)


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def on_kernels(model, precision="fp32"):
    decoding = choose_decoding(model, precision)
    assert decoding.choice.name == "kernels", decoding.choice
    return decoding


def teacher_forced(model):
    scores = []
    for source, target in zip(SOURCES, TARGETS, strict=True):
        labels = torch.tensor([target or [3]])
        logits = model(torch.tensor([source or [model.config.pad_token_id]]), labels=labels).logits[0]
        scores += logits.log_softmax(1).gather(1, labels.T)[: len(target), 0].tolist()
    return scores


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1), ("int8", 0.25)])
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
        {"d_model": 21, "num_heads": 3, "d_k": 5, "d_v": 19, "d_ff": 7},
        {"d_model": 64, "d_k": 32, "d_v": 32, "num_heads": 5},
    ],
    ids=str,
)
def test_scores_equal_a_teacher_forced_pass(settings, precision, tolerance, threads):
    model = toy_model(**settings)
    expected = teacher_forced(model)
    scores = on_kernels(model, precision).score(SOURCES, TARGETS)
    assert [score for row in scores for score in row] == pytest.approx(
        expected, abs=tolerance, rel=tolerance / 10
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_results_are_the_same_bits_in_any_batch_or_thread(precision, threads):
    model = toy_model()
    options, engine = search_options(model, max_new_tokens=12), on_kernels(model, precision)
    together = engine.search(SOURCES, options)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda source: engine.search([source], options)[0], SOURCES)) == together


def test_unsuited_models_run_on_torch(caplog):
    model = toy_model(attn_implementation="eager")
    for precision in ("fp32", "int8"):
        engine = Engine(model, precision)
        assert sum(engine.score(SOURCES, TARGETS), []) == pytest.approx(teacher_forced(model), abs=1e-4)
        assert engine.choice.name == "torch" and "eager" in engine.choice.reason
    (message,) = caplog.messages
    assert "not int8" in message and "eager" in message


def test_a_sentence_that_outgrows_the_program_runs_on_torch(monkeypatch):
    source = padded(sentences([5, 19]))
    expected = toy_model().generate(source, min_new_tokens=30).tolist()
    monkeypatch.setattr(whole_model, "LONGEST", 20)
    model = toy_model()
    assert on_kernels(model).code.program.length == 20
    assert model.generate(source, min_new_tokens=30).tolist() == expected
    assert sum(Engine(model).score(SOURCES, TARGETS), []) == pytest.approx(teacher_forced(model), abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("margin", [0.5, 2.0])  # the first often prunes the best translation
def test_with_a_margin_the_best_translation_does_not_depend_on_how_many_are_asked_for(seed, margin):
    model, sources = toy_model(seed, output_bias=True), sentences(range(2, 22), seed)
    model.lm_head.bias.data[2] += 1
    engine, settings = Engine(model, "int8"), {"max_new_tokens": 9, "beam_margin": margin}
    one, several = (engine.search(sources, settings | {"num_return_sequences": n}) for n in (1, 3))
    for (best,), found in zip(one, several, strict=True):
        assert found[0] == best
        assert len({tuple(hypothesis.tokens) for hypothesis in found}) == 3


def test_int8_searches_exactly_unless_a_margin_is_given():
    model, sources = toy_model(), sentences(range(2, 22))
    exact = on_kernels(model, "int8").search(sources, search_options(model, num_return_sequences=4))
    assert Engine(model, "int8").search(sources, {"num_return_sequences": 4}) == exact
    assert Engine(model, "int8").search(sources, {"num_return_sequences": 4, "beam_margin": 0.01}) != exact


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_decoding_outlives_the_one_that_it_was_pickled_from(precision):
    original = on_kernels(toy_model(), precision)
    expected, copy = original.score(SOURCES, TARGETS), pickle.loads(pickle.dumps(original))
    original.block.fill(0)
    assert copy.score(SOURCES, TARGETS) == expected


def test_weights_that_were_packed_for_another_processor_are_not_unpickled(monkeypatch):
    monkeypatch.setattr(runner, "processor", lambda: PORTABLE._replace(name="another"))
    saved = pickle.dumps(on_kernels(toy_model()))
    monkeypatch.undo()
    assert pickle.loads(saved) is None


def test_no_block_of_a_wrong_size_or_type_reaches_a_kernel():
    good = on_kernels(toy_model(), "int8")
    for bad in (good.block[:-64], good.block.astype(np.int8), np.repeat(good.block, 2)[::2]):
        with pytest.raises(Unsupported, match="do not fit"):
            KernelDecoding(good.code, bad, good.facts)


def test_a_program_whose_widths_disagree_is_refused():
    program, arrays = whole_model.trace_model(toy_model())
    for index, operation in enumerate(program.operations):
        wider = list(program.operations)
        wider[index] = operation._replace(width=operation.width + 16)
        with pytest.raises(Unsupported):
            packing.pack(Code(program._replace(operations=tuple(wider)), "fp32"), arrays)


def test_generate_notices_a_change_to_any_one_value():
    model, source = toy_model(output_bias=True), padded(sentences([5]))
    assert model.generate(source, max_new_tokens=1, num_beams=1)[0, 1] != 30
    first = model.backend.decoding(model).on_kernels
    assert model.backend.decoding(model).on_kernels is first
    model.lm_head.bias.data[30] = 100
    assert model.generate(source, max_new_tokens=1, num_beams=1)[0, 1] == 30


@pytest.mark.parametrize("name", ["lm_head.bias", "model.decoder.layers.0.feed_forward_norm.weight"])
def test_a_weight_that_changes_shape_is_an_error_and_no_crash(name):
    model, source = toy_model(output_bias=True), padded(sentences([5]))
    model.generate(source)
    model.get_parameter(name).data = torch.zeros(3)
    with pytest.raises(RuntimeError):
        model.generate(source)


def test_the_machine_code_needs_nothing_from_numba():
    """Or each start would compile it again."""
    compiled = machine_code.kernels()
    assert compiled.imports and set(compiled.imports) <= {
        *("sqrtf", "erf", "erff", "tanh", "tanhf", "exp", "expf", "log", "logf", "log1p", "log1pf")
    }


def test_a_ban_outside_the_vocabulary_touches_no_other_row():
    model = toy_model()
    options, engine = search_options(model, max_new_tokens=6), on_kernels(model)
    beyond = dataclasses.replace(options, banned_tokens=options.banned_tokens + tuple(range(37, 74)))
    assert engine.search(SOURCES, beyond) == engine.search(SOURCES, options)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_torchs_default_device_does_not_matter(precision):
    model, expected = toy_model(), Engine(toy_model(), precision).score(SOURCES, TARGETS)
    with torch.device("meta"):  # stands in for a GPU
        assert Engine(model, precision).score(SOURCES, TARGETS) == expected


@pytest.mark.parametrize(
    "then",
    [
        lambda model: model.train()(**toy_batch()),
        lambda model: model.bfloat16().generate(padded(SOURCES[:1])),
    ],
)
def test_generates_copy_of_the_weights_goes_once_it_is_of_no_use(then):
    model = toy_model()
    copy = weakref.ref(model.backend.decoding(model).on_kernels)
    assert copy() is not None
    then(model)
    assert copy() is None
