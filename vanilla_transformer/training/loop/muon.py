"""Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for every other parameter.

Momentum in a weight matrix is dominated by a few directions. Muon steps equally far in all of them.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.training.plan.machine import has_fast_bf16

MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2  # updates are scaled to AdamW's usual size, so that one learning rate serves both


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1 by Newton-Schulz steps. [matrices, rows, columns]"""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT  # the Gram matrix of the shorter side is cheaper
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if has_fast_bf16(x.device) else x
    a, b, c = 3.4445, -4.7750, 2.0315  # each step maps a singular value s to a s + b s^3 + c s^5
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Unlike torch.optim.Muon, it takes a whole model, handles all matrices of one shape in one product,
    and avoids bf16 where that is emulated."""

    def __init__(self, model: nn.Module, **adamw_options: Any) -> None:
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
        self._step_supports_amp_scaling = False  # in fp16, have the scaler unscale gradients before `step`

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            updates = orthogonalize(torch.stack([self._take_direction(weight) for weight in weights]))
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(shape) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=step_size)
        super().step()

    def _take_direction(self, weight: Tensor) -> Tensor:
        """Nesterov momentum. The gradient is used up, so that AdamW passes over this weight."""
        gradient, weight.grad = weight.grad, None
        assert gradient is not None
        state = self.state[weight]
        if not state:  # AdamW expects a "step" in every state that it loads
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        return gradient.lerp_(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
