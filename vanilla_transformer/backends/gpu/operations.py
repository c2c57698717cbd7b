"""The kernels of training and of the encoder, as functions of tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vanilla_transformer.backends.gpu.kernels import spans, token_rows
from vanilla_transformer.backends.gpu.support import multiprocessors
from vanilla_transformer.backends.tracing.architecture import Embedding, Sublayer
from vanilla_transformer.model.loss import IGNORED
from vanilla_transformer.model.scope import Layout

ROW_MULTIPLE = 64  # a batch has spare rows up to this, which is attention's largest tile
VALUES_IN_TILE = 2048
PROGRAMS_THAT_SUM = 4  # on each multiprocessor; each ends by adding to the same few addresses
ATTENTION = {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 1}
WIDE_ATTENTION = {"TILE": 32, "STEP": 32, "num_warps": 4, "num_stages": 1}  # to fit in shared memory


class Rows(NamedTuple):
    """For each packed row of one side, as int32. A span of rows is its first and the one after its last."""

    ids: Any
    positions: Any
    keys_first: Any = None  # that it attends to on its own side
    keys_stop: Any = None
    queries_first: Any = None  # that attend to it on its own side
    queries_stop: Any = None
    other_first: Any = None  # its sentence on the other side
    other_stop: Any = None


class Noise(NamedTuple):
    """What decides one dropout's mask."""

    seeds: Tensor | None = None  # None outside training
    site: int = 0
    rate: float = 0.0


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def with_room(count: int, multiple: int) -> int:
    """The next of a few sizes, which lie at most a quarter apart."""
    return round_up(max(1, count), max(multiple, power_of_two(count) // 8))


def try_a_kernel(device: torch.device) -> None:
    x = torch.ones(1, 16, device=device, dtype=torch.float32)
    relu_backward(x, x.clone(), x[0].clone())


def describe_rows(
    table: Tensor, ids: Tensor, own: Layout, other: Layout, vocabulary: int, is_source: bool
) -> None:
    assert own.cells is not None
    sizes = len(own.cells), table.shape[1], own.length, vocabulary
    spans.describe_rows[(table.shape[1] // ROW_MULTIPLE,)](
        table, ids.contiguous(), own.cells, own.starts, other.starts, *sizes, is_source, ROW_MULTIPLE
    )


def _on_tiles(kernel: Any, x: Tensor, noise: Noise, *arguments: Any, most_programs: int = 2**31) -> None:
    count, width = x.shape
    columns = power_of_two(width)
    rows = max(1, VALUES_IN_TILE // columns)
    kernel[(min(most_programs, -(-count // rows)),)](
        *arguments,
        count,
        *noise,
        noise.rate > 0,
        width,
        rows,
        columns,
        num_warps=4 if columns <= 2048 else 16,
    )


def embed(embedding: Embedding, rows: Rows, dtype: torch.dtype, noise: Noise) -> Tensor:
    out = embedding.tokens.new_empty((len(rows.ids), embedding.tokens.shape[1]), dtype=dtype)
    _on_tiles(token_rows.embed, out, noise, out, *rows[:2], *embedding[:3])
    return out


def embed_backward(gradient: Tensor, sums: Embedding, rows: Rows, noise: Noise) -> None:
    _on_tiles(token_rows.embed_backward, gradient, noise, gradient, *rows[:2], *sums[:3], sums.frozen_id)


def add_norm(x: Tensor, update: Tensor, norm: tuple[Tensor, Tensor], epsilon: float, noise: Noise) -> Tensor:
    out = torch.empty_like(x)
    _on_tiles(token_rows.add_norm, x, noise, out, x, update, *norm, epsilon)
    return out


def add_norm_backward(
    gradient: Tensor, total: Tensor, gain: Tensor, epsilon: float, noise: Noise, sums: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the update, which are one tensor if nothing is dropped."""
    for_x = torch.empty_like(total)
    for_update = torch.empty_like(total) if noise.rate else for_x
    arguments = for_x, for_update, *sums, gradient, total, gain, epsilon
    _on_tiles(token_rows.add_norm_backward, total, noise, *arguments, most_programs=_summers(total.device))
    return for_x, for_update


@functools.cache
def _summers(device: torch.device) -> int:
    return PROGRAMS_THAT_SUM * multiprocessors(device)


def relu_backward(gradient: Tensor, hidden: Tensor, for_bias: Tensor) -> Tensor:
    (count, width), columns = hidden.shape, 256
    rows, across = 2 * VALUES_IN_TILE // columns, -(-width // columns)
    down = min(-(-count // rows), -(-2 * _summers(hidden.device) // across))
    token_rows.relu_backward[across, down](gradient, for_bias, hidden, count, width, rows, columns)
    return gradient


def loss_and_gradient(logits: Tensor, labels: Tensor, smoothing: float, vocabulary: int) -> Tensor:
    """The summed loss. The logits, whose later columns may be padding, become its gradient."""
    losses, width = logits.new_empty(len(logits), dtype=torch.float32), logits.shape[1]
    token_rows.loss_and_gradient[(len(logits),)](
        *(losses, logits, labels.contiguous(), float(smoothing), IGNORED, vocabulary, width),
        min(8192, power_of_two(width)),
        num_warps=16,
        sanitize_overflow=False,
    )
    return losses.sum()


def head_sizes(sublayer: Sublayer, queries: Tensor, keys: Tensor) -> tuple[int, ...]:
    """Queries, keys and values are columns of wider rows. Keys and values are of the same ones."""
    heads, d_k, d_v = sublayer.head_sizes
    return queries.stride(0), keys.stride(0), heads, d_k, d_v, max(16, power_of_two(max(d_k, d_v)))


def _on_heads(kernel: Any, rows: int, sublayer: Sublayer, qkv: tuple, span: tuple, *arguments: Any) -> None:
    sizes = head_sizes(sublayer, *qkv[:2])
    tiling = ATTENTION if sizes[-1] * qkv[0].itemsize <= 128 else WIDE_ATTENTION
    programs = rows // tiling["TILE"] * sublayer.head_sizes[0]
    kernel[(programs,)](*arguments, *qkv, *span, sublayer.scale, *sizes, **tiling)


def attend(sublayer: Sublayer, qkv: tuple, keys_span: tuple) -> tuple[Tensor, Tensor]:
    """The heads' results side by side, and the log of each softmax's sum."""
    (heads, _, d_v), rows = sublayer.head_sizes, len(qkv[0])
    out, log_sums = qkv[0].new_empty(rows, heads * d_v), qkv[0].new_empty((rows, heads), dtype=torch.float32)
    _on_heads(spans.attend, rows, sublayer, qkv, keys_span, out, log_sums)
    return out, log_sums


def attend_backward(
    sublayer: Sublayer,
    gradient: Tensor,
    qkv: tuple,
    results: tuple[Tensor, Tensor],
    both_spans: tuple[tuple, tuple],
    for_qkv: tuple,
    for_biases: tuple,
) -> None:
    """Fills `for_qkv`, which lie as `qkv` do, and adds to `for_biases`."""
    (out, log_sums), baselines = results, torch.empty_like(results[1])
    arguments: tuple = for_qkv[0], for_biases[0], baselines, gradient, out, log_sums
    _on_heads(spans.attend_backward_to_queries, len(qkv[0]), sublayer, qkv, both_spans[0], *arguments)
    arguments = *for_qkv[1:], for_biases[2], baselines, gradient, log_sums
    _on_heads(spans.attend_backward_to_keys, len(qkv[1]), sublayer, qkv, both_spans[1], *arguments)


def multiply_in_float32(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """The product of two matrices of a narrower type, not rounded to it."""
    return torch.mm(a, b, out=out) if a.dtype == out.dtype else torch.mm(a, b, out.dtype, out=out)
