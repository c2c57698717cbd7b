"""The search inside the kernels against the one in model/search.py, on the same steps."""

import dataclasses
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from toy_models import END, padded, search_options, sentences, toy_model

from vanilla_transformer.backends.choice import choose_decoding
from vanilla_transformer.model import search
from vanilla_transformer.model.decoding import Decoding
from vanilla_transformer.model.sampling import Sampling
from vanilla_transformer.model.steps import TorchDecoding
from vanilla_transformer.runtime.driving import helpers, kernel_search, runner

SOURCES = sentences([5, 19, 1, 8, 0, 3, 11, 70, 2, 2, 9, 4, 6, 13])


@pytest.fixture(autouse=True, params=[1, 2], ids="{} threads".format)
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def ending_model(seed=0, **settings):
    """Its translations end at all sorts of lengths."""
    model = toy_model(seed, output_bias=True, **settings)
    model.lm_head.bias.data[END] += 1
    return model


def in_python(decoding, sources, options, seeds=None):
    return Decoding.search_each(decoding, sources, options, None, None, seeds, True)


def tokens_of(results):
    return [[hypothesis.tokens for hypothesis in found] for found in results]


def test_the_kernel_follows_the_present_text_of_the_search():
    """If this fails, make decoding_kernels/searching.py follow search.py, and note the new digest."""
    assert kernel_search.search_digest() == kernel_search.SEARCH_DIGEST
    assert kernel_search.covers(search_options(toy_model()), [[0]])


@pytest.mark.parametrize("seed", range(24))
def test_both_searches_give_the_same_bits(seed, monkeypatch):
    pick, model = random.Random(seed).choice, ending_model(seed)
    monkeypatch.setattr(kernel_search, "WEIGHTS_BEFORE_A_PAUSE", pick([0, 2**32]))
    monkeypatch.setattr(runner, "SENTENCES_IN_A_QUEUE", pick([5, 100]))
    beams = pick([1, 2, 4, 5, 40])
    options = dataclasses.replace(
        search_options(model),
        num_beams=beams,
        num_results=pick([1, beams, (beams + 1) // 2]),
        end_tokens=pick([(END,), (END,), (END, 7), ()]),
        length_penalty=pick([0.6, 0.0, 2.0, -1.0]),
        paper_penalty=pick([True, False]),
        early_stopping=pick([False, True, "never"]),
        min_length=pick([0, 0, 6]),
        max_length=pick([None, 1, 9]),
        max_extra_length=pick([3, 50]),
        banned_first_tokens=pick([(), tuple(range(2, 30))]),
        forced_first_token=pick([None, None, 5]),
        forced_last_token=pick([None, END]),
        renormalize=pick([False, True]),
        beam_margin=pick([math.inf, math.inf, 1.0]),
    )
    decoding = choose_decoding(model, pick(["fp32", "int8"]))
    assert kernel_search.covers(options, None)
    assert decoding.search(SOURCES, options, pick([None, 1, 3])) == in_python(decoding, SOURCES, options)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("likeness", [0, 0.999, 1], ids=["apart", "nearly equal", "equal"])
def test_screening_never_changes_the_best_token(precision, likeness):
    """In bytes, tokens whose rows are nearly equal change places."""
    model = toy_model(vocab_size=301, d_model=264, tie_word_embeddings=False, decoder_layers=1)
    weight = model.lm_head.weight.data
    weight.lerp_(weight[torch.arange(301) % 7].clone(), likeness)
    decoding, options = (
        choose_decoding(model, precision),
        search_options(model, num_beams=1, max_new_tokens=20),
    )
    screened = decoding.search(SOURCES, options, with_scores=False)
    assert tokens_of(screened) == tokens_of(in_python(decoding, SOURCES, options))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    "name", ["lm_head.weight", "lm_head.bias", "model.encoder.layers.0.feed_forward.fc1.bias"]
)
def test_one_weight_that_is_not_a_number_leaves_no_translation(name, precision):
    model = toy_model(tie_word_embeddings=False, output_bias=True)
    model.get_parameter(name).data.view(-1)[-1] = math.nan
    for beams in (1, 4):
        options = search_options(model, num_beams=beams)
        assert choose_decoding(model, precision).search(SOURCES[:3], options, with_scores=False) == [[]] * 3


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.5, 5), Sampling(2.0, 0, 0.7), Sampling(1.0, 200, 0.9), Sampling(1, 1)],
    ids=str,
)
def test_a_seed_gives_the_same_samples_in_the_kernel_in_python_and_on_torch(sampling):
    model = ending_model(vocab_size=301)
    options = dataclasses.replace(search_options(model, num_beams=1, max_new_tokens=8), sampling=sampling)
    decoding, seeds = choose_decoding(model, "fp32"), [n * 7919**2 % 2**32 for n in range(len(SOURCES))]
    expected = tokens_of(in_python(TorchDecoding(model, ""), SOURCES, options, seeds))
    assert tokens_of(in_python(decoding, SOURCES, options, seeds)) == expected
    assert tokens_of(decoding.search_each(SOURCES, options, None, None, seeds, False)) == expected


