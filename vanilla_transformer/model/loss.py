"""Cross-entropy with label smoothing (section 5.4), plain and fused with the output projection."""

from typing import Any

import torch
from torch import Tensor, nn

from .shortcuts import is_traced, is_watched, training_kernels

IGNORED = -100  # the label of a position that does not count
CHUNK_ROWS = {"cpu": 256}  # few enough logits to stay in the processor's cache
LARGE_CHUNK_ROWS = 4096  # elsewhere, enough to keep the device busy


def smoothed_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The summed loss against a target with 1 - smoothing on the label and the rest spread evenly."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


def projected_loss(hidden: Tensor, head: nn.Module, labels: Tensor, smoothing: float) -> Tensor:
    """`smoothed_loss(head(hidden), labels)` without ever holding all the logits."""
    products = Products if type(head) is nn.Linear else vars(type(head)).get("products")
    if products is None or is_watched(head) or is_traced() or not torch.is_grad_enabled():
        return smoothed_loss(head(hidden), labels, smoothing)
    counted = (labels != IGNORED).nonzero().squeeze(1)
    return FusedLoss.apply(hidden[counted], head.weight, head.bias, labels[counted], smoothing, products)


class Products:
    """The three matrix products of a linear layer in training, in autocast's precision if that is on."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        device = weight.device.type
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        self.weight, self.bias = weight.to(self.dtype), bias
        self.trains_weight = weight.requires_grad

    def output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and `x` in the form that `gradients` takes."""
        return nn.functional.linear(x, self.weight, self.bias), x

    def gradients(
        self, gradient: Tensor, kept: Tensor, so_far: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Those of the input, the weight (added to `so_far`) and the bias."""
        rounded, for_weight = gradient.to(self.dtype), None
        if so_far is not None and so_far.dtype == self.dtype:
            for_weight = so_far.addmm_(rounded.T, kept)
        elif self.trains_weight:
            product = (rounded.T @ kept).to(gradient.dtype)
            for_weight = product if so_far is None else so_far.add_(product)
        return rounded @ self.weight, for_weight, None if self.bias is None else gradient.sum(dim=0)


class FusedLoss(torch.autograd.Function):
    """Takes the loss and its gradients a few rows at a time, so the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        products_type: type[Products],
    ) -> Tensor:
        kernels = training_kernels(hidden)
        products = (products_type if kernels else Products)(weight, bias)  # the other types are kernels too
        loss = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = None
        bias_gradient = None if bias is None else loss.new_zeros(bias.shape)
        loss_and_gradient = kernels.loss_and_gradient if kernels else _loss_and_gradient
        rows = CHUNK_ROWS.get(hidden.device.type, LARGE_CHUNK_ROWS)
        for x, x_labels, x_gradient in zip(
            *(t.split(rows) for t in (hidden, labels, hidden_gradient)), strict=True
        ):
            logits, kept = products.output(x)
            x_loss, gradient = loss_and_gradient(logits.to(loss.dtype), x_labels, smoothing)
            for_x, weight_gradient, for_bias = products.gradients(gradient, kept, weight_gradient)
            del logits, gradient  # so that the next rows reuse their memory
            loss += x_loss
            x_gradient.copy_(for_x)
            if bias_gradient is not None and for_bias is not None:
                bias_gradient += for_bias
        ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if gradient is None else gradient * scale for gradient in ctx.saved_tensors)
        return *gradients, None, None, None


def _loss_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The gradient with respect to the logits is the predicted distribution minus the target one."""
    log_probs = logits.log_softmax(dim=1)  # [rows, vocabulary]
    labels = labels[:, None]
    loss = -(1 - smoothing) * log_probs.gather(1, labels).sum() - smoothing * log_probs.mean(dim=1).sum()
    gradient = log_probs.exp_().sub_(smoothing / logits.shape[1])
    return loss, gradient.scatter_add_(1, labels, gradient.new_full(labels.shape, smoothing - 1))
