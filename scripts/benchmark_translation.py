"""Translation speed beside CTranslate2 and MarianMTModel.generate, on the same weights and threads.

    python scripts/benchmark_translation.py --tiny runs/tiny --small runs/small \\
        --sorbian runs/hsb-de sorbian/test --test multi30k/test2016 --news news/newstest2014

Rates are generated tokens a second. Translator and CTranslate2 go from text to text with the same
tokenizer. In a first round CTranslate2 tries each split of the threads and several batch sizes; its
fastest setting then takes turns with ours.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from common import best, in_turn, machine, median_ratio, peak_megabytes, print_row
from tokenizers import Tokenizer

from vanilla_transformer import (
    Translator,
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
    read_corpus,
)
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2, tokens_by_id
from vanilla_transformer.convert.marian import to_marian
from vanilla_transformer.data.tokenizer import train_tokenizer
from vanilla_transformer.translation.metrics import score_translations

FORCED_LENGTH = 28
Translate = Callable[[list[str]], list[str]]

# Each runs in a fresh process, given a folder and a precision.
COLD_STARTS = {
    "ours": """
from vanilla_transformer import Translator
Translator.from_pretrained(folder, precision, "cpu").translate([text], max_new_tokens=28)""",
    "CTranslate2": """
sys.modules["torch"] = sys.modules["transformers"] = None  # only its converters need them
import ctranslate2, tokenizers
tokens = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json").encode(text).tokens
translator = ctranslate2.Translator(folder, compute_type=precision.replace("fp", "float"))
translator.translate_batch([tokens], beam_size=4, max_decoding_length=28)""",
}


@dataclass
class Workload:
    name: str
    checkpoint: Path
    exported: Path
    sources: list[str]
    references: list[str] | None  # None for seeded weights, which write FORCED_LENGTH tokens
    singles: int  # how many of the sources are timed one at a time
    outputs: dict[Translate, list[str]] = field(default_factory=dict)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.checkpoint / "tokenizer.json"))

    @property
    def lengths(self) -> dict[str, int]:
        return {} if self.references else {"min_new_tokens": FORCED_LENGTH, "max_new_tokens": FORCED_LENGTH}

    def rate(self, translate: Translate, bulk: bool) -> float:
        start = time.perf_counter()
        if bulk:
            outputs = translate(self.sources)
        else:
            outputs = [translate([source])[0] for source in self.sources[: self.singles]]
        seconds, self.outputs[translate] = time.perf_counter() - start, outputs
        if self.references is None:
            return FORCED_LENGTH * len(outputs) / seconds
        return sum(map(len, self.tokenizer.encode_batch(outputs))) / seconds

    def bleu(self, translate: Translate) -> str:
        """Of the translations that were timed last."""
        return f"{score_translations(self.outputs[translate], self.references or [])['bleu']:.2f}"


def with_ctranslate2(
    work: Workload, translator: Any, beams: int, batch_size: int, texts: list[str]
) -> list[str]:
    sources = [encoding.tokens for encoding in work.tokenizer.encode_batch(texts)]
    results = translator.translate_batch(  # it sorts by length itself
        sources,
        max_batch_size=batch_size,
        beam_size=beams,
        length_penalty=0.6,
        min_decoding_length=work.lengths.get("min_new_tokens", 1),
        max_decoding_length=work.lengths.get("max_new_tokens", max(map(len, sources)) + 50),
    )
    ids = [list(map(work.tokenizer.token_to_id, result.hypotheses[0])) for result in results]
    return work.tokenizer.decode_batch(ids)


def against_ctranslate2(
    work: Workload, precision: str, batches: list[str], rounds: int
) -> list[tuple[bool, float]]:
    """Each row's ratio, after whether it is in bulk."""
    threads, compute_type = torch.get_num_threads(), precision.replace("fp", "float")
    ours = Translator.from_pretrained(work.checkpoint, precision, "cpu")
    peers = {
        (inter, intra): ctranslate2.Translator(
            str(work.exported), compute_type=compute_type, inter_threads=inter, intra_threads=intra
        )
        for inter, intra in {(1, threads), (threads, 1)}
    }
    torch.set_num_threads(threads)  # making an engine has set OpenMP's count, which ours follows
    ratios = []
    for bulk, beams in itertools.product([batch == "bulk" for batch in batches], (1, 4)):
        sizes = (
            [size for size in (16, 32, 64, 128) if 16 * size >= len(work.sources) >= size] if bulk else [1]
        )
        engines: dict[str, Translate] = {
            f"{inter} x {intra}, {size}": functools.partial(with_ctranslate2, work, peer, beams, size)
            for (inter, intra), peer in peers.items()
            for size in sizes
        }
        translate = functools.partial(
            ours.translate, num_beams=beams, raw=True, report_cut=False, **work.lengths
        )
        for engine in (translate, *engines.values()):
            engine(work.sources[-1:])  # warm-up
        setting = best({name: [work.rate(engine, bulk)] for name, engine in engines.items()}, "")
        pair = {"ours": translate, "peer": engines[setting]}
        rates = in_turn({name: lambda _, e=e, b=bulk: work.rate(e, b) for name, e in pair.items()}, rounds)
        assert torch.get_num_threads() == threads
        ratios.append((bulk, median_ratio(rates["ours"], rates["peer"])))
        bleu = " / ".join(map(work.bleu, pair.values())) if bulk and work.references else ""
        medians = map(statistics.median, rates.values())
        mode = "bulk" if bulk else "1"
        print_row([work.name, precision, mode, beams, *medians, f"{ratios[-1][1]:.2f}", setting, bleu])
    work.outputs.clear()  # lets go of the engines
    return ratios


