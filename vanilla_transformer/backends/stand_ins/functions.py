"""The training kernels as torch functions. They compute in float32, also under autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vanilla_transformer.backends.stand_ins.dropout import dropped_levels
from vanilla_transformer.backends.stand_ins.launching import addresses, available_threads, launch
from vanilla_transformer.backends.stand_ins.memory import empty
from vanilla_transformer.model.scope import Scope
from vanilla_transformer.runtime.training_kernels import row_passes
from vanilla_transformer.runtime.training_kernels.packed_attention import (
    AttentionAddresses,
    AttentionSettings,
    attention,
    scratch_size,
)


def dense(tensor: Tensor) -> Tensor:
    """The tensor as the kernels read it. It is copied only if it is not in that form already."""
    return tensor.float().contiguous()


def add_norm(x: Tensor, update: Tensor, gain: Tensor, bias: Tensor, epsilon: float, rate: float) -> Tensor:
    """LayerNorm(x + Dropout(update)) in one pass each way. The dropout mask is redrawn, and never stored."""
    seed = int(torch.randint(2**31, (), device="cpu")) if rate else 0
    mask = row_passes.DropoutMask(seed, dropped_levels(rate))
    return _AddNorm.apply(*map(dense, (x, update, gain, bias)), float(epsilon), mask).to(x.dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        gain: Tensor,
        bias: Tensor,
        epsilon: float,
        mask: row_passes.DropoutMask,
    ) -> Tensor:
        rows, width = x.shape
        normalized, inverse_deviations, out = empty(rows, width), empty(rows), empty(rows, width)
        arrays = row_passes.AddNormAddresses(
            *addresses(x, update, gain, bias, normalized, inverse_deviations, out)
        )
        launch(row_passes.add_norm_forward, rows, width, mask, epsilon, arrays)
        ctx.save_for_backward(gain, normalized, inverse_deviations)
        ctx.mask = mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gain, normalized, inverse_deviations = ctx.saved_tensors
        gradient, (rows, width) = dense(gradient), gradient.shape
        x_gradient, update_gradient = empty(rows, width), empty(rows, width)
        part_sums = gradient.new_zeros(available_threads(), 2, width)
        arrays = row_passes.AddNormGradientAddresses(
            *addresses(gradient, gain, normalized, inverse_deviations, x_gradient, update_gradient, part_sums)
        )
        launch(row_passes.add_norm_backward, rows, width, ctx.mask, arrays)
        gain_gradient, bias_gradient = part_sums.sum(dim=0)
        return x_gradient, update_gradient, gain_gradient, bias_gradient, None, None


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scope: Scope, scale: float
) -> Tensor | None:
    """Attention within each sentence of packed rows, all [tokens, heads, d_head].

    The kernel reads no mask: it hides padding and, if told to, later tokens. The result is None if the
    scope's mask does anything else, or if the rows are not packed as the scope says.
    """
    if _is_causal(scope) is None or keys.shape[1:] != queries.shape[1:] or values.dim() != 3:
        return None
    rows = [
        len(layout.cells) for layout in (scope.queries, scope.keys, scope.keys) if layout.cells is not None
    ]
    if rows != [len(queries), len(keys), len(values)]:
        return None
    return _Attention.apply(dense(queries), dense(keys), dense(values), scope, scale).to(queries.dtype)


def _is_causal(scope: Scope) -> bool | None:
    """False if the mask hides just the padding, True if also later tokens, and None for any other mask.

    Finding out reads the whole mask, and all the layers of a stack share one scope. So the answer is kept
    on the scope, where it lasts exactly as long as the mask. `Scope` declares no field for it, as the model
    knows nothing of the kernels.
    """
    if "is_causal" not in vars(scope):
        vars(scope)["is_causal"] = _compare_with_known_masks(scope)
    return vars(scope)["is_causal"]


def _compare_with_known_masks(scope: Scope) -> bool | None:
    keys, mask = scope.keys, scope.mask
    if keys.cells is None or mask is None or keys.batch != scope.queries.batch:
        return None
    real = keys.to_grid(torch.ones_like(keys.cells, dtype=torch.bool))[:, None, None, :]
    if (mask == real).all():
        return False
    earlier = torch.ones(keys.length, keys.length, dtype=torch.bool, device=mask.device).tril()
    return True if scope.queries is keys and (mask == real & earlier).all() else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope, scale: float
    ) -> Tensor:
        out = empty(*queries.shape[:2], values.shape[2])
        _launch_attention((queries, keys, values), scope, scale, out)
        ctx.save_for_backward(queries, keys, values)
        ctx.scope, ctx.scale = scope, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [empty(*tensor.shape) for tensor in inputs]
        _launch_attention(inputs, ctx.scope, ctx.scale, dense(gradient), gradients)
        return *gradients, None, None


def _launch_attention(
    inputs: Sequence[Tensor], scope: Scope, scale: float, out: Tensor, gradients: Sequence[Tensor] = ()
) -> None:
    """The forward pass, into `out`. Or, given `gradients` to fill, the backward pass from that in `out`."""
    queries, keys, values = inputs
    (_, heads, d_k), d_v = queries.shape, values.shape[2]
    query_starts, key_starts = scope.queries.starts, scope.keys.starts
    assert query_starts is not None and key_starts is not None
    sentences, causal = scope.queries.batch, 1 if _is_causal(scope) else 0
    scratch_per_part = scratch_size(scope.queries.length, scope.keys.length, max(d_k, d_v))
    scratch = out.new_empty(available_threads(), scratch_per_part)
    settings = AttentionSettings(sentences, heads, d_k, d_v, float(scale), causal, scratch_per_part)
    arrays = AttentionAddresses(
        *addresses(queries, keys, values, out, query_starts, key_starts, scratch, *gradients)
    )
    launch(attention, settings, arrays)


def loss_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient. The gradient overwrites the logits, to save memory."""
    logits, labels, (rows, vocabulary) = dense(logits), labels.long().contiguous(), logits.shape
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise IndexError(f"A label lies outside the vocabulary of {vocabulary} tokens.")
    losses = logits.new_empty(rows)
    arrays = row_passes.LossAddresses(*addresses(logits, labels, losses))
    launch(row_passes.smoothed_loss, rows, vocabulary, float(smoothing), arrays)
    return losses.sum(), logits