@pytest.mark.parametrize("settings", [{"top_k": 0}, {"temperature": 0.7, "top_k": 9, "top_p": 0.8}], ids=str)
def test_samples_follow_the_distribution_of_transformers_loop(settings):
    model, source, count = toy_model(), padded(SOURCES[:1]), 8000
    settings |= {"do_sample": True, "num_beams": 1, "max_new_tokens": 1}
    stock = model.generate(
        source, **settings, use_cache=True, return_dict_in_generate=True, output_scores=True
    )
    assert stock.past_key_values is not None  # so it was that loop
    torch.manual_seed(0)
    drawn = Counter(model.generate(source, **settings, num_return_sequences=count)[:, 1].tolist())
    for token, share in enumerate(stock.scores[0][0].softmax(dim=0).tolist()):
        assert abs(drawn[token] - share * count) <= 4 * math.sqrt(share * count)


def test_sampling_follows_torchs_seed():
    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(padded(SOURCES[:3]), do_sample=True, num_beams=1, max_new_tokens=9).tolist()

    model = toy_model()
    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("part", ["a method", "a function", "the text"])
def test_a_changed_search_is_the_one_that_runs(part, monkeypatch):
    model, source = toy_model(), padded(SOURCES[:4])
    stock = model.generate(source).tolist()
    if part == "a method":
        monkeypatch.setattr(
            search.Beam,
            "_finish",
            lambda self, tokens, total: self.finished.append(search.Hypothesis(tokens[::-1], total)),
        )
    elif part == "a function":
        monkeypatch.setattr(search, "_bans", lambda *_: (tuple(range(3, 20)), []))
    else:
        monkeypatch.setattr(kernel_search, "_is_the_known_text", False)
        monkeypatch.setattr(runner, "KernelSearch", None)
    assert (model.generate(source).tolist() == stock) == (part == "the text")


@pytest.mark.parametrize("is_quicker", [True, False])
def test_threads_share_a_small_search_only_while_that_is_quicker(is_quicker):
    sharing = helpers.Sharing()
    for _ in range(2):  # the second time, the other way has become the quicker one
        choices = []
        for _ in range(128):
            choices.append(sharing.is_next())
            sharing.note(choices[-1], 1 if choices[-1] == is_quicker else 2)
        assert choices[64:].count(is_quicker) == 60
        is_quicker = not is_quicker


def test_limits_may_be_huge_or_of_a_narrow_type():
    model, source = ending_model(), padded(SOURCES[:4] * 100)
    expected = model.generate(source, max_new_tokens=200, num_beams=2).tolist()
    assert model.generate(source, max_new_tokens=np.int16(200), num_beams=np.int8(2)).tolist() == expected
    assert model.generate(source, max_length=int(1e30), num_beams=2).tolist() == expected
