"""`return_dict_in_generate` on our search, against transformers' own loop."""

import pytest
import torch
from torch.testing import assert_close
from toy_models import END, PAD, padded, sentences, toy_model
from transformers import GenerationMixin

SOURCES = padded(sentences([5, 9, 2, 7]))
EVERYTHING = {
    "return_dict_in_generate": True,
    "output_scores": True,
    "output_logits": True,
    "max_new_tokens": 8,
}


@pytest.fixture(params=["sdpa", "eager"], ids=["kernels", "torch"])
def model(request):
    model = toy_model(output_bias=True, attn_implementation=request.param)
    model.lm_head.bias.data[END] += 1
    return model


def without_the_loop(model, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(GenerationMixin, "generate", None)
        return model.generate(SOURCES, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        {"num_beams": 1, "renormalize_logits": True, "suppress_tokens": [4, 5]},
        {"num_beams": 1, "renormalize_logits": True, "no_repeat_ngram_size": 2},
        {"num_beams": 1, "do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2},
        {"num_beams": 4, "num_return_sequences": 2},
        {"num_beams": 3, "forced_bos_token_id": 5, "forced_eos_token_id": END, "min_new_tokens": 3},
        {"num_beams": 2, "renormalize_logits": True, "decoder_input_ids": torch.tensor([[0, 9]] * 4)},
    ],
    ids=lambda settings: " ".join(settings),
)
@pytest.mark.parametrize("logits", [False, True], ids=["scores", "scores and logits"])
def test_every_chosen_token_has_the_rows_that_the_loop_gives_it(model, settings, logits, monkeypatch):
    ours = without_the_loop(model, monkeypatch, **settings, **EVERYTHING | {"output_logits": logits})
    stock = model.generate(SOURCES, **settings, **EVERYTHING, use_cache=True)
    assert type(ours) is type(stock) and stock.past_key_values is not None
    assert torch.equal(ours.sequences, stock.sequences)
    start = 2 if "decoder_input_ids" in settings else 1
    for row, step in (ours.sequences[:, start:] != PAD).nonzero().tolist():
        own, theirs = (
            output.beam_indices[row, step] if settings["num_beams"] > 1 else row for output in (ours, stock)
        )
        for name in ("scores", "logits")[: 1 + logits]:
            assert_close(ours[name][step][own], stock[name][step][theirs], atol=1e-4, rtol=1e-4)
    if settings["num_beams"] > 1:
        assert_close(ours.sequences_scores, stock.sequences_scores, atol=1e-4, rtol=1e-4)
        assert torch.equal(ours.beam_indices < 0, stock.beam_indices < 0)
        own, theirs = (
            model.compute_transition_scores(x.sequences, x.scores, x.beam_indices) for x in (ours, stock)
        )
        assert_close(own, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 1}, {"num_beams": 1, "do_sample": True}], ids=str)
def test_asking_for_more_does_not_change_the_sequences(model, settings, monkeypatch):
    found = []
    for outputs in (
        {"max_new_tokens": 8},
        {"max_new_tokens": 8, "return_dict_in_generate": True},
        EVERYTHING,
    ):
        torch.manual_seed(0)
        found.append(without_the_loop(model, monkeypatch, **settings, **outputs))
    assert torch.equal(found[0], found[1].sequences) and torch.equal(found[0], found[2].sequences)
    assert list(found[1]) == ["sequences"]
