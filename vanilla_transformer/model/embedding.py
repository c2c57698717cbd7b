"""Positional encoding (section 3.5)."""

import torch
from torch import Tensor, nn


def sinusoids(positions: Tensor, d_model: int) -> Tensor:
    """PE[pos, 2i] = sin(pos / 10000^(2i / d_model)), and PE[pos, 2i + 1] is the cosine."""
    # In float32 the angles of late positions lose digits. Apple's GPUs have no float64.
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64
    two_i = torch.arange(0, d_model, 2, dtype=dtype, device=positions.device)
    angles = positions[:, None].to(dtype) / 10000 ** (two_i / d_model)  # [positions, d_model / 2]
    interleaved = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
    return interleaved[:, :d_model].float()  # [positions, d_model]


def sinusoidal_table(length: int, d_model: int) -> Tensor:
    """The encodings of positions 0 to length - 1, [length, d_model]."""
    return sinusoids(torch.arange(length), d_model)


class SinusoidalPositions(nn.Module):
    """Computed on each call: with no stored table there is no length limit, and nothing to load or round."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.d_model = d_model

    def forward(self, positions: Tensor) -> Tensor:
        return sinusoids(positions, self.d_model)


class LearnedPositions(nn.Embedding):
    """The alternative of Table 3, row E."""

    def forward(self, positions: Tensor) -> Tensor:
        # Reading them means waiting for a GPU. In a training step they count from 0, so their number tells.
        may_not_fit = positions.is_cpu or not self.training or positions.shape[-1] > self.num_embeddings
        if may_not_fit and not torch.compiler.is_compiling() and (positions >= self.num_embeddings).any():
            raise ValueError(
                f"A sequence of {int(positions.max()) + 1} tokens is longer than this model's learned "
                f"positions (max_position_embeddings={self.num_embeddings}): shorten it."
            )
        return super().forward(positions)
