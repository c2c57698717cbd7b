"""Our beam search against transformers' loop and against brute force, on every backend."""

import itertools
import random

import numpy as np
import peft
import pytest
import torch
from toy_models import END, IN_THE_STOCK_LOOP, PAD, START, padded, search_options, sentences, toy_model
from transformers import GenerationConfig, GenerationMixin

from vanilla_transformer import UserError
from vanilla_transformer.model import steps
from vanilla_transformer.model.backend import Backend
from vanilla_transformer.model.hf_base import VanillaTransformerPreTrainedModel
from vanilla_transformer.model.hf_generation import needs_the_stock_loop
from vanilla_transformer.translation.engine import LiveEngine


@pytest.fixture(params=["kernels", "torch", "plain"])
def either_steps(request, monkeypatch):
    """Every search in the test runs on this backend, and on no other."""
    if request.param != "kernels":
        monkeypatch.setattr(VanillaTransformerPreTrainedModel, "backend", Backend())
        monkeypatch.setattr(steps, "works_with_a_cache", lambda model: request.param == "torch")
    assert searcher(toy_model()).choice.name == request.param


def searcher(model):
    return model.backend.decoding(model)


def ending_model(seed=0, **settings):
    """A model whose sentences end at various lengths."""
    model = toy_model(seed, output_bias=True, **settings)
    model.lm_head.bias.data[END] += 1.5 + seed % 3
    return model


def random_options(rng):
    beams = rng.choice([1, 2, 4, 5])
    choices = {
        "min_length": [3, 6],
        "min_new_tokens": [2],
        "no_repeat_ngram_size": [1, 2, 3],
        "bad_words_ids": [[[5], [END]], [[a, b] for a in range(3, 37, 2) for b in range(3, 37, 3)]],
        "forced_eos_token_id": [END],
        "forced_bos_token_id": [7],
        "renormalize_logits": [True],
        "begin_suppress_tokens": [[END, *range(10, 30)]],
        "eos_token_id": [[END, 9]],
    }
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
    options |= {"num_beams": beams, rng.choice(["max_length", "max_new_tokens"]): rng.randint(8, 14)}
    if beams > 1:
        options["length_penalty"] = rng.choice([-0.5, 0.0, 0.6, 1.0, 2.0])
        options["early_stopping"] = rng.choice([True, False, "never"])
        options["num_return_sequences"] = rng.randint(1, beams)
    return options


@pytest.mark.parametrize("seed", range(40))
def test_stock_options_give_stock_results(seed, either_steps):
    rng = random.Random(seed)
    model, options = ending_model(seed, activation=rng.choice(["relu", "swish", "gelu"])), random_options(rng)
    sources = sentences([rng.randint(1, 12) for _ in range(4)], seed)
    inputs = {"input_ids": padded(sources), "attention_mask": padded(sources) != PAD}
    if has_prefix := rng.random() < 0.3:
        inputs["decoder_input_ids"] = padded(sentences([3] * 4, seed))[:, :2]
    stock = GenerationMixin.generate(
        model, **inputs, **options, return_dict_in_generate=True, output_scores=True
    )
    assert search_options(model, **options) is not None
    assert model.generate(**inputs, **options).tolist() == stock.sequences.tolist()
    if options["num_beams"] > 1 and not has_prefix:
        results = searcher(model).search(sources, search_options(model, **options))
        scores = [hypothesis.score for hypotheses in results for hypothesis in hypotheses]
        assert scores == pytest.approx(stock.sequences_scores.tolist(), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_stock_loop_also_decodes_as_the_paper(seed, either_steps):
    model, sources = ending_model(seed), sentences([2, 9, 5], seed)
    options = {"max_extra_length": 4, "num_return_sequences": 2}
    stock = model.generate(padded(sources), **options, **IN_THE_STOCK_LOOP, output_scores=True)
    assert model.generate(padded(sources), **options).tolist() == stock.sequences.tolist()
    results = searcher(model).search(sources, search_options(model, **options))
    assert [h.score for row in results for h in row] == pytest.approx(
        stock.sequences_scores.tolist(), abs=1e-4
    )


@pytest.mark.parametrize("seed", range(4))
def test_wide_beam_equals_brute_force(seed, either_steps):
    model, source = toy_model(seed, vocab_size=6), padded(sentences([4], seed, vocab_size=6))

    def score(tokens):
        labels = torch.tensor([tokens])
        log_probs = model(source, labels=labels).logits[0].log_softmax(1).gather(1, labels.T)
        return log_probs.sum().item() / ((5 + len(tokens)) / 6) ** 0.6

    every = [[*words, END][:4] for n in range(5) for words in itertools.product([3, 4, 5], repeat=n)]
    found = model.generate(source, num_beams=128, max_new_tokens=4, num_return_sequences=3)
    assert [[t for t in row[1:] if t != PAD] for row in found.tolist()] == sorted(every, key=score)[:-4:-1]


def test_neighbours_and_result_count_change_nothing(either_steps):
    model, sources = ending_model(1), sentences([3, 11, 7, 1, 9, 4])
    engine, options = searcher(model), search_options(model)
    alone = [engine.search([source], options)[0][0].tokens for source in sources]
    assert [row[0].tokens for row in engine.search(sources[::-1], options, batch_size=4)] == alone[::-1]
    assert [
        row[0].tokens for row in engine.search(sources, search_options(model, num_return_sequences=4))
    ] == alone


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 1}, {"do_sample": True, "num_beams": 1}, {"do_sample": True}], ids=str
)
def test_defaults_allow_input_length_plus_50_and_no_special_tokens(options):
    model = toy_model(output_bias=True)
    model.lm_head.bias.data[[START, PAD, END]] = torch.tensor([20.0, 20.0, -50.0])
    output = model.generate(padded(sentences([3, 9])), **options)[:, 1:]
    assert (output != PAD).sum(1).tolist() == [53, 59]
    assert START not in output and PAD not in output[1]


