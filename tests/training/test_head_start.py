import numpy as np
import pytest
import torch
from toy_models import toy_model
from training_runs import same_weights, toy_train

from vanilla_transformer.training.loop import head_start


def test_cross_attention_starts_by_handing_on_the_source_token_like_its_query():
    model = toy_model()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    head_start.match_cross_attention(model)
    for layer in model.model.decoder.layers:
        attention = layer.cross_attention
        torch.testing.assert_close(attention.q_proj.weight.T @ attention.k_proj.weight, torch.eye(32))
        torch.testing.assert_close(attention.out_proj.weight @ attention.v_proj.weight, torch.eye(32))
    changed = [name for name, weight in model.named_parameters() if not weight.equal(before[name])]
    assert len(changed) == 12 and all(".cross_attention." in name for name in changed)


def test_heads_of_any_width_are_matched():
    model = toy_model(d_k=5, d_v=40)
    head_start.match_cross_attention(model)
    attention = model.model.decoder.layers[0].cross_attention
    assert attention.q_proj.weight.equal(attention.k_proj.weight)


@pytest.mark.parametrize("width", [32, 512])
def test_a_word_starts_nearest_to_its_translation(width, monkeypatch):
    """Word n + 100 translates word n, and the last ten tokens never occur."""
    monkeypatch.setattr(head_start, "CONTEXTS", 150)
    random, _ = np.random.default_rng(0), torch.manual_seed(0)
    pairs = [[*words, *(words + 100)] for words in random.integers(0, 100, (2000, 6))]
    start = torch.randn(210, width) * 0.5 * width**-0.5
    embeddings = start.clone()
    head_start.embed_by_company(embeddings, pairs)
    nearest = torch.cdist(embeddings[:100], embeddings[100:]).argmin(dim=1)
    assert (nearest == torch.arange(100)).sum() >= 95
    assert embeddings[200:].equal(start[200:])


@pytest.mark.parametrize("pairs", [[[2]], [[3, 2]] * 5, [[3, 2], [4, 2]]])
def test_tokens_stay_finite_and_apart_in_a_corpus_that_says_nothing(pairs):
    embeddings = torch.randn(6, 8)
    head_start.embed_by_company(embeddings, pairs)
    assert torch.pdist(embeddings).min() > 0.1


@pytest.mark.parametrize(
    "change", [{"matches_cross_attention": False}, {"embeds_by_company": False}, {"sampled_outputs": 50}]
)
def test_each_setting_reaches_the_run(change, unbroken, tmp_path):
    toy_train(tmp_path / "changed", **change)
    assert not same_weights(tmp_path / "changed", unbroken)
