"""The fused loss's steps on a GPU."""

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.gpu import operations
from vanilla_transformer.backends.gpu.support import on_device
from vanilla_transformer.backends.stand_ins.fused_loss import Products

VOCABULARY_MULTIPLE = 64  # cuBLAS is far slower on rows that are not aligned


class GpuProducts(Products):
    """The logits stay in the products' type, and their gradient takes their place."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.vocabulary, spare = len(weight), -len(weight) % VOCABULARY_MULTIPLE
        self.weight = nn.functional.pad(self.weight, (0, 0, 0, spare)) if spare else self.weight
        self.bias = None if bias is None else nn.functional.pad(bias.to(self.dtype), (0, spare))

    def output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super().output(x.to(self.dtype))

    def loss_and_gradient(self, logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        with on_device(logits.device):
            return operations.loss_and_gradient(logits, labels, smoothing, self.vocabulary), logits

    def gradients(
        self, gradient: Tensor, kept: Tensor, so_far: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        for_weight = for_bias = None
        if self.trains_weight:
            product = torch.empty_like(self.weight, dtype=torch.float32)
            for_weight = operations.multiply_in_float32(gradient.T, kept, product)[: self.vocabulary]
            for_weight = for_weight if so_far is None else so_far.add_(for_weight)
        if self.bias is not None:
            for_bias = gradient.sum(dim=0, dtype=torch.float32)[: self.vocabulary]
        return gradient @ self.weight, for_weight, for_bias