def test_which_penalty_and_limit_are_in_force():
    model = toy_model()
    paper = search_options(model)
    assert (paper.num_beams, paper.penalty(7), paper.limit(1000)) == (4, 2**0.6, 1050)
    assert search_options(model, length_penalty=1.0).penalty(7) == 7
    assert search_options(model, max_length=100).limit(3) == 99

    model.generation_config.update(**GenerationConfig._get_default_generation_params(), defaults_only=True)
    assert search_options(model) == paper  # as Seq2SeqTrainer leaves the config

    model = toy_model()
    model.generation_config.update(length_penalty=1.0, max_length=20)
    assert (search_options(model).penalty(7), search_options(model).limit(100)) == (7, 19)


@pytest.mark.parametrize("options", [{"repetition_penalty": 3.0}, {"sequence_bias": [[[5], 9.0]]}], ids=str)
def test_other_options_reach_the_stock_loop(options):
    model, source = toy_model(), padded(sentences([5]))
    shared = {"max_new_tokens": 12, "length_penalty": 1.0}
    output = model.generate(source, **shared, **options).tolist()
    assert output == GenerationMixin.generate(model, source, **shared, **options).tolist()
    assert output != model.generate(source, **shared).tolist()


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_stock_caches_agree(options):
    model, source = ending_model(), padded(sentences([5, 2]))
    assert model.generate(source, **options).tolist() == model.generate(source).tolist()


@pytest.mark.parametrize("options", [{"num_beam": 2}, {"bad_words_ids": [[99]]}, {"max_length": 1}], ids=str)
def test_bad_options_are_errors(options):
    with pytest.raises(ValueError):
        toy_model().generate(padded(sentences([5])), **options)


def test_ids_outside_the_vocabulary_are_errors(either_steps):
    with pytest.raises(IndexError):
        toy_model().generate(torch.tensor([[5, 37, END]]))


@pytest.mark.parametrize("count", [1, 9])
def test_generate_reads_the_present_weights(count):
    model, source = toy_model(), padded(sentences([5] * count))
    before = model.generate(source).tolist()
    for ours, other in zip(model.parameters(), toy_model(1).parameters(), strict=True):
        ours.data.copy_(other)
    assert before != model.generate(source).tolist() == toy_model(1).generate(source).tolist()


STOCK_LOOP = {"use_cache": False}  # changes no result, but only transformers' loop takes it


