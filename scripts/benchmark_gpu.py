"""Checks a CUDA GPU's results against the CPU's, then times it beside MarianMTModel of the same size.

    python scripts/benchmark_gpu.py news/newstest2014

Rates are target tokens a second, in bf16, with 37,000 words and the corpus's sentence lengths. Weights are
seeded, so a batch's translations are forced to its references' mean length. Marian is timed in several
settings, and its fastest counts. The exit status is 1 if a check or one of our engines fails.
`--device cpu --presets tiny --scale 0.02` rehearses the script without a GPU.
"""

import argparse
import functools
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from benchmark_training import Batch, build, encode_pairs, stepper, target_tokens
from common import best, in_turn, machine, median_ratio, print_row
from device_checks import CHECKS
from torch.nn.utils.rnn import pad_sequence

from vanilla_transformer import VanillaTransformerConfig, read_corpus
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.training.plan.recipes import count_parameters
from vanilla_transformer.translation.engine import LiveEngine

VOCABULARY, BEAMS, ROUNDS = 37_000, 4, 3
STEP_TOKENS = {"tiny": 4096, "base": 25_000, "big": 25_000}
STEPS_IN_ROUND = 4
Engine = Callable[[Batch], Any]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.scale = options.device, options.scale
        self.on_gpu = torch.device(self.device).type == "cuda"
        self.precision, self.dtype = ("bf16", torch.bfloat16) if self.on_gpu else ("fp32", torch.float32)
        self.failures: list[str] = []
        corpus = read_corpus(options.corpus, options.source, options.target).to_dict()
        tokenizer = train_tokenizer(corpus["source"] + corpus["target"], VOCABULARY)
        self.pairs = encode_pairs(corpus, tokenizer)

    def attempt(self, name: str, work: Callable[[], Any]) -> Any:
        """One failure should not cost the rest of the table."""
        try:
            return work() or True
        except Exception:
            traceback.print_exc()
            self.failures.append(name)
            return None

    def seconds(self, work: Callable[[], Any]) -> float:
        start = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def compare(
        self, workload: str, makers: dict[str, Callable[[], Engine]], rounds: list[list[Batch]]
    ) -> float:
        """Prints a row for each engine, and returns our best rate. The last of `rounds` warms up."""
        engines: dict[str, Engine] = {}
        warm_up = {}

        def run(name: str, batches: list[Batch]) -> float:
            return self.seconds(lambda: [engines[name](batch) for batch in batches])

        def start(name: str) -> float:
            engines[name] = makers[name]()
            return run(name, rounds[-1])

        for name in makers:
            if seconds := self.attempt(f"{name} ({workload})", functools.partial(start, name)):
                warm_up[name] = seconds
        timers = {
            name: lambda n, name=name: target_tokens(rounds[n]) / run(name, rounds[n]) for name in warm_up
        }
        rates = in_turn(timers, len(rounds) - 1)
        marian = rates[best(rates, "Marian")]
        for name, own in rates.items():
            ratio = f"{median_ratio(own, marian):.2f}"
            print_row([workload, name, statistics.median(own), ratio, f"{warm_up[name]:.1f}"])
        return max(
            (statistics.median(own) for name, own in rates.items() if name.startswith("ours")), default=0
        )

    def training(self, preset: str) -> float:
        """Returns our useful operations a second."""

        def make(engine: str, compiled: bool = False) -> Engine:
            model = build(engine, preset, VOCABULARY).to(self.device)
            for layer in [*model.model.encoder.layers, *model.model.decoder.layers] * compiled:
                layer.compile(dynamic=True)
            return stepper(model, self.precision)

        makers = {"ours": lambda: make("ours"), "Marian": lambda: make("Marian")}
        if self.on_gpu:
            makers["Marian, compiled layers"] = lambda: make("Marian", compiled=True)
        tokens = max(256, int(STEP_TOKENS[preset] * self.scale))
        steps = max(1, int(STEPS_IN_ROUND * self.scale))
        # Repeating the corpus lets a large batch hold one length on each side, as with millions of pairs.
        pairs = sorted(
            self.pairs * max(1, tokens // 25), key=lambda pair: (len(pair["labels"]), len(pair["input_ids"]))
        )
        batches = random.Random(0).choices(_cut(pairs, tokens), k=(ROUNDS + 1) * steps)
        rounds = [batches[start : start + steps] for start in range(0, len(batches), steps)]
        rate = self.compare(f"training {preset}, {tokens:,} tokens", makers, rounds)
        torch.compiler.reset()
        return (
            6 * count_parameters(VanillaTransformerConfig.from_preset(preset, vocab_size=VOCABULARY)) * rate
        )

    def matrix_rate(self) -> float:
        size = max(64, int(8192 * self.scale))
        matrix = torch.randn(size, size, device=self.device, dtype=self.dtype)
        return 2 * size**3 / min(self.seconds(lambda: matrix @ matrix) for _ in range(10))

    def decoding(self, preset: str, batch_size: int, batches: int) -> None:
        def ours() -> Engine:
            engine = LiveEngine(build("ours", preset, VOCABULARY).to(self.device, self.dtype).eval())
            return lambda batch: engine.search(_sources(batch), _forced(batch), len(batch))

        def marian(compiled: bool = False, **settings: Any) -> Engine:
            model = build("Marian", preset, VOCABULARY).to(self.device, self.dtype).eval()
            if compiled:  # beam search, unlike greedy search, does not compile a static step by itself
                model.forward = torch.compile(model.forward, mode="reduce-overhead")

            def translate(batch: Batch) -> None:
                ids = pad_sequence([torch.tensor(row) for row in _sources(batch)], True, 1).to(self.device)
                model.generate(ids, attention_mask=ids != 1, **_forced(batch), **settings).tolist()

            return translate

        makers = {
            "ours": ours,
            "Marian": marian,
            "CTranslate2": lambda: self.ctranslate2(preset),
        }
        makers["Marian, static cache"] = lambda: marian(cache_implementation="static")
        if self.on_gpu and batch_size == 1:  # in bulk, launches matter little
            makers["Marian, compiled"] = lambda: marian(compiled=True, cache_implementation="static")
        chosen = random.Random(0).sample(self.pairs, min(len(self.pairs), batch_size * batches))
        chosen.sort(key=lambda pair: len(pair["labels"]))
        work = [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]
        # Warmed up on the same shapes: the table reports that cost apart.
        self.compare(f"{preset}, beam {BEAMS}, batches of {batch_size}", makers, [work] * (ROUNDS + 1))

    def ctranslate2(self, preset: str) -> Engine:
        import ctranslate2

        model = build("ours", preset, VOCABULARY).eval()
        model.generation_config.suppress_tokens = None  # exported as a bias, which would slow the peer
        tokens = ["<s>", "<pad>", "</s>", *map(str, range(3, VOCABULARY))]
        with tempfile.TemporaryDirectory() as folder:
            save_ctranslate2(model, folder, tokens)
            precision = "float16" if self.on_gpu else "float32"
            translator = ctranslate2.Translator(
                folder, torch.device(self.device).type, compute_type=precision
            )

        def translate(batch: Batch) -> None:
            length, sources = (
                _forced(batch)["max_new_tokens"],
                [[tokens[i] for i in row] for row in _sources(batch)],
            )
            translator.translate_batch(
                sources, beam_size=BEAMS, min_decoding_length=length, max_decoding_length=length
            )

        return translate


def _cut(pairs: Batch, tokens: int) -> list[Batch]:
    batches: list[Batch] = [[]]
    held = 0
    for pair in pairs:
        if held and held + len(pair["labels"]) > tokens:
            batches.append([])
            held = 0
        batches[-1].append(pair)
        held += len(pair["labels"])
    return batches


def _sources(batch: Batch) -> Sequence[list[int]]:
    return [pair["input_ids"] for pair in batch]


def _forced(batch: Batch) -> dict[str, int]:
    length = round(statistics.mean(len(pair["labels"]) for pair in batch))
    return {"num_beams": BEAMS, "min_new_tokens": length, "max_new_tokens": length}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument(
        "--presets",
        nargs="+",
        choices=list(STEP_TOKENS),
        default=["base", "big", "tiny"],
        help="the first also decodes",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="of every workload's size")
    parser.add_argument("--skip", nargs="*", choices=list(CHECKS), default=[], help="checks to leave out")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here. --help shows how to rehearse on the CPU.")
    bench = Bench(options)
    print(torch.cuda.get_device_name() if bench.on_gpu else "No GPU", "with", machine())
    for name, check in CHECKS.items():
        if name not in options.skip:
            passed = bench.attempt(name, functools.partial(check, options.device))
            print(f"{'passed' if passed else 'FAILED'}: {name}", flush=True)

    print_row(["Workload", "Engine", "Tokens a second", "Over Marian's best", "Warm-up, s"], header=True)
    useful = {
        p: bench.attempt(f"training {p}", functools.partial(bench.training, p)) for p in options.presets
    }
    bulk = max(2, int(256 * options.scale))
    for size, batches in ((bulk, 4), (1, 8)):
        work = functools.partial(
            bench.decoding, options.presets[0], size, max(1, int(batches * options.scale))
        )
        bench.attempt(f"decoding batches of {size}", work)
    peak = bench.matrix_rate()
    shares = ", ".join(f"{preset} {rate / peak:.0%}" for preset, rate in useful.items() if rate)
    print(f"Matrix products run at {peak / 1e12:.3g} TFLOP/s. Training reaches: {shares}.")
    if bench.failures:
        print("Did not run or failed:", "; ".join(bench.failures))
    sys.exit(any(not name.startswith(("Marian", "CTranslate2")) for name in bench.failures))


if __name__ == "__main__":
    main()
