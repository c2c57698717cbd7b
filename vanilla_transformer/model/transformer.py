"""The Transformer of "Attention Is All You Need", Figure 1. Read this file first.

    source -> Encoder -> memory
                           |
    target so far ----> Decoder -> linear -> softmax -> next token

modeling.py joins the two stacks and adds the last linear. Layers work on rows of tokens,
[tokens, d_model], and a `Scope` tells attention which rows belong together.
"""

import math
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import MultiHeadAttention
from .configuration import VanillaTransformerConfig
from .dropout import dropout
from .embedding import LearnedPositions, SinusoidalPositions
from .scope import Layout, Scope
from .shortcuts import training_kernels


class Stack(nn.Module):
    """What the encoder and the decoder have in common: embeddings, then N identical layers (3.1)."""

    def __init__(self, config: VanillaTransformerConfig, vocab_size: int, layers: list[nn.Module]) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(vocab_size, config.d_model)
        self.embed_positions: nn.Module = SinusoidalPositions(config.d_model)
        if config.learned_positions and config.max_position_embeddings:
            self.embed_positions = LearnedPositions(config.max_position_embeddings, config.d_model)
        self.embedding_scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0
        self.dropout = config.dropout
        self.layers = nn.ModuleList(layers)

    def add_positions(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        """Dropout(embedding * sqrt(d_model) + positional encoding) (3.4, 3.5, 5.4)."""
        x = embeddings * self.embedding_scale + positions.to(embeddings)
        return dropout(x, self.dropout, self.training)

    def run_layers(
        self, x: Tensor, layout: Layout, *arguments: Any, states: list[Tensor] | None = None
    ) -> Tensor:
        """Each layer feeds the next, with no further norm at the end. `states` collects their inputs."""
        for layer in self.layers:
            if states is not None:
                states.append(layout.to_grid(x))
                x = layout.to_rows(states[-1])  # so that gradients reach the collected state
            x = layer(x, *arguments)
        return x


class EncoderLayer(GradientCheckpointingLayer):
    """Self-attention, then a feed-forward network (3.1)."""

    def __init__(self, config: VanillaTransformerConfig, index: int) -> None:
        super().__init__()
        self.self_attention = attention_for(config, index)
        self.self_attention_norm = AddNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = AddNorm(config)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        x = self.self_attention_norm(x, self.self_attention(x, x, scope))
        return self.feed_forward_norm(x, self.feed_forward(x))


class DecoderLayer(GradientCheckpointingLayer):
    """Masked self-attention, attention over the encoder's output, then a feed-forward network (3.1)."""

    def __init__(self, config: VanillaTransformerConfig, index: int) -> None:
        super().__init__()
        self.self_attention = attention_for(config, index)
        self.self_attention_norm = AddNorm(config)
        self.cross_attention = attention_for(config, index)
        self.cross_attention_norm = AddNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = AddNorm(config)

    def forward(self, x: Tensor, memory: Tensor, self_scope: Scope, cross_scope: Scope) -> Tensor:
        x = self.self_attention_norm(x, self.self_attention(x, x, self_scope))
        x = self.cross_attention_norm(x, self.cross_attention(x, memory, cross_scope))
        return self.feed_forward_norm(x, self.feed_forward(x))


class FeedForward(nn.Module):
    """max(0, x W_1 + b_1) W_2 + b_2, for each token alone (3.3, equation 2)."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.d_model, config.d_ff)
        self.activation = {"relu": nn.ReLU, "swish": nn.SiLU, "gelu": nn.GELU}[config.activation]()
        self.fc2 = nn.Linear(config.d_ff, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class AddNorm(nn.LayerNorm):
    """LayerNorm(x + Dropout(Sublayer(x))): the norm comes after the sum (3.1, 5.4)."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__(config.d_model)
        self.dropout = config.dropout

    def forward(self, x: Tensor, sublayer_output: Tensor) -> Tensor:  # type: ignore[override]
        if self.training and (kernels := training_kernels(x, sublayer_output)):  # the same, in one pass
            return kernels.add_norm(x, sublayer_output, self)
        return super().forward(x + dropout(sublayer_output, self.dropout, self.training))


def attention_for(config: VanillaTransformerConfig, layer_index: int) -> MultiHeadAttention:
    assert config.d_k and config.d_v  # the config has filled them in
    return MultiHeadAttention(config.d_model, config.num_heads, config.d_k, config.d_v, layer_index)
