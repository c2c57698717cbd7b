"""The GPU's search against model/search.py on the model's own code."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gpu_models import DEVICE, gpu_kernels, needs_a_gpu, twins  # noqa: F401
from toy_models import END, IN_THE_STOCK_LOOP, padded, sentences

from vanilla_transformer.backends.gpu import support
from vanilla_transformer.model.search import SearchOptions

pytestmark = pytest.mark.usefixtures("gpu_kernels")

OPTIONS = SearchOptions(start_token=0, end_tokens=(END,), num_beams=3, max_extra_length=3)
VOCABULARY = 300  # more than one chunk


def ending_twins(**settings):
    """Their translations end at various lengths."""
    models = twins(vocab_size=VOCABULARY, output_bias=True, **{"decoder_layers": 1} | settings)
    for model in models:
        model.lm_head.bias.data[END] = 2.5
    return models


def assert_same_search(fast, plain, sources, options):
    decoding = fast.backend.decoding(fast)
    found, expected = (
        decoding.search(sources, options),
        plain.backend.decoding(plain).search(sources, options),
    )
    assert decoding.choice.name == "kernels" and "on_torch" not in vars(decoding)
    assert [[one.tokens for one in own] for own in found] == [[one.tokens for one in own] for own in expected]
    scores = [[one.score for own in results for one in own] for results in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    return found


@pytest.mark.parametrize(
    "changes",
    [
        {"num_beams": 1},
        {"num_beams": 4, "num_results": 4, "length_penalty": 2.0},
        {"early_stopping": True, "num_results": 2, "paper_penalty": False, "length_penalty": 1.5},
        {"early_stopping": "never", "end_tokens": (END, 7, 280), "beam_margin": 0.7, "num_results": 3},
        {"min_length": 3, "banned_tokens": tuple(range(100, 290)), "renormalize": True},
        {"forced_first_token": 9, "banned_first_tokens": tuple(range(150)), "forced_last_token": END},
    ],
    ids=lambda changes: ", ".join(changes),
)
def test_the_search_equals_the_plain_one(changes):
    sources = sentences([5, 0, 2] * (1 if DEVICE == "cpu" else 20), vocab_size=VOCABULARY)
    assert_same_search(*ending_twins(), sources, replace(OPTIONS, **changes))


def test_a_long_translation_with_odd_sizes_equals_the_plain_one():
    sizes = {"d_model": 24, "num_heads": 1, "d_k": 5, "d_v": 20, "decoder_layers": 2}
    models = ending_twins(**sizes, activation="swish", learned_positions=True)
    length = 13 if DEVICE == "cpu" else 140
    assert_same_search(*models, sentences([70]), replace(OPTIONS, min_length=length, max_length=length))


def test_equal_logits_are_each_taken_once_and_the_lowest_token_first():
    model, _ = ending_twins(tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.zero_()[[5, 6, 290]] = 1.0
    found = model.backend.decoding(model).search(
        [[4]], replace(OPTIONS, num_beams=4, num_results=4, max_length=1)
    )
    assert [one.tokens for one in found[0]] == [[5], [6], [290], [0]]


def test_sentences_keep_their_results_when_they_change_seats(monkeypatch):
    seating, seats = support.gpu_module("seating"), []
    close_up = seating.Seating._close_up
    monkeypatch.setattr(seating, "FEWEST_SHED_ROWS", 1)
    monkeypatch.setattr(seating, "STEPS_BETWEEN_LOOKS", 1)
    monkeypatch.setattr(
        seating.Seating, "_close_up", lambda *given: seats.append(close_up(*given)) or seats[-1]
    )
    sources = sentences([1, 4, 2, 3, 6], vocab_size=VOCABULARY)
    assert_same_search(*ending_twins(), sources, replace(OPTIONS, num_beams=2, length_penalty=1.5))
    assert len(set(seats)) > 1


def test_each_call_reads_the_present_weights_in_any_mode():
    fast, plain = ending_twins()
    for seed in range(6 if DEVICE == "cuda" else 2):
        with torch.inference_mode(seed % 2 == 0):
            assert_same_search(fast, plain, sentences([2] * (300 if seed == 4 else 1), seed), OPTIONS)
        for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
            theirs.data += 0.1 * torch.randn_like(theirs)
            ours.data = theirs.data.clone() if seed == 2 else ours.data.copy_(theirs.data)


def test_weights_that_are_not_finite_give_no_translation():
    model, _ = ending_twins()
    model.lm_head.bias.data[5] = torch.nan
    assert model.backend.decoding(model).search([[4]], OPTIONS) == [[]]


def test_torch_does_what_the_kernels_do_not_cover():
    decodings, sources = [model.backend.decoding(model) for model in ending_twins()], sentences([4, 2])
    found = [decoding.search(sources, replace(OPTIONS, no_repeat_ngram_size=1)) for decoding in decodings]
    assert [own[0].tokens for own in found[0]] == [own[0].tokens for own in found[1]]
    torch.testing.assert_close(
        *(decoding.score(sources, sources) for decoding in decodings), atol=1e-4, rtol=0
    )


@needs_a_gpu
@pytest.mark.parametrize("beams", [1, 4])
def test_generate_equals_the_stock_loop_from_several_threads(beams):
    model, _ = ending_twins()
    batches = [padded(sentences([9, 3, 30][: 1 + seed % 3], seed)).cuda() for seed in range(12)]
    settings = {"num_beams": beams, "max_new_tokens": 12}
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda batch: model.generate(batch, **settings), batches))
    for ids, batch in zip(found, batches, strict=True):
        torch.testing.assert_close(ids, model.generate(batch, **settings, **IN_THE_STOCK_LOOP).sequences)


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_scores_in_half_precision_are_near_the_plain_ones(dtype):
    (fast, plain), sources = ending_twins(d_model=128), sentences(range(1, 40))
    with torch.autocast("cuda", dtype):
        found = [
            own[0] for own in fast.backend.decoding(fast).search(sources, replace(OPTIONS, min_length=4))
        ]
    exact = plain.backend.decoding(plain).score(sources, [one.tokens for one in found])
    expected = [sum(log_probs) / OPTIONS.penalty(len(log_probs)) for log_probs in exact]
    assert [one.score for one in found] == pytest.approx(expected, rel=0.02)


def test_every_kernel_compiles_for_an_ampere_card_and_fits_its_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).with_name("compile_for_a_gpu.py")
    result = subprocess.run([sys.executable, script, "86"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared = dict(line.split() for line in result.stdout.splitlines())
    assert len(shared) == 13 and max(map(int, shared.values())) <= 99 * 1024


def test_a_model_that_moves_or_trains_frees_the_memory_of_its_search():
    model, _ = ending_twins()
    for leave in (model.half, lambda: model.backend.standing_in(model.train())):
        search = weakref.ref(model.backend.decoding(model).searches.latest)
        assert search()
        leave()
        assert search() is None
