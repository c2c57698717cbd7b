"""Every way to translate, on one sentence and on 10,000, in fp32 with the checkpoint's settings unless named.

    python scripts/benchmark_interfaces.py runs/en-de multi30k/train

The commands start a process, and they and `evaluate` open the checkpoint. The others have it loaded.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import machine, print_row
from transformers import pipeline

from vanilla_transformer import Translator, evaluate, read_corpus
from vanilla_transformer.checkpoints.loading import load_checkpoint

BATCH = 64  # sentences in a call of generate()
SINGLES = 40
Interface = Callable[[list[str], list[str]], Any]


def interfaces(options: argparse.Namespace, scratch: Path) -> dict[str, Interface]:
    checkpoint, (model, tokenizer) = options.checkpoint, load_checkpoint(options.checkpoint)
    translator = Translator.from_pretrained(checkpoint, device="cpu")
    piped = pipeline("text-translation", model=checkpoint, device="cpu")

    def written(sources: list[str], targets: list[str]) -> Path:
        for language, lines in ((options.source, sources), (options.target, targets)):
            (scratch / f"text.{language}").write_text("\n".join(lines) + "\n", "utf-8")
        return scratch / "text"

    def command(*arguments: Any) -> None:
        subprocess.run(
            [sys.executable, "-m", "vanilla_transformer", *arguments], check=True, capture_output=True
        )

    def generate(sources: list[str], _: list[str], **settings: Any) -> None:
        sources = sorted(sources, key=len)
        for start in range(0, len(sources), BATCH):
            inputs = tokenizer(sources[start : start + BATCH], padding=True, return_tensors="pt")
            output = model.generate(**inputs, **settings)
            tokenizer.batch_decode(getattr(output, "sequences", output), skip_special_tokens=True)

    def translating(**settings: Any) -> Interface:
        return lambda sources, _: translator.translate(sources, report_cut=False, **settings)

    return {
        "`translate` command": lambda *text: command(
            "translate", checkpoint, f"{written(*text)}.{options.source}"
        ),
        "`Translator`": translating(),
        "`Translator`, greedy": translating(num_beams=1),
        "`Translator`, sampling": translating(num_beams=1, do_sample=True),
        "`Translator.score`": translator.score,
        "pipeline": lambda sources, _: piped(sources),
        "`generate()`": generate,
        "`generate()`, `return_dict_in_generate`": functools.partial(generate, return_dict_in_generate=True),
        "the same with `output_scores`": functools.partial(
            generate, return_dict_in_generate=True, output_scores=True
        ),
        "`generate()`, greedy": functools.partial(generate, num_beams=1),
        "`generate()`, sampling": functools.partial(generate, num_beams=1, do_sample=True),
        "`evaluate`": lambda *text: evaluate(checkpoint, written(*text), options.source, options.target),
        "`evaluate` command": lambda *text: command("evaluate", checkpoint, written(*text)),
    }


def seconds(interface: Interface, sources: list[str], targets: list[str]) -> float:
    start = time.perf_counter()
    interface(sources, targets)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("corpus")
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--sentences", type=int, default=10_000)
    options = parser.parse_args()
    pairs = read_corpus(options.corpus, options.source, options.target)[: options.sentences]
    torch.manual_seed(0)
    print(machine())
    print_row(["Interface", "One sentence, ms", f"{len(pairs['source']):,} sentences, s"], header=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, interface in interfaces(options, Path(scratch)).items():

            def alone(number: int, interface: Interface = interface) -> float:
                return seconds(
                    interface, *(pairs[side][number : number + 1] for side in ("source", "target"))
                )

            count = SINGLES if alone(0) and alone(0) < 0.1 else 3  # the first call warms up
            single = statistics.median(map(alone, range(count)))
            print_row(
                [name, f"{1000 * single:,.1f}", f"{seconds(interface, pairs['source'], pairs['target']):.1f}"]
            )


if __name__ == "__main__":
    main()
