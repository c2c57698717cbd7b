import numpy as np
import pytest

from vanilla_transformer.data import batching
from vanilla_transformer.data.batching import TokenBatchSampler
from vanilla_transformer.errors import UserError


def epoch(sampler, number):
    sampler.set_epoch(number)
    return list(sampler)


@pytest.mark.parametrize("attempts", [0, batching.PACKING_ATTEMPTS])
def test_each_pair_once_and_each_batch_within_budget(attempts, monkeypatch):
    monkeypatch.setattr(batching, "PACKING_ATTEMPTS", attempts)
    for seed in range(60):
        random = np.random.default_rng(seed)
        pairs, budget, multiple = random.integers([30, 60, 1], [400, 900, 7]).tolist()
        lengths = random.integers(1, 41, (2, pairs))
        sampler = TokenBatchSampler(*lengths, budget, seed, multiple, mixes_lengths=seed % 2)
        for number in range(3):
            batches = epoch(sampler, number)
            assert len(batches) == len(sampler) and len(batches) % multiple == 0
            assert sorted(index for batch in batches for index in batch) == list(range(pairs))
            assert all(batch and lengths[:, batch].sum(axis=1).max() <= budget for batch in batches)


def test_batches_are_full_grouped_by_length_and_new_in_each_epoch():
    lengths = np.random.default_rng(0).integers(5, 60, 5000)
    sampler = TokenBatchSampler(lengths, lengths, 1000, seed=0)
    first, second = epoch(sampler, 0), epoch(sampler, 1)
    assert lengths.sum() / (len(first) * 1000) > 0.95
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.2 * lengths.sum()
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    assert epoch(TokenBatchSampler(lengths, lengths, 1000, seed=0), 1) == second
    assert epoch(TokenBatchSampler(lengths, lengths, 1000, seed=1), 1) != second


def test_a_batch_of_mixed_lengths_is_a_fair_sample():
    lengths = np.random.default_rng(0).integers(5, 60, 5000)
    batches = epoch(TokenBatchSampler(lengths, lengths, 1000, seed=0, mixes_lengths=True), 0)
    assert np.std([lengths[batch].mean() for batch in batches]) < lengths.std() / 4


def test_impossible_requests_are_refused():
    with pytest.raises(UserError, match="50 tokens"):
        TokenBatchSampler([5, 50], [5, 5], 20, seed=0)
    with pytest.raises(UserError, match="3 pairs"):
        TokenBatchSampler([5] * 3, [5] * 3, 20, seed=0, multiple_of=4)
