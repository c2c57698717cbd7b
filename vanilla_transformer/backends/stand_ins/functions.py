"""The training kernels as torch functions. They compute in float32, also under autocast."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vanilla_transformer.backends.stand_ins.dropout import dropped_levels
from vanilla_transformer.backends.stand_ins.launching import addresses, available_threads, launch
from vanilla_transformer.backends.stand_ins.memory import empty, scratch
from vanilla_transformer.model.scope import Scope
from vanilla_transformer.runtime.products.packed import WORD_BYTES
from vanilla_transformer.runtime.simd.emitting import LANES
from vanilla_transformer.runtime.training_kernels import row_passes
from vanilla_transformer.runtime.training_kernels.packed_attention import (
    AttentionAddresses,
    AttentionSettings,
    attention,
    scratch_size,
)

HeadSizes = tuple[int, int, int]  # heads, d_k, d_v


def dense(tensor: Tensor) -> Tensor:
    """The tensor as the kernels read it. It is copied only if it is not in that form already."""
    return tensor if tensor.dtype == torch.float32 and tensor.is_contiguous() else tensor.float().contiguous()


class Passes(Protocol):
    """A function's forward and backward pass. It may note sizes for the second, but holds no activation."""

    def forward(self, *inputs: Any) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and the tensors that `backward` needs."""

    def backward(self, gradient: Tensor, *kept: Tensor) -> Sequence[Tensor | None]:
        """The gradient of each input."""


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Any) -> Tensor:
        out, kept = passes.forward(*inputs)
        ctx.passes = passes
        ctx.save_for_backward(*kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.passes.backward(dense(gradient), *ctx.saved_tensors)


def add_norm(x: Tensor, update: Tensor, gain: Tensor, bias: Tensor, epsilon: float, rate: float) -> Tensor:
    out = Differentiable.apply(AddNormPasses(epsilon, rate), *map(dense, (x, update, gain, bias)))
    return out if out.dtype == x.dtype else out.to(x.dtype)


class AddNormPasses:
    """LayerNorm(x + Dropout(update)) in one pass each way. The dropout mask is redrawn, and never stored."""

    def __init__(self, epsilon: float, rate: float) -> None:
        seed = int(torch.randint(2**31, (), device="cpu")) if rate else 0
        self.epsilon, self.mask = float(epsilon), row_passes.DropoutMask(seed, dropped_levels(rate))

    def forward(self, x: Tensor, update: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor, list[Tensor]]:
        rows, width = x.shape
        normalized, inverse_deviations, out = empty(rows, width), empty(rows), empty(rows, width)
        arrays = row_passes.AddNormAddresses(
            *addresses(x, update, gain, bias, normalized, inverse_deviations, out)
        )
        launch(row_passes.add_norm_forward, rows, width, self.mask, self.epsilon, arrays)
        return out, [gain, normalized, inverse_deviations]

    def backward(self, gradient: Tensor, *kept: Tensor) -> list[Tensor]:
        rows, width = gradient.shape
        gradients = [empty(rows, width), empty(rows, width), empty(width), empty(width)]
        (part_sums,) = scratch(available_threads() * 2 * width * WORD_BYTES)
        arrays = row_passes.AddNormGradientAddresses(*(*addresses(gradient, *kept, *gradients), part_sums))
        launch(row_passes.add_norm_backward, rows, width, self.mask, arrays)
        return gradients


def suits_packed_attention(scope: Scope, queries: Tensor, *memory: Tensor) -> bool:
    """The kernel reads no mask: it hides padding and, if told to, later tokens. So the scope's mask must do
    nothing else, and the rows must be packed as the scope says.
    """
    own, other = scope.queries.cells, scope.keys.cells
    return (
        own is not None
        and other is not None
        and queries.shape[0] == own.shape[0]
        and all(rows.shape[0] == other.shape[0] for rows in memory)
        and _is_causal(scope) is not None
    )


def packed_attention(scope: Scope, sizes: HeadSizes, scale: float, *rows: Tensor) -> Tensor:
    """Attention within each sentence of packed rows. The queries, keys and values are their columns, in
    that order, and may lie side by side in one tensor. The result is [tokens, heads * d_v].
    """
    heads, d_k, d_v = sizes
    if sum(tensor.shape[1] for tensor in rows) != heads * (2 * d_k + d_v):
        raise ValueError(f"These rows are not the queries, keys and values of {heads} heads.")
    if not d_k % LANES and not d_v % LANES:
        return Differentiable.apply(AttentionPasses(scope, sizes, scale), *map(dense, rows))
    # Zeros at the end of each head change no score.
    padded_sizes, pad = (heads, d_k + -d_k % LANES, d_v + -d_v % LANES), torch.nn.functional.pad
    apart = [
        rows[tensor][:, column:][:, : heads * width]
        for (tensor, column), width in zip(_places(rows, sizes), (d_k, d_k, d_v), strict=True)
    ]
    padded = (pad(x.unflatten(1, (heads, -1)), (0, -(x.shape[1] // heads) % LANES)).flatten(1) for x in apart)
    return (
        packed_attention(scope, padded_sizes, scale, *padded).unflatten(1, (heads, -1))[..., :d_v].flatten(1)
    )


def _places(rows: Sequence[Tensor], sizes: HeadSizes) -> list[tuple[int, int]]:
    """Of the queries, the keys and the values: which tensor holds them, and from which column on."""
    (heads, d_k, d_v), places, tensor, column = sizes, [], 0, 0
    for width in (heads * d_k, heads * d_k, heads * d_v):
        if column == rows[tensor].shape[1]:
            tensor, column = tensor + 1, 0
        places.append((tensor, column))
        column += width
        if column > rows[tensor].shape[1]:
            raise ValueError("The queries, the keys and the values must each lie in one tensor.")
    return places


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


class AttentionPasses:
    """`packed_attention`, for heads of whole vectors."""

    def __init__(self, scope: Scope, sizes: HeadSizes, scale: float) -> None:
        self.scope, self.sizes, self.scale = scope, sizes, float(scale)

    def forward(self, *rows: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        (heads, d_k, d_v), scope, self.places = self.sizes, self.scope, _places(rows, self.sizes)
        self.settings = AttentionSettings(
            scope.queries.batch,
            *self.sizes,
            self.scale,
            1 if _is_causal(scope) else 0,
            scratch_size(scope.queries.length, scope.keys.length, max(d_k, d_v)),
            *(rows[tensor].shape[1] for tensor, _ in self.places),
        )
        out = empty(rows[0].shape[0], heads * d_v)
        self._launch(rows, out)
        return out, rows

    def backward(self, gradient: Tensor, *rows: Tensor) -> list[Tensor]:
        gradients = [empty(*tensor.shape) for tensor in rows]
        self._launch(rows, gradient, gradients)
        return gradients

    def _launch(self, rows: Sequence[Tensor], out: Tensor, gradients: Sequence[Tensor] = ()) -> None:
        """The forward pass, into `out`. Given `gradients` to fill, the backward pass from that in `out`."""

        def three_in(tensors: Sequence[Tensor]) -> list[int]:
            starts = addresses(*tensors)
            return [starts[tensor] + WORD_BYTES * column for tensor, column in self.places if starts]

        (room,) = scratch(available_threads() * self.settings.scratch_per_part * WORD_BYTES)
        others = addresses(out, self.scope.queries.starts, self.scope.keys.starts)  # type: ignore[arg-type]
        arrays = AttentionAddresses(*(*three_in(rows), *others, room, *three_in(gradients)))
        launch(attention, self.settings, arrays)


def loss_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient. The gradient overwrites the logits, to save memory."""
    logits, labels, (rows, vocabulary) = dense(logits), labels.long().contiguous(), logits.shape
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise IndexError(f"A label lies outside the vocabulary of {vocabulary} tokens.")
    losses = logits.new_empty(rows)
    arrays = row_passes.LossAddresses(*addresses(logits, labels, losses))
    launch(row_passes.smoothed_loss, rows, vocabulary, float(smoothing), arrays)
    return losses.sum(), logits
