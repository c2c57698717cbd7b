import copy

import pytest
import torch
from toy_models import toy_model

from vanilla_transformer.training.loop.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_come_near_one_whatever_the_neighbours(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    values = torch.linalg.svdvals(orthogonalize(matrices).float())
    assert values.min() > 0.6 and values.max() < 1.3
    assert not orthogonalize(torch.zeros(1, *shape)).any()


def test_it_steps_as_torchs_muon_and_adamw_do():
    start = toy_model()
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    named = dict(theirs.named_parameters())
    matrices = [name for name, weight in named.items() if weight.ndim == 2 and ".layers." in name]
    others = [
        {"params": [w], "weight_decay": 0.1 * (w.ndim == 2)} for n, w in named.items() if n not in matrices
    ]
    optimizers = [
        Muon(ours, lr=0.01, weight_decay=0.1),
        torch.optim.Muon(
            [named[n] for n in matrices], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, lr=0.01),
    ]
    for _ in range(3):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for (name, weight), before in zip(ours.named_parameters(), start.parameters(), strict=True):
        error = (weight - named[name]).norm() / (named[name] - before).norm()
        assert error < (0.05 if name in matrices else 1e-4), name  # torch's Muon iterates in bf16


def test_in_blocks_it_steps_as_it_would_for_each_block_alone():
    def layers(rows):
        return torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"layers": torch.nn.ParameterList(rows)})})

    torch.manual_seed(0)
    weight, gradient = torch.randn(2, 24, 40)
    whole, apart = layers([weight.clone()]), layers([block.clone() for block in weight.split(8)])
    for model, block_rows in ((whole, 8), (apart, 0)):
        weights = list(model.parameters())
        for own, part in zip(weights, gradient.chunk(len(weights)), strict=True):
            own.grad = part.clone()
        Muon(model, block_rows, lr=0.1).step()
    torch.testing.assert_close(next(whole.parameters()), torch.cat(list(apart.parameters())))
