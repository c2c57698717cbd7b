"""Dropout (section 5.4), cheap on CPUs."""

import torch
from torch import Tensor

from vanilla_transformer.runtime.sizes import DROPOUT_LEVELS


def cheap_dropout(x: Tensor, rate: float) -> Tensor:
    """torch's CPU dropout draws one number at a time. One 64-bit draw here serves four values."""
    draws = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = dropped_levels(rate)
    return x * (levels >= dropped - DROPOUT_LEVELS // 2) * (DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped))


def dropped_levels(rate: float) -> int:
    return min(round(rate * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
