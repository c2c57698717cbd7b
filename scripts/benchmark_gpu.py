"""Times training and beam search on a CUDA GPU, beside MarianMTModel of the same size.

    python scripts/benchmark_gpu.py news/newstest2014

Rates are target tokens a second, in bf16, with 37,000 words and the corpus's sentence lengths. Weights are
seeded, so a batch's translations are forced to its references' mean length. Every engine has met each shape
before it is timed, and Marian's fastest setting counts. The exit status is 1 if one of our engines fails.
Ours has its GPU kernels on, unless VANILLA_TRANSFORMER_GPU_KERNELS=0.
`--device cpu --workloads tiny bulk one --decoder tiny --scale 0.02` rehearses the script without a GPU.
"""

import argparse
import functools
import os
import random
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from benchmark_training import Batch, build, encode_pairs, target_tokens
from common import best, in_turn, machine, median_ratio, print_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from vanilla_transformer import VanillaTransformerConfig, read_corpus
from vanilla_transformer.backends.gpu import support
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.training.plan.recipes import count_parameters

VOCABULARY, BEAMS, PAD, ROUNDS = 37_000, 4, 1, 3
STEP_TOKENS = {"base": 25_000, "big": 25_000, "tiny": 4096}
STEPS_IN_ROUND, SINGLE_SENTENCES, BULK_BATCHES = 8, 6, (256, 1024)
WARM_UP_ROUNDS = 2  # a CUDA graph is recorded in the second
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Round = Callable[[], None]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.scale, self.decoder = options.device, options.scale, options.decoder
        self.on_gpu = torch.device(self.device).type == "cuda"
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.failures: list[str] = []
        corpus = read_corpus(options.corpus, options.source, options.target).to_dict()
        self.pairs = encode_pairs(corpus, train_tokenizer(corpus["source"] + corpus["target"], VOCABULARY))

    def scaled(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def model(self, engine: str, preset: str) -> Any:
        with torch.device(self.device):
            return build(engine, preset, VOCABULARY)

    def padded(self, batch: Batch, name: str, filler: int) -> Tensor:
        ids = pad_sequence([torch.tensor(pair[name]) for pair in batch], True, filler)
        return ids.pin_memory() if self.on_gpu else ids

    def seconds(self, work: Round, name: str = "") -> float:
        start = time.perf_counter()
        with sdpa_kernel(NOT_CUDNN) if "no cuDNN" in name else nullcontext():
            work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def compare(self, workload: str, makers: dict[str, Callable[[], Round]], tokens: int) -> float:
        """Prints a row for each engine, and returns our best rate."""
        engines, warm_up = {}, {}
        for name, make in makers.items():
            try:
                work = make()
                warm_up[name] = sum(self.seconds(work, name) for _ in range(WARM_UP_ROUNDS))
                engines[name] = lambda _, work=work, name=name: tokens / self.seconds(work, name)
                print(f"Warmed up: {name}, {warm_up[name]:.1f} s", file=sys.stderr, flush=True)
            except Exception:  # one failure should not cost the rest of the table
                traceback.print_exc()
                self.failures.append(f"{name} ({workload})")
        rates = in_turn(engines, ROUNDS)
        marian = rates[best(rates, "Marian")]
        for name, own in rates.items():
            ratio = f"{median_ratio(own, marian):.2f}"
            print_row([workload, name, statistics.median(own), ratio, f"{warm_up[name]:.1f}"])
        torch.compiler.reset()
        return statistics.median(rates[best(rates, "ours")])

    def training_batches(self, tokens: int) -> list[Batch]:
        """Repeating the corpus lets a large batch hold one length on each side, as with millions of pairs."""
        pairs = sorted(
            self.pairs * max(1, tokens // 25), key=lambda pair: (len(pair["labels"]), len(pair["input_ids"]))
        )
        batches, held = [[]], 0
        for pair in pairs:
            if held and held + len(pair["labels"]) > tokens:
                batches.append([])
                held = 0
            batches[-1].append(pair)
            held += len(pair["labels"])
        return random.Random(0).choices(batches, k=self.scaled(STEPS_IN_ROUND))

    def trainer(self, engine: str, preset: str, batches: list[Batch], mode: str | None = None) -> Round:
        model = self.model(engine, preset)
        forward = torch.compile(model, dynamic=True, mode=mode) if mode else model
        if mode:  # Marian's LayerDrop, though it is off, would break the graph at each layer
            model.model.encoder.training = model.model.decoder.training = False
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        tensors = [
            (self.padded(batch, "input_ids", PAD), self.padded(batch, "labels", -100)) for batch in batches
        ]

        def loss_of(source: Tensor, labels: Tensor) -> Tensor:
            if engine == "ours":  # as Trainer calls it
                return forward(
                    source, source != PAD, labels=labels, num_items_in_batch=(labels != -100).sum()
                ).loss
            torch.compiler.cudagraph_mark_step_begin()
            return forward(source, source != PAD, labels=labels, decoder_input_ids=shifted(labels)).loss

        def shifted(labels: Tensor) -> Tensor:
            return torch.nn.functional.pad(labels[:, :-1], (1, 0)).clamp(min=0)

        def train() -> None:
            for on_host in tensors:
                with torch.autocast(self.device, torch.bfloat16, enabled=self.on_gpu):
                    loss = loss_of(*(ids.to(self.device, non_blocking=True) for ids in on_host))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return train

    def training(self, preset: str) -> None:
        tokens = max(256, self.scaled(STEP_TOKENS[preset]))
        batches = self.training_batches(tokens)
        make = functools.partial(self.trainer, preset=preset, batches=batches)
        makers = {
            name: functools.partial(make, name.split(",")[0])
            for name in ("ours", "Marian", "Marian, no cuDNN")
        }
        if self.on_gpu:  # graphs help only where the host is the limit
            mode = "reduce-overhead" if preset == "tiny" else "default"
            makers[f"Marian, compiled ({mode})"] = functools.partial(make, "Marian", mode=mode)
        rate = self.compare(f"training {preset}, {tokens:,} tokens", makers, target_tokens(batches))
        useful = (
            6 * count_parameters(VanillaTransformerConfig.from_preset(preset, vocab_size=VOCABULARY)) * rate
        )
        peak = self.matrix_rate()
        print(f"Training {preset} reaches {useful / peak:.0%} of the {peak / 1e12:.3g} TFLOP/s in a product.")

    def matrix_rate(self) -> float:
        size = max(64, self.scaled(8192))
        matrix = torch.randn(size, size, device=self.device, dtype=self.dtype)
        return (
            10
            * 2
            * size**3
            / min(self.seconds(lambda: [matrix @ matrix for _ in range(10)]) for _ in range(3))
        )

    def translator(
        self, engine: str, pairs: Batch, size: int, is_compiled: bool = False, **settings: Any
    ) -> Round:
        model = self.model(engine, self.decoder).to(self.dtype).eval()
        if is_compiled:  # beam search, unlike greedy search, does not compile a static step by itself
            model.forward = torch.compile(model.forward, dynamic=True)
        batches = [pairs[start : start + size] for start in range(0, len(pairs), size)]
        work = [
            (self.padded(batch, "input_ids", PAD), round(target_tokens([batch]) / len(batch)))
            for batch in batches
        ]

        def translate() -> None:
            for on_host, length in work:
                ids, forced = on_host.to(self.device), {"min_new_tokens": length, "max_new_tokens": length}
                found = model.generate(ids, attention_mask=ids != PAD, num_beams=BEAMS, **forced, **settings)
                assert len(found.tolist()[0]) == 1 + length

        return translate

    def decoding(self, workload: str, count: int, sizes: list[int]) -> None:
        pairs = sorted(
            random.Random(0).sample(self.pairs, self.scaled(count)), key=lambda pair: len(pair["input_ids"])
        )
        settings: dict[str, dict] = {"ours": {}, "Marian, no cuDNN": {}}
        settings["Marian, no cuDNN, static cache"] = {"cache_implementation": "static"}
        if self.on_gpu and sizes == [1]:  # in bulk, launches matter little
            settings["Marian, no cuDNN, compiled"] = {"is_compiled": True}
        makers = {
            f"{name}, {size} at once": functools.partial(
                self.translator, name.split(",")[0], pairs, size, **own
            )
            for name, own in settings.items()
            for size in sizes
        }
        self.compare(f"{self.decoder}, beam {BEAMS}, {workload}", makers, target_tokens([pairs]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    workloads = [*STEP_TOKENS, "bulk", "one"]
    parser.add_argument("corpus")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument(
        "--decoder", choices=list(STEP_TOKENS), default="base", help="the preset that searches"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="of every workload's size")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here. --help shows how to rehearse on the CPU.")
    os.environ.setdefault(support.SWITCH, "1")
    bench = Bench(options)
    print(torch.cuda.get_device_name() if bench.on_gpu else "No GPU", "with", machine())
    print_row(["Workload", "Engine", "Tokens a second", "Over Marian's best", "Warm-up, s"], header=True)
    for workload in options.workloads:
        try:
            if workload == "bulk":
                bench.decoding("in bulk", len(bench.pairs), list(BULK_BATCHES))
            elif workload == "one":
                bench.decoding("one sentence", SINGLE_SENTENCES, [1])
            else:
                bench.training(workload)
        except Exception:
            traceback.print_exc()
            bench.failures.append(f"ours ({workload})")
    if bench.failures:
        print("Did not run:", "; ".join(bench.failures))
    sys.exit(any(name.startswith("ours") for name in bench.failures))


if __name__ == "__main__":
    main()
