"""What a change to the architecture costs in decoding speed, as a share of the stock model's.

    python scripts/benchmark_changes.py

Weights are seeded, and each sentence has 20 tokens in and out, with a beam of 4. The changes are made to
instances, so that the stock model can take turns with the changed ones.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from common import in_turn, machine, median_ratio, print_row
from torch import Tensor, nn

from vanilla_transformer import VanillaTransformerConfig, VanillaTransformerForConditionalGeneration
from vanilla_transformer.model.transformer import AddNorm, DecoderLayer, EncoderLayer, FeedForward
from vanilla_transformer.translation.engine import Engine

LENGTH = 20
SIZES = {"tiny": (8000, 20, 256), "base": (37000, 2, 16)}  # vocabulary; sentences one at a time, and in bulk


def pre_norm(layer: Any, x: Tensor, *arguments: Any) -> Tensor:
    memory, *scopes = arguments if isinstance(layer, DecoderLayer) else (None, *arguments)
    normed = nn.LayerNorm.forward(layer.self_attention_norm, x)
    x = x + layer.self_attention(normed, normed, scopes[0])
    if memory is not None:
        x = x + layer.cross_attention(nn.LayerNorm.forward(layer.cross_attention_norm, x), memory, scopes[1])
    return x + layer.feed_forward(nn.LayerNorm.forward(layer.feed_forward_norm, x))


def gated(network: Any, x: Tensor) -> Tensor:
    return network.fc2(nn.functional.silu(network.gate(x)) * network.fc1(x))


def rms_norm(norm: Any, x: Tensor, update: Tensor) -> Tensor:
    return nn.functional.rms_norm(x + update, norm.normalized_shape, norm.weight)


CHANGES: dict[str, tuple[Any, Any]] = {
    "stock": ((), None),
    "pre-norm": ((EncoderLayer, DecoderLayer), pre_norm),
    "gated feed-forward": (FeedForward, gated),
    "RMSNorm": (AddNorm, rms_norm),
}


def changed_engine(preset: str, kind: Any, forward: Callable) -> Engine:
    torch.manual_seed(0)
    config = VanillaTransformerConfig.from_preset(preset, vocab_size=SIZES[preset][0])
    model = VanillaTransformerForConditionalGeneration(config).eval()
    for module in [module for module in model.modules() if isinstance(module, kind)]:
        module.forward = functools.partial(forward, module)
        if forward is gated:  # a third matrix of the same size
            module.gate = nn.Linear(config.d_model, config.d_ff).eval()
    return Engine(model)


def rate(engine: Engine, calls: list[list[list[int]]], _: int = 0) -> float:
    start = time.perf_counter()
    for sources in calls:
        engine.search(sources, {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH})
    return LENGTH * sum(map(len, calls)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(machine())
    print_row(["Model", "Change", "Backend", "One at a time", "Share", "In bulk", "Share"], header=True)
    for preset, (vocab_size, singles, bulk) in SIZES.items():
        engines = {name: changed_engine(preset, *change) for name, change in CHANGES.items()}
        sources = torch.randint(3, vocab_size, (bulk, LENGTH)).tolist()
        for engine in engines.values():
            rate(engine, [sources[:1]])  # warm-up
        results = [
            in_turn(
                {name: functools.partial(rate, engine, calls) for name, engine in engines.items()}, rounds
            )
            for calls in ([[source] for source in sources[:singles]], [sources])
        ]
        for name, engine in engines.items():
            cells = [
                (statistics.median(r[name]), f"{median_ratio(r[name], r['stock']):.2f}") for r in results
            ]
            print_row([preset, name, engine.choice.name, *cells[0], *cells[1]])


if __name__ == "__main__":
    main()
