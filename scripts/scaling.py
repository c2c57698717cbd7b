"""Short runs of equal time that compare the default recipe with changes to it, on validation sets only.

    python scripts/scaling.py sorbian/train:sorbian/valid:hsb:de --minutes 4 16 \\
        --changes sampled_outputs=0 encoder_layers=6,decoder_layers=2 vocab_size=4096

A change is fields of the plan or the config, `vocab_size` or `preset`. Each run gets one core, and as many
run at once as there are cores. Finished runs are kept. Bits a byte is the loss in a unit that does not depend
on the vocabulary, and is far less noisy than BLEU.
"""

import argparse
import ast
import json
import math
import multiprocessing
import os
import re
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from common import machine, print_row

from vanilla_transformer import Translator, read_corpus, train
from vanilla_transformer.checkpoints.ownership import SUMMARY
from vanilla_transformer.translation.metrics import score_translations

DEFAULT = "default"
SCORED_PAIRS = 1000


class Run(NamedTuple):
    corpus: str  # TRAINING:VALIDATION:SOURCE:TARGET
    minutes: float
    change: str
    seed: int
    output: Path


def settings_of(change: str) -> dict[str, Any]:
    settings: dict[str, Any] = {} if change == DEFAULT else dict(one.split("=") for one in change.split(","))
    for name, value in settings.items():
        with suppress(ValueError):  # a word stays a word
            settings[name] = ast.literal_eval(value)
    return settings


def train_for(run: Run, output: Path | str, **options: Any) -> None:
    training, validation, source, target = run.corpus.rsplit(":", 3)
    settings = settings_of(run.change)
    options |= {name: settings.pop(name) for name in settings.keys() & {"vocab_size", "preset"}}
    options |= {"source": source, "target": target, "max_minutes": run.minutes, "seed": run.seed}
    train(training, validation=validation, output=output, model_settings=settings, **options)


def measure(run: Run) -> list[object]:
    _, validation, source, target = run.corpus.rsplit(":", 3)
    folder = run.output / re.sub(r"[^\w=,.]+", "-", " ".join(map(str, run[:4])))
    if not (folder / SUMMARY).exists():
        with (
            Path(f"{folder}.log").open("a", encoding="utf-8") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            with tempfile.TemporaryDirectory() as scratch:  # fills the caches, so that all runs start alike
                train_for(run, scratch, max_steps=1, validation_tokens=1)
            train_for(run, folder)
    summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
    pairs = read_corpus(validation, source, target)[:SCORED_PAIRS]
    translator = Translator.from_pretrained(folder)
    translations = translator.translate(pairs["source"], raw=True, report_cut=False)
    scores = score_translations(translations, pairs["target"])
    ids = translator.tokenizer(pairs["source"], text_target=pairs["target"], verbose=False)
    nats = -sum(map(sum, translator.engine.score(ids["input_ids"], ids["labels"])))
    bits = nats / math.log(2) / len("".join(pairs["target"]).encode())
    cells = [f"{source}-{target}", f"{run.minutes:g}", run.change, run.seed, summary["steps"]]
    return [
        *cells,
        f"{summary['epochs']:.2f}",
        f"{bits:.3f}",
        f"{scores['bleu']:.1f}",
        f"{scores['chrf']:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", nargs="+", metavar="TRAINING:VALIDATION:SOURCE:TARGET")
    parser.add_argument("--minutes", nargs="+", type=float, default=[4])
    parser.add_argument("--changes", nargs="+", default=[], metavar="FIELD=VALUE,...")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("runs/scaling"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    changes = [DEFAULT, *options.changes]
    runs = product(options.corpora, options.minutes, changes, options.seeds, [options.output])
    print(machine())
    columns = ["Corpus", "Minutes", "Change", "Seed", "Steps", "Epochs", "Bits a byte", "BLEU", "chrF"]
    print_row(columns, header=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}  # for the workers
    with multiprocessing.get_context("spawn").Pool(options.workers, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, map(Run._make, runs)):
            print_row(row)


if __name__ == "__main__":
    main()
