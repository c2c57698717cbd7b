"""The output layer and the loss in one, so that all the logits are never held at once."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from vanilla_transformer.backends.gpu.support import computing_dtype
from vanilla_transformer.backends.stand_ins.launching import suits_the_kernels
from vanilla_transformer.backends.stand_ins.sampled_softmax import is_sampling, narrowed
from vanilla_transformer.model.loss import IGNORED

CHUNK_ROWS = {"cpu": 512}  # few enough logits to stay in the processor's cache
LARGE_CHUNK_ROWS = 4096  # elsewhere, enough to keep the device busy
DESCRIBING = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}


def deferred_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, products: Callable[..., Products]
) -> Tensor:
    logits = _Placeholder.apply(x, weight, bias).as_subclass(DeferredLogits)
    logits.operands, logits.products = (x, weight, bias), products
    return logits


class DeferredLogits(Tensor):
    """Logits that are not computed yet. Cross-entropy does without them, and any other use computes them."""

    operands: tuple[Any, ...]
    products: Callable[..., Products]

    @cached_property
    def computed(self) -> Tensor:
        logits = nn.functional.linear(*self.operands)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, logits, name = kwargs or {}, args[0] if args else None, getattr(function, "__name__", "")
        if isinstance(logits, cls) and "computed" not in vars(logits):
            if (
                function is nn.functional.cross_entropy
                and (loss := logits.fused_loss(*args[1:], **kwargs)) is not None
            ):
                return loss
            if name in DESCRIBING or name in ("to", "float"):
                with torch._C.DisableTorchFunctionSubclass():
                    result = function(*args, **kwargs)
                if result is logits or not isinstance(result, Tensor):
                    return result
        return function(*_computed(args), **{name: _computed(value) for name, value in kwargs.items()})

    def fused_loss(
        self, labels: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
    ) -> Tensor | None:
        x, weight, bias = self.operands
        is_plain = all(value is None for value in others.values()) and labels.shape == x.shape[:1]
        if (
            not is_plain
            or torch.is_inference_mode_enabled()
            or reduction != "sum"
            or labels.dtype != torch.long
        ):
            return None
        if labels.is_cpu or is_sampling() or ignore_index != IGNORED:  # a GPU would have to be waited for
            counted = (labels != ignore_index).nonzero().squeeze(1)
            if len(counted) < len(labels):
                x, labels = x.index_select(0, counted), labels[counted]
        return FusedLoss.apply(x, *narrowed(weight, bias, labels), label_smoothing, self.products)


def _computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return value.computed if isinstance(value, DeferredLogits) else value


class _Placeholder(torch.autograd.Function):
    """Has the logits' shape and gradients, and takes no memory. A custom autograd function gets this."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        dtype = torch.promote_types(x.dtype, torch.float32)
        return x.new_full((), torch.nan, dtype=dtype).expand(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        return Products(weight, bias).gradients(gradient, x.to(weight.dtype), None)


class CrossEntropy:
    def loss_and_gradient(self, logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """What the model asked for, on a few rows."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).detach()
        if suits_the_kernels(logits):
            from vanilla_transformer.backends.stand_ins.functions import loss_and_gradient  # brings in Numba

            return loss_and_gradient(logits, labels, smoothing)
        with torch.enable_grad():
            logits.requires_grad_()
            loss = nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
            return loss.detach(), torch.autograd.grad(loss, logits)[0]


class Products(CrossEntropy):
    """The three matrix products of a linear layer in training, in autocast's precision if that is on."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype = computing_dtype(weight)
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
        products_type: Callable[..., Products],
    ) -> Tensor:
        products = products_type(weight, bias)
        loss = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = None
        bias_gradient = None if bias is None else loss.new_zeros(bias.shape)
        rows = CHUNK_ROWS.get(hidden.device.type) or _evenly(len(hidden), LARGE_CHUNK_ROWS)
        for x, x_labels, x_gradient in zip(
            *(t.split(rows) for t in (hidden, labels, hidden_gradient)), strict=True
        ):
            logits, kept = products.output(x)
            x_loss, gradient = products.loss_and_gradient(logits, x_labels, smoothing)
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


def _evenly(rows: int, most: int) -> int:
    """A last chunk of a few rows would leave the device idle."""
    return max(1, math.ceil(rows / max(1, math.ceil(rows / most))))
