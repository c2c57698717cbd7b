"""Cross-entropy with label smoothing (section 5.4)."""

import torch
from torch import Tensor, nn

IGNORED = -100  # the label of a position that does not count


def smoothed_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The summed loss against a target with 1 - smoothing on the label and the rest spread evenly."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # [tokens, vocabulary]
    return nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
