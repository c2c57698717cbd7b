"""Dropout (section 5.4), cheap on CPUs."""

import torch
from torch import Tensor

from .shortcuts import is_traced

LEVELS = 2**16  # 16 random bits decide each value


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Zero each value with probability `rate`, and scale up the rest to keep the mean."""
    if not training or rate == 0:
        return x
    if not x.is_cpu or is_traced():
        return torch.nn.functional.dropout(x, rate)
    # torch's CPU dropout draws one number at a time. One 64-bit draw here serves four values.
    draws = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = dropped_levels(rate)
    return x * (levels >= dropped - LEVELS // 2) * (LEVELS / (LEVELS - dropped))


def dropped_levels(rate: float) -> int:
    return min(round(rate * LEVELS), LEVELS - 1)
