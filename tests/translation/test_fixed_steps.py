"""The fixed-shape step against the plain one."""

import pytest
import torch
from torch.testing import assert_close
from toy_models import sentences, toy_model

from vanilla_transformer.model.decoding import Decoding
from vanilla_transformer.model.generation import search_options
from vanilla_transformer.translation import fixed_steps
from vanilla_transformer.translation.fixed_steps import FixedDecoding

SOURCES = sentences([9, 1, 14, 0, 5, 3])


def as_it_is(step):
    return step


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [{}, {"d_k": 12, "d_v": 5}, {"learned_positions": True, "max_position_embeddings": 22}],
    ids=str,
)
def test_search_and_scores_are_the_plain_ones_through_every_change_of_bucket(settings, beams, monkeypatch):
    monkeypatch.setattr(fixed_steps, "SHORTEST_BUCKET", 2)
    model, buckets = toy_model(**settings), []
    options = search_options(model, num_beams=beams, num_return_sequences=beams, max_extra_length=6)
    plain, fixed = (
        Decoding(model),
        FixedDecoding(model, beams, lambda step: buckets.append(step.bucket) or step),
    )
    for sources in (SOURCES, SOURCES[::-1], sentences([13, 2, 2, 7, 4], seed=1)):  # later ones reuse buffers
        assert_close(fixed.search(sources, options), plain.search(sources, options), atol=1e-4, rtol=0)
    targets = sentences([3, 20, 1, 8, 0, 11])
    assert_close(fixed.score(SOURCES, targets), plain.score(SOURCES, targets), atol=1e-4, rtol=0)
    assert (
        len({bucket.sentences for bucket in buckets}) > 2 < len({bucket.target_length for bucket in buckets})
    )
    assert len(set(buckets)) == len(buckets)


def test_all_steps_of_a_bucket_are_one_compiled_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, sources = toy_model(decoder_layers=2), SOURCES[:3]
    options = search_options(model, min_new_tokens=7, max_new_tokens=7)
    fixed = FixedDecoding(
        model, 4, lambda step: torch.compile(step.__call__, backend=backend, fullgraph=True)
    )
    for batch in (sources, sources[::-1]):
        assert_close(fixed.search(batch, options), Decoding(model).search(batch, options), atol=1e-4, rtol=0)
    assert len(graphs) == 1


def test_limits_are_named():
    model = toy_model(learned_positions=True, max_position_embeddings=20)
    with pytest.raises(ValueError, match="room for 2 beams"):
        FixedDecoding(model, 2, as_it_is).search(SOURCES, search_options(model))
    with pytest.raises(ValueError, match="max_position_embeddings=20"):
        FixedDecoding(model, 1, as_it_is).score(SOURCES[:1], sentences([21]))
