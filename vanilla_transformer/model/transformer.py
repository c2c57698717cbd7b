"""The Transformer of "Attention Is All You Need": Figure 1, from the whole to its parts.

       source                     target so far
         |                              |
    embedding + position       embedding + position
         |                              |
    N encoder layers --memory--> N decoder layers
                                        |
                               linear, softmax -> next token

Layers work on rows of tokens, [tokens, d_model], and a `Scope` tells attention which rows belong together.
What you change here is what trains and translates: see docs/changing.md. The paper gives no starting weights;
ours are drawn afterwards, by `_init_weights` in hf_base.py.
"""

import math
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import MultiHeadAttention
from .configuration import VanillaTransformerConfig
from .embedding import LearnedPositions, SinusoidalPositions
from .hf_base import VanillaTransformerPreTrainedModel
from .hf_stacks import DecoderInterface, EncoderInterface
from .scope import Scope, Side, causal_mask


class Transformer(VanillaTransformerPreTrainedModel):
    """An encoder and a decoder (3.1). modeling.py puts `OutputLayer` on top, and takes the loss."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def run_stacks(self, source: dict[str, Any], target: dict[str, Any], encoded: Any) -> tuple[Any, Any]:
        """The encoder turns the source into the memory, and the decoder reads that and the target so far.

        `source` and `target` hold token ids and masks under Hugging Face's names. Calling a stack runs its
        `encode` or `decode`, below.
        """
        if encoded is None:  # a search encodes once, and decodes at every step
            encoded = self.encoder(**source)
        memory = encoded.last_hidden_state
        return encoded, self.decoder(**target, encoder_hidden_states=memory)


class OutputLayer(nn.Linear):
    """The last linear: a score for each token of the vocabulary. Its matrix is the embeddings' (3.4).

    The softmax that follows is taken where it is needed, in loss.py and in steps.py.
    """

    def __init__(self, config: VanillaTransformerConfig) -> None:
        super().__init__(config.d_model, config.output_vocab_size, bias=config.output_bias)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)  # [tokens, vocabulary]


class Stack(nn.Module):
    """What the encoder and the decoder have in common: embeddings, then N identical layers (3.1)."""

    def __init__(self, config: VanillaTransformerConfig, vocab_size: int, layers: list[nn.Module]) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(vocab_size, config.d_model)
        self.embed_positions: nn.Module = SinusoidalPositions(config.d_model)
        if config.position_limit:
            self.embed_positions = LearnedPositions(config.position_limit, config.d_model)
        self.embedding_scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(layers)

    def embed(self, side: Side) -> Tensor:
        embeddings = self.embed_tokens(side.ids) if side.embeddings is None else side.embeddings
        encodings = self.embed_positions(side.positions).to(side.positions.device)  # [length, d_model]
        return self.add_positions(side.layout.to_rows(embeddings), encodings[side.position_of_row])

    def add_positions(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        """Dropout(embedding * sqrt(d_model) + positional encoding) (3.4, 3.5, 5.4)."""
        x = embeddings * self.embedding_scale + positions.to(embeddings)
        return self.dropout(x)

    def run_layers(self, x: Tensor, side: Side, *arguments: Any) -> Tensor:
        """Each layer feeds the next, with no further norm at the end."""
        for layer in self.layers:
            x = layer(side.note_state(x), *arguments)
        return x


class Encoder(Stack, EncoderInterface):
    """The left half of Figure 1."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        layers: list[nn.Module] = [EncoderLayer(config, index) for index in range(config.encoder_layers)]
        super().__init__(config, config.vocab_size, layers)

    def encode(self, source: Side) -> Tensor:
        """The memory: a vector for each source token, which has seen the whole sentence."""
        scope = source.attending_to(source, source.visible)
        return self.run_layers(self.embed(source), source, scope)


class Decoder(Stack, DecoderInterface):
    """The right half of Figure 1, up to the last linear."""

    def __init__(self, config: VanillaTransformerConfig) -> None:
        layers: list[nn.Module] = [DecoderLayer(config, index) for index in range(config.decoder_layers)]
        super().__init__(config, config.output_vocab_size, layers)

    def decode(self, target: Side, source: Side, memory: Tensor) -> Tensor:
        """A vector for each target token, which has seen the source and the target up to that token."""
        earlier = causal_mask(target.positions, target.key_positions)
        self_scope = target.attending_to(target, target.visible & earlier)
        cross_scope = target.attending_to(source, source.visible)
        return self.run_layers(self.embed(target), target, memory, self_scope, cross_scope)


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
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, sublayer_output: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x + self.dropout(sublayer_output))


def attention_for(config: VanillaTransformerConfig, layer_index: int) -> MultiHeadAttention:
    assert config.d_k and config.d_v  # the config has filled them in
    return MultiHeadAttention(config.d_model, config.num_heads, config.d_k, config.d_v, layer_index)
