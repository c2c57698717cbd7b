"""Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for every other parameter.

Momentum in a weight matrix is dominated by a few directions. Muon steps equally far in all of them.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.training.plan.machine import has_fast_bf16

MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2  # updates are scaled to AdamW's usual size, so that one learning rate serves both
A, B, C = 3.4445, -4.7750, 2.0315  # each Newton-Schulz step maps a singular value s to A s + B s^3 + C s^5
STEPS = 5
VALUES_AT_ONCE_ON_A_CPU = 2**20  # which stay in the cache from one pass to the next


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1. [matrices, rows, columns]"""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalize(matrices.mT).mT  # the Gram matrix of the shorter side is cheaper
    if columns >= 2 * rows and matrices.is_cpu and not has_fast_bf16(matrices.device):
        return _by_the_gram_matrix(matrices.float())
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if has_fast_bf16(x.device) else x
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def _by_the_gram_matrix(x: Tensor) -> Tensor:
    """The same steps. Each multiplies x by a small square matrix, so those are multiplied together first.

    It takes float32: the steps would magnify bfloat16's rounding.
    """
    gram = x @ x.mT
    factors: list[Tensor] = []
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-14)[:, None, None]
    gram /= squared_norms
    for step in range(STEPS):
        gram = factors[-1] @ gram @ factors[-1] if step else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=B, alpha=C))
        factors[-1].diagonal(dim1=1, dim2=2).add_(A)
    return (functools.reduce(torch.matmul, reversed(factors)) * squared_norms.rsqrt()) @ x


class Muon(torch.optim.AdamW):
    """Unlike torch.optim.Muon, it takes a whole model, handles all matrices of one shape in one product,
    and avoids bf16 where that is emulated.

    With `block_rows`, it treats each block of that many rows as a matrix of its own, which costs far less.
    """

    def __init__(self, model: nn.Module, block_rows: int = 0, **adamw_options: Any) -> None:
        trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
        matrices = [weight for name, weight in trained if weight.ndim == 2 and ".layers." in name]
        embeddings = [weight for name, weight in trained if weight.ndim == 2 and ".layers." not in name]
        vectors = [weight for _, weight in trained if weight.ndim != 2]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": embeddings},
            {"params": vectors, "weight_decay": 0.0},
        ]
        super().__init__(groups, fused=True, **adamw_options)
        self.block_rows = block_rows
        self._step_supports_amp_scaling = False  # in fp16, have the scaler unscale gradients before `step`

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for (rows, columns), same_shape in by_shape.items():
            height = self.block_rows if self.block_rows and rows % self.block_rows == 0 else rows
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(height, columns) ** 0.5
            count = (
                max(1, VALUES_AT_ONCE_ON_A_CPU // (rows * columns))
                if same_shape[0].is_cpu
                else len(same_shape)
            )
            for start in range(0, len(same_shape), count):
                weights = same_shape[start : start + count]
                updates = orthogonalize(self._take_directions(weights).view(-1, height, columns))
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                if updates.is_cuda:  # only then does one kernel serve all the weights
                    updates = updates.contiguous().to(weights[0].dtype)
                torch._foreach_sub_(weights, updates.reshape(-1, rows, columns).unbind(), alpha=step_size)
        super().step()

    def _take_directions(self, weights: list[Any]) -> Tensor:
        """Nesterov momentum. The gradients are used up, so that AdamW passes over these weights."""
        gradients, states = [weight.grad for weight in weights], [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:  # AdamW expects a "step" in every state that it loads
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
            weight.grad = None
        momenta = [state["momentum"] for state in states]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        return torch.stack(gradients)
