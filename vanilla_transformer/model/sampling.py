"""Drawing each token by its probability, in the place of a search. The paper does not sample."""

import random
import sys
from typing import Any, NamedTuple


class Sampling(NamedTuple):
    """As in transformers, and applied in this order."""

    temperature: float = 1.0  # divides the logits
    top_k: int = 0  # keep this many of the likeliest tokens; 0 keeps all
    top_p: float = 1.0  # of those, keep the fewest that hold this share of the probability


def new_seeds(count: int) -> list[int]:
    """One for each translation. They follow `torch.manual_seed`, but torch is not imported for them."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return [random.getrandbits(32) for _ in range(count)]
    return torch.randint(2**32, (count,), device="cpu").tolist()


def uniform(seed: Any, step: Any) -> Any:
    """A number from 0 to 1, as a hash of both, so that no batch or thread affects it. Also takes arrays."""
    bits = seed
    for addend in (0, step * 0x9E3779B9):
        bits = (bits + addend) % 2**32
        for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            bits = (bits ^ (bits >> shift)) * factor % 2**32
    return (bits >> 8) / 2**24
