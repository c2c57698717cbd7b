"""The rate of the `train` command from start to finish, as a share of its model's rate in bare steps.

    python scripts/benchmark_whole_run.py runs/hsb-de sorbian/train hsb de --validation sorbian/valid

The command's time includes starting Python, preparing, Muon, validating and saving. The bare steps are those
of benchmark_training.py, with the run's vocabulary and precision. Other options go to the command.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmark_training import deal, encode_pairs, plain_loop
from common import machine, print_row

from vanilla_transformer import read_corpus
from vanilla_transformer.backends.stand_ins.memory import keeping_freed_memory
from vanilla_transformer.checkpoints.loading import load_checkpoint

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("output", "corpus", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--max-minutes", default="10")
    options, others = parser.parse_known_args()
    command = [sys.executable, "-m", "vanilla_transformer", "train", options.corpus, *others]
    for name in ("output", "source", "target", "max_minutes"):
        command += [f"--{name.replace('_', '-')}", getattr(options, name)]
    start = time.perf_counter()
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - start

    summary = json.loads(Path(options.output, "training_summary.json").read_text("utf-8"))
    model, tokenizer = load_checkpoint(options.output)
    pairs = encode_pairs(read_corpus(options.corpus, options.source, options.target), tokenizer)
    with keeping_freed_memory():
        rounds = deal(pairs, ROUNDS, 6 if model.config.d_model <= 128 else 1, sort=True)
        step_rate = statistics.median(
            map(plain_loop(model.train(), summary["plan"]["precision"], rounds), range(ROUNDS))
        )
    whole_rate = summary["epochs"] * summary["target_tokens"] / seconds
    print(machine())
    print_row(
        ["Seconds", "Steps", "Whole run", "Bare steps", "Share", "Validation's share", "Its BLEU"],
        header=True,
    )
    shares = whole_rate / step_rate, summary["seconds"]["validation"] / seconds, summary["scores"]["bleu"]
    print_row([seconds, summary["steps"], whole_rate, step_rate, *(f"{value:.2f}" for value in shares)])


if __name__ == "__main__":
    main()
