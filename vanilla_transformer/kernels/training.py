"""The training kernels as torch functions. They compute in float32, also under autocast."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vanilla_transformer.kernels import training_passes
from vanilla_transformer.kernels.memory import empty
from vanilla_transformer.kernels.packed_attention import attention, scratch_size
from vanilla_transformer.kernels.threads import addresses, available_threads, launch
from vanilla_transformer.model.dropout import dropped_levels
from vanilla_transformer.model.scope import Scope


def dense(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def add_norm(x: Tensor, update: Tensor, norm: Any) -> Tensor:
    """`AddNorm` in one pass each way, with a dropout mask that is redrawn and never stored."""
    if x.dim() != 2 or update.shape != x.shape or x.shape[1:] != norm.normalized_shape:
        raise ValueError(f"Expected two [tokens, d_model] tensors, not {x.shape} and {update.shape}.")
    seed = int(torch.randint(2**31, (), device="cpu")) if norm.dropout else 0
    tensors = map(dense, (x, update, norm.weight, norm.bias))
    return _AddNorm.apply(*tensors, norm.eps, (seed, dropped_levels(norm.dropout))).to(x.dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        gain: Tensor,
        bias: Tensor,
        epsilon: float,
        dropout: tuple[int, int],
    ) -> Tensor:
        normalized, factors, out = empty(*x.shape), empty(x.shape[0]), empty(*x.shape)
        arrays = addresses(x, update, gain, bias, normalized, factors, out)
        launch(training_passes.add_norm_forward, tuple(x.shape), dropout, epsilon, arrays)
        ctx.save_for_backward(gain, normalized, factors)
        ctx.dropout = dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, saved = dense(gradient), ctx.saved_tensors
        x_gradient, update_gradient = empty(*gradient.shape), empty(*gradient.shape)
        part_sums = gradient.new_zeros(available_threads(), 2, gradient.shape[1])
        arrays = addresses(gradient, *saved, x_gradient, update_gradient, part_sums)
        launch(training_passes.add_norm_backward, tuple(gradient.shape), ctx.dropout, arrays)
        return x_gradient, update_gradient, *part_sums.sum(dim=0), None, None


def packed_attention(queries: Tensor, keys: Tensor, values: Tensor, scope: Scope) -> Tensor:
    """Attention within each sentence of packed rows, all [tokens, heads, d_head]."""
    return _Attention.apply(dense(queries), dense(keys), dense(values), scope).to(queries.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope) -> Tensor:
        out = empty(*queries.shape[:2], values.shape[2])
        _launch_attention((queries, keys, values), scope, out, (0, 0, 0))
        ctx.save_for_backward(queries, keys, values)
        ctx.scope = scope
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [empty(*tensor.shape) for tensor in inputs]
        _launch_attention(inputs, ctx.scope, dense(gradient), addresses(*gradients))
        return *gradients, None


def _launch_attention(
    inputs: tuple[Tensor, ...], scope: Scope, out: Tensor, gradients: tuple[int, ...]
) -> None:
    query_starts, key_starts = scope.queries.starts, scope.keys.starts
    assert query_starts is not None and key_starts is not None
    if len(query_starts) != len(key_starts):
        raise ValueError(f"There are {scope.keys.batch} sources but {scope.queries.batch} targets.")
    heads, d_k, d_v = *inputs[0].shape[1:], inputs[2].shape[2]
    size = scratch_size(scope.queries.length, scope.keys.length, max(d_k, d_v))
    scratch = out.new_empty(available_threads(), size)
    batch = (scope.queries.batch, int(scope.causal), *addresses(query_starts, key_starts, scratch), size)
    launch(attention, batch, (heads, d_k, d_v), addresses(*inputs), *addresses(out), gradients)


def loss_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient in the place of the logits."""
    logits, labels, losses = (
        dense(logits),
        labels.long().contiguous(),
        logits.new_empty(len(logits), dtype=torch.float32),
    )
    if ((labels < 0) | (labels >= logits.shape[1])).any():
        raise IndexError(f"A label lies outside the vocabulary of {logits.shape[1]} tokens.")
    launch(
        training_passes.smoothed_loss,
        tuple(logits.shape),
        float(smoothing),
        addresses(logits, labels, losses),
    )
    return losses.sum(), logits
