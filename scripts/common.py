"""What the benchmarks share."""

import platform
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from vanilla_transformer.runtime.products.selecting import processor


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    return f"{name} ({processor().name}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def peak_megabytes() -> float:
    """This process's peak resident memory, on Linux. getrusage would include that of the parent."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def in_turn(engines: dict[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Each engine's rate in each round. Taking turns exposes all of them to the same drift in the machine."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for number in range(rounds):
        for name, engine in engines.items():
            rates[name].append(engine(number))
    return rates


def best(rates: dict[str, list[float]], prefix: str) -> str:
    """The fastest of one engine's settings."""
    return max((name for name in rates if name.startswith(prefix)), key=lambda n: statistics.median(rates[n]))


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def print_row(cells: Iterable[object], header: bool = False) -> None:
    texts = [f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)
    if header:
        print("|" + "---|" * len(texts))