def against_marian(work: Workload, rounds: int) -> None:
    """Beam 4 with stock options, on sorted batches of ids."""
    model, tokenizer = load_checkpoint(work.checkpoint)
    models = {"ours": model, "Marian": to_marian(model)}
    models["Marian"].generation_config.max_length = None  # or it warns of two limits on each call
    for size, count in ((1, max(2, work.singles // 4)), (32, min(128, len(work.sources) // 2))):
        texts = sorted(work.sources[:count], key=lambda text: len(work.tokenizer.encode(text)))
        batches = [
            tokenizer(texts[start : start + size], padding=True, return_tensors="pt")
            for start in range(0, count, size)
        ]

        def rate(engine: Any, batches: list = batches) -> float:
            start, tokens = time.perf_counter(), 0
            for batch in batches:
                lengths = work.lengths or {"max_new_tokens": batch["input_ids"].shape[1] + 50}
                output = engine.generate(**batch, num_beams=4, length_penalty=0.6, **lengths)
                tokens += int((output[:, 1:] != tokenizer.pad_token_id).sum())
            return tokens / (time.perf_counter() - start)

        rates = in_turn({name: lambda _, m=m: rate(m) for name, m in models.items()}, rounds)
        ratio = median_ratio(rates["ours"], rates["Marian"])
        print_row([work.name, size, *map(statistics.median, rates.values()), f"{ratio:.2f}"])


def cold_start(work: Workload, engine: str, precision: str) -> tuple[float, float]:
    """Seconds from starting Python to the first translation, and the peak resident megabytes."""
    program = f"import sys\nfolder, precision, text = sys.argv[1:]{COLD_STARTS[engine]}\n"
    program += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    folder = work.checkpoint if engine == "ours" else work.exported
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", program, folder, precision, work.sources[0]])
    return time.perf_counter() - start, json.loads(kilobytes) / 1024


def starting_up(work: Workload, precision: str, rounds: int) -> None:
    for engine in COLD_STARTS:
        cold_start(work, engine, precision)  # fills our cache, and the system's cache of files
    starts = [[cold_start(work, engine, precision) for engine in COLD_STARTS] for _ in range(3 * rounds)]
    cells = []
    for measure, digits in ((0, 2), (1, 0)):
        ours, theirs = ([pair[engine][measure] for pair in starts] for engine in (0, 1))
        cells += [f"{statistics.median(values):.{digits}f}" for values in (ours, theirs)]
        cells.append(f"{median_ratio(ours, theirs):.2f}")
    print_row([work.name, precision, *cells])


def growth(work: Workload, length: int) -> tuple[float, float]:
    """Milliseconds, and megabytes beyond the loaded model, for one sentence of `length` tokens in and out."""
    translator = Translator.from_pretrained(work.checkpoint, device="cpu")
    ids = [token for source in work.sources for token in work.tokenizer.encode(source).ids[:-1]]
    text = work.tokenizer.decode(ids[: length - 1])
    translator.translate(work.sources[:1])
    before, seconds = peak_megabytes(), []
    for _ in range(3):
        start = time.perf_counter()
        translator.translate([text], raw=True, min_new_tokens=length, max_new_tokens=length)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds), peak_megabytes() - before


def workloads(options: argparse.Namespace, scratch: Path) -> list[Workload]:
    test, news = (read_corpus(path, options.source, options.target) for path in (options.test, options.news))
    texts = [text for corpus in (test, news) for side in ("source", "target") for text in corpus[side]]
    news = news.select(random.Random(0).sample(range(len(news)), min(256, len(news))))
    if "base" in options.workloads:
        torch.manual_seed(0)
        VanillaTransformerForConditionalGeneration(VanillaTransformerConfig()).save_pretrained(
            scratch / "base"
        )
        tokenizer = train_tokenizer(texts, 37000)
        tokenizer.add_tokens([f"<filler {index}>" for index in range(37000 - len(tokenizer))])
        tokenizer.save_pretrained(scratch / "base")
    known = {
        "tiny": (options.tiny, test["source"], list(test["target"]), 100),
        "small": (options.small, test["source"], list(test["target"]), 40),
        "base": (scratch / "base", news["source"][:64], None, 4),
        "long": (options.tiny, news["source"], list(news["target"]), 30),
    }
    if "sorbian" in options.workloads:
        sorbian = read_corpus(options.sorbian[1], "hsb", "de")[:500]
        known["sorbian"] = (Path(options.sorbian[0]), sorbian["source"], sorbian["target"], 50)
    chosen = []
    for name in options.workloads:
        checkpoint, sources, references, singles = known[name]
        model, tokenizer = load_checkpoint(checkpoint)
        model.generation_config.suppress_tokens = None  # exported as a bias, which would slow the peer
        exported = scratch / f"{name} for CTranslate2"
        save_ctranslate2(model, exported, *tokens_by_id(model, tokenizer))
        tokenizer.backend_tokenizer.save(str(exported / "tokenizer.json"))
        chosen.append(Workload(name, checkpoint, exported, list(sources), references, singles))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", type=Path, required=True, help="a trained checkpoint")
    parser.add_argument("--small", type=Path, help="a trained checkpoint")
    parser.add_argument("--sorbian", nargs=2, help="a trained Upper Sorbian-German checkpoint, and a corpus")
    parser.add_argument("--test", required=True, help="a corpus that they can translate")
    parser.add_argument("--news", required=True, help="a corpus of long sentences")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--workloads", nargs="+", default=["tiny", "small", "base", "long", "sorbian"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--batches", nargs="+", default=["1", "bulk"])
    parser.add_argument("--tables", nargs="+", default=["ctranslate2", "marian", "start", "length"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = workloads(options, Path(scratch))
        cases = list(itertools.product(chosen, options.precisions))
        print(f"{machine()}, CTranslate2 {ctranslate2.__version__}\n")
        if "ctranslate2" in options.tables:
            columns = ["Workload", "Precision", "Batch", "Beams", "Ours", "CTranslate2", "Ratio"]
            print_row([*columns, "Its workers x threads, batch", "BLEU, ours / its"], header=True)
            ratios = [
                ratio
                for case in cases
                for ratio in against_ctranslate2(*case, options.batches, options.rounds)
            ]
            for name, wanted in {"In bulk": True, "One at a time": False}.items():
                if own := [ratio for bulk, ratio in ratios if bulk == wanted]:
                    mean = statistics.geometric_mean(own)
                    print(f"\n{name}: geometric mean {mean:.2f}, worst {min(own):.2f}\n")
        if "marian" in options.tables:
            print_row(["Workload", "Batch", "Our generate()", "Marian's", "Ratio"], header=True)
            for work in chosen:
                against_marian(work, options.rounds)
            print()
        if "start" in options.tables:
            columns = ["Ours, s", "CTranslate2, s", "Ratio", "Ours, MB", "CTranslate2, MB", "Ratio"]
            print_row(["Model", "Precision", *columns], header=True)
            for work, precision in cases:
                if work.name in ("tiny", "base"):
                    starting_up(work, precision, options.rounds)
        if "length" in options.tables:
            print()
            print_row([f"Tokens ({chosen[0].name}, beam 4)", "ms", "Added MB"], header=True)
            for length in (20, 200, 2000):
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    print_row([length, *process.apply(growth, (chosen[0], length))])


if __name__ == "__main__":
    main()