@pytest.mark.parametrize(
    "options",
    [
        {"suppress_tokens": None},
        {"forced_eos_token_id": None},
        {"min_length": None, "no_repeat_ngram_size": None},
        {"eos_token_id": torch.tensor([END, 9])},
        {"eos_token_id": np.int64(9), "pad_token_id": torch.tensor(PAD)},
    ],
    ids=str,
)
@pytest.mark.parametrize("loop", [{}, STOCK_LOOP], ids=["ours", "stock"])
def test_odd_values_mean_what_they_do_in_transformers(options, loop):
    model, source = toy_model(output_bias=True), padded(sentences([5]))
    model.lm_head.bias.data[[PAD, END]] = torch.tensor([20.0, -20.0])
    model.generation_config.update(forced_eos_token_id=END, no_repeat_ngram_size=1, min_length=3)
    options = options | {"max_new_tokens": 6, "length_penalty": 1.0}
    expected = GenerationMixin.generate(model, source, **options)
    assert model.generate(source, **options, **loop).tolist() == expected.tolist()


def test_a_limit_of_zero_seconds_is_not_taken_for_false():
    assert toy_model().generate(padded(sentences([5])), max_time=0, num_beams=1).shape == (1, 2)


def test_a_given_config_outranks_the_stored_one():
    model, source = toy_model(), padded(sentences([5]))
    model.generation_config.update(max_length=30, eos_token_id=[])
    assert model.generate(source, GenerationConfig(max_extra_length=2)).shape == (1, 8)
    assert model.generate(source, GenerationConfig(max_length=4)).shape == (1, 4)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("loop", [{}, STOCK_LOOP], ids=["ours", "stock"])
def test_the_end_is_forced_at_each_sentences_own_limit(beams, loop):
    model = toy_model(output_bias=True)
    model.lm_head.bias.data[END] = -50
    options = {"num_beams": beams, "max_extra_length": 2, "forced_eos_token_id": END}
    output = model.generate(padded(sentences([3, 9])), **options, **loop)
    assert [row.index(END) for row in output.tolist()] == [5, 11]


def test_other_ways_to_pass_the_source():
    model, source = ending_model(), padded(sentences([6, 6]))
    expected = model.generate(source).tolist()
    assert model.generate(inputs_embeds=model.get_input_embeddings()(source)).tolist() == expected
    assert model.generate(encoder_outputs=model.get_encoder()(source)).tolist() == expected
    assert model.generate(source, None, None, None, lambda *_: list(range(37))).tolist() == expected
    with pytest.raises(ValueError, match="alongside"):
        model.generate(source, input_ids=source)
    with pytest.raises(RuntimeError):
        model.generate(source + 0.5)


def test_empty_batches_and_sentences(either_steps):
    model, source = ending_model(), torch.full((2, 3), PAD)
    assert model.generate(source).tolist() == model.generate(source, **STOCK_LOOP).tolist()
    assert model.generate(source[:0]).shape == (0, 1)


def test_an_overridden_encoder_is_called(either_steps):
    model, source = toy_model(), padded(sentences([7]))
    expected = model.generate(source.flip(1)).tolist()
    assert model.generate(source).tolist() != expected

    class Reversing(type(model.model.encoder)):
        def forward(self, input_ids, *arguments, **options):
            return super().forward(input_ids.flip(1), *arguments, **options)

    model.model.encoder.__class__ = Reversing
    assert model.generate(source).tolist() == expected
    best = searcher(model).search(source.tolist(), search_options(toy_model()))[0][0]
    assert best.tokens == expected[0][1:]


def test_search_uses_a_tuned_prefix():
    model, source = toy_model(), padded(sentences([7]))
    options = {"input_ids": source, "num_beams": 1, "max_new_tokens": 8}
    plain = model.generate(**options).tolist()
    tuned = peft.get_peft_model(
        model, peft.PrefixTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=4, num_layers=3)
    )
    output = tuned.eval().generate(**options)
    logits = tuned(input_ids=source, decoder_input_ids=output[:, :-1]).logits
    assert output[:, 1:].tolist() == (END + logits[..., END:].argmax(2)).tolist()
    assert output.tolist() != plain
    assert not needs_the_stock_loop(model)  # the model alone is fast again


def test_generating_between_checkpointed_steps():
    model, source = toy_model(), padded(sentences([7]))
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "use_cache": True}
    expected = model.generate(source, **options).logits
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(model.train().generate(source, **options).logits, expected)


def test_finding_nothing_is_an_error(either_steps):
    model = toy_model()
    with pytest.raises(UserError, match="forbid every token"):
        LiveEngine(model).search(sentences([4]), {"no_repeat_ngram_size": 1, "min_length": 45})
    model.model.encoder.layers[0].feed_forward.fc1.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        LiveEngine(model).search(sentences([4]), {})
