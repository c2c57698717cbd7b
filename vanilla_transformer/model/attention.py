"""Attention (section 3.2)."""

import math

import torch
from torch import Tensor, nn

from .scope import Scope


def scaled_dot_product_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """softmax(Q K^T / sqrt(d_k)) V, and the softmax's weights (section 3.2.1, equation 1)."""
    d_k = queries.shape[-1]
    scores = queries @ keys.transpose(-2, -1) / math.sqrt(d_k)  # [batch, heads, queries, keys]
    if mask is None:
        weights = scores.softmax(dim=-1)
    else:
        # A finite minimum and the product give zeros, not NaN, to a query that may attend to nothing.
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(dim=-1) * mask
    return weights.to(values.dtype) @ values, weights  # [batch, heads, queries, d_v]


class MultiHeadAttention(nn.Module):
    """Concat(head_1, ..., head_h) W^O, where head_i = Attention(Q W_i^Q, K W_i^K, V W_i^V) (3.2.2)."""

    def __init__(self, d_model: int, num_heads: int, d_k: int, d_v: int, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        # Each linear holds the matrices of all heads side by side.
        self.q_proj = nn.Linear(d_model, num_heads * d_k)
        self.k_proj = nn.Linear(d_model, num_heads * d_k)
        self.v_proj = nn.Linear(d_model, num_heads * d_v)
        self.heads = Heads(num_heads)
        self.out_proj = nn.Linear(num_heads * d_v, d_model)

    def forward(self, x: Tensor, memory: Tensor, scope: Scope) -> Tensor:
        """Each row of `x` gathers from the rows of `memory`. In self-attention they are the same rows."""
        queries = self.q_proj(x)  # [tokens, heads * d_k]
        keys, values = scope.cache(self.layer_index, lambda: (self.k_proj(memory), self.v_proj(memory)))
        return self.out_proj(self.heads(queries, keys, values, scope))  # [tokens, d_model]


class Heads(nn.Module):
    """Attends with each head and concatenates the results."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope) -> Tensor:
        queries = scope.queries.split_heads(queries, self.count)  # [batch, heads, length, d_k]
        keys = scope.keys.split_heads(keys, self.count)
        values = scope.keys.split_heads(values, self.count)
        heads, weights = scaled_dot_product_attention(queries, keys, values, scope.mask)
        if scope.maps is not None:
            scope.maps.append(weights)
        return scope.queries.concatenate_heads(heads)
