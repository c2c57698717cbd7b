"""A loss that scores only a sample of the vocabulary, after Jean et al. (2015).

In a small model, the output layer would otherwise be half of a training step or more.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

UNSEEN_COUNT = 0.01  # of the mean count. A token that is never a label must still be learned to be unlikely.

_chances: ContextVar[Tensor | None] = ContextVar("chances", default=None)


def chances_of_being_drawn(counts: Tensor, size: int) -> Tensor:
    """For a sample of at most about `size` tokens, in which common ones are likelier."""
    weights = (counts + UNSEEN_COUNT * counts.float().mean()).sqrt()
    return (size * weights / weights.sum()).clamp(max=1)


@contextmanager
def sampling_outputs(chances: Tensor | None) -> Iterator[None]:
    """Inside, the fused loss takes its softmax over the batch's labels and tokens drawn by `chances`."""
    token = _chances.set(chances)
    try:
        yield
    finally:
        _chances.reset(token)


def is_sampling() -> bool:
    return _chances.get() is not None


def narrowed(weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output layer's rows for one sample, and the labels as places among them."""
    chances = _chances.get()
    if chances is None or len(chances) != len(weight):
        return weight, bias, labels
    chances = chances.to(weight.device).index_fill(0, labels, 1)
    is_drawn = torch.rand_like(chances) < chances
    rows = is_drawn.nonzero().squeeze(1)
    # A token drawn once in n times stands for n tokens, so the softmax's sum is right on average.
    offsets = -chances[rows].log().to(weight.dtype)
    return (
        weight.index_select(0, rows),
        offsets if bias is None else bias[rows] + offsets,
        (is_drawn.cumsum(dim=0) - 1)[labels],
    )
