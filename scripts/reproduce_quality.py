"""Trains and scores the runs behind every quality figure in the docs.

    python scripts/reproduce_quality.py data --runs sorbian-10 kftt-20

The folder holds kftt/ and sorbian/, each with train, valid and test; tatoeba/cmn.txt; and multi30k/ with
train, val and test2016, and the same lowercased and tokenised in lc-tok/.
Timed runs need the machine to themselves. Finished runs are kept, and so is the one score of their test set.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import machine, print_row
from datasets import Dataset

from vanilla_transformer import Translator, read_corpus, train
from vanilla_transformer.checkpoints.ownership import HISTORY, SUMMARY
from vanilla_transformer.data.preparation import count_overlap, hold_out
from vanilla_transformer.translation.metrics import score_translations


@dataclass
class Experiment:
    training: Dataset
    validation: Dataset | None  # None leaves it to `train`
    test: Dataset | None
    options: dict[str, Any] = field(default_factory=dict)
    languages: tuple[str, str] = ("en", "de")
    tokenize: str | None = None


def multi30k(folder: Path) -> list[Dataset]:
    return [read_corpus(folder / part, "en", "de") for part in ("train", "val", "test2016")]


def timed(folder: str, source: str, target: str, minutes: float, **options: Any) -> Callable:
    """With no option but the time, and those given here."""

    def experiment(paths: argparse.Namespace) -> Experiment:
        root = paths.data / folder
        names = ("train", "val", "test2016") if "multi30k" in folder else ("train", "valid", "test")
        corpora = [read_corpus(root / name, source, target) for name in names]
        given = {name: root / value if name == "monolingual" else value for name, value in options.items()}
        tokenize = "none" if "lc-tok" in folder else None
        return Experiment(
            *corpora, given | {"max_minutes": minutes * paths.slower}, (source, target), tokenize
        )

    return experiment


def subset(paths: argparse.Namespace) -> Experiment:
    training, _, test = multi30k(paths.data / "multi30k")
    return Experiment(training.select(random.Random(0).sample(range(len(training)), 2000)), None, test)


def base(paths: argparse.Namespace) -> Experiment:
    training, validation, _ = multi30k(paths.data / "multi30k")
    options = {
        "preset": "base",
        "max_steps": 80,
        "batch_tokens": 1200,
        "eval_steps": 20,
        "validation_tokens": 2000,
    }
    return Experiment(training, validation, None, options)


def turned(pairs: Dataset) -> Dataset:
    return Dataset.from_dict({"source": pairs["target"], "target": pairs["source"]})


def tatoeba(paths: argparse.Namespace, into_english: bool) -> Experiment:
    """Both directions are tested on the same pairs, neither side of which occurs in training."""
    training, test = hold_out(read_corpus(paths.data / "tatoeba" / "cmn.txt"), 1000, seed=1)
    if count_overlap(training, test) or count_overlap(turned(training), turned(test)):
        sys.exit("cmn.txt has too few sentences that occur only once.")
    if into_english:
        return Experiment(turned(training), None, turned(test), languages=("zh", "en"))
    return Experiment(training, None, test, languages=("en", "zh"))


EXPERIMENTS: dict[str, Callable[[argparse.Namespace], Experiment]] = {
    "kftt-8": timed("kftt", "ja", "en", 8),  # for a GPU
    "kftt-20": timed("kftt", "ja", "en", 20),
    "kftt-120": timed("kftt", "ja", "en", 120),
    "sorbian-10": timed("sorbian", "hsb", "de", 10),
    "sorbian-60": timed("sorbian", "hsb", "de", 60),
    "sorbian-60-monolingual": timed("sorbian", "hsb", "de", 60, monolingual="monolingual.de.xz"),
    "multi30k-5": timed("multi30k", "en", "de", 5),
    "multi30k-tokenised-15": timed("multi30k/lc-tok", "en", "de", 15),
    "subset": subset,
    "en-zh": lambda paths: tatoeba(paths, into_english=False),
    "zh-en": lambda paths: tatoeba(paths, into_english=True),
    "base": base,
}


def score_test_set(experiment: Experiment, folder: Path) -> dict[str, Any]:
    assert experiment.test
    translations = Translator.from_pretrained(folder).translate(experiment.test["source"], raw=True)
    return score_translations(translations, list(experiment.test["target"]), tokenize=experiment.tokenize)


def report(name: str, experiment: Experiment, folder: Path) -> None:
    def read(file: str) -> Any:
        return json.loads((folder / file).read_text(encoding="utf-8"))

    if not (folder / SUMMARY).exists():
        source, target = experiment.languages
        with redirect_stdout(sys.stderr):  # standard output is for the table
            corpora = {"corpus": experiment.training, "validation": experiment.validation}
            train(**corpora, source=source, target=target, output=folder, **experiment.options)
    summary = read(SUMMARY)
    seconds = summary["seconds"]
    beside_steps = sum(seconds.get(work, 0) for work in ("preparation", "validation", "saving"))
    cells = [name, f"{seconds['total'] / 60:.1f}", f"{summary['epochs']:.1f}", summary["ending"]]
    cells += [
        summary["target_tokens"] * summary["epochs"] / seconds["total"],
        f"{beside_steps / seconds['total']:.0%}",
        f"{seconds['validation'] / seconds['total']:.1%}",
    ]
    if experiment.test is None:
        history = [entry for entry in read(HISTORY)["log_history"] if "eval_bleu" in entry]
        course = (f"step {e['step']}: loss {e['eval_loss']:.2f}, BLEU {e['eval_bleu']:.1f}" for e in history)
        print_row([*cells, "", "", "; ".join(course)])
        return
    if not (folder / "test.json").exists():
        (folder / "test.json").write_text(json.dumps(score_test_set(experiment, folder)), encoding="utf-8")
    test = read("test.json")
    notes = test["bleu_signature"].replace("|", "\\|")
    print_row([*cells, f"{test['bleu']:.2f}", f"{test['chrf']:.2f}", notes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--slower", type=float, default=1, help="multiplies every run's minutes")
    parser.add_argument("--runs", nargs="+", choices=list(EXPERIMENTS), default=list(EXPERIMENTS))
    parser.add_argument("--output", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    print(machine())
    columns = [
        "Run",
        "Minutes",
        "Epochs",
        "Ended by",
        "Tokens a second",
        "Outside steps",
        "Validating",
        "BLEU",
        "chrF",
        "Notes",
    ]
    print_row(columns, header=True)
    for name in options.runs:
        report(name, EXPERIMENTS[name](options), options.output / name)


if __name__ == "__main__":
    main()
