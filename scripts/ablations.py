"""Table 3 of the paper in miniature: change one thing at a time, train each variant, print the table.

    python scripts/ablations.py data/train --source en --target de --rows heads positions

Each variant changes the chosen preset in about the proportion in which the paper changes base. All take the
same number of steps, and are scored on validation data with beam 4, as in the paper. Finished runs are kept
and reused, so the same command goes on after an interruption, and more rows or seeds can be added later.
"""

import argparse
import json
import math
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import xxhash

from vanilla_transformer import (
    UserError,
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
)
from vanilla_transformer.checkpoints.ownership import SUMMARY
from vanilla_transformer.data.corpus import read_corpus
from vanilla_transformer.data.preparation import fingerprint
from vanilla_transformer.model.configuration import PRESETS
from vanilla_transformer.training.plan.recipes import RECIPES
from vanilla_transformer.training.results.verdict import failure
from vanilla_transformer.training.run import train

Settings = dict[str, Any]

# Our names for the variants, and the paper's letter for each.
ROWS = {
    "heads": "A",
    "d_k": "B",
    "layers": "C",
    "d_model": "C",
    "d_ff": "C",
    "dropout": "D",
    "smoothing": "D",
    "positions": "E",
}


def variants(row: str, base: VanillaTransformerConfig) -> list[Settings]:
    heads, depth = base.num_heads, base.encoder_layers
    changes: dict[str, list[Settings]] = {
        "heads": [{"num_heads": count} for count in (1, heads // 2, heads * 2, heads * 4)],
        "d_k": [{"d_k": base.d_model // heads // divisor} for divisor in (4, 2)],
        "layers": [
            dict.fromkeys(("encoder_layers", "decoder_layers"), round(depth * thirds / 3))
            for thirds in (1, 2, 4)
        ],
        "d_model": [{"d_model": size} for size in (base.d_model // 2, base.d_model * 2)],
        "d_ff": [{"d_ff": size} for size in (base.d_ff // 2, base.d_ff * 2)],
        "dropout": [{"dropout": rate} for rate in (0.0, 0.2)],
        "smoothing": [{"label_smoothing": share} for share in (0.0, 0.2)],
        "positions": [{"learned_positions": True}],
    }
    return changes[row]


def train_once(options: argparse.Namespace, corpora: list[Any], settings: Settings, seed: int) -> Settings:
    """One run's validation scores and size. Its folder is named after all that could change them."""
    arguments = {
        "preset": options.preset,
        "recipe": options.recipe,
        "max_steps": options.steps,
        "model_settings": settings,
        "seed": seed,
        "eval_strategy": "no",  # only at the end, so that no variant stops early
        "generation_num_beams": 4,
    }
    identity = json.dumps([arguments, *map(fingerprint, corpora)], sort_keys=True)
    folder = options.output / xxhash.xxh3_64_hexdigest(identity.encode())
    if not (folder / SUMMARY).exists():
        with redirect_stdout(sys.stderr):  # standard output is for the table
            print(f"\n{describe(settings)}, seed {seed}")
            train(corpora[0], validation=corpora[1:], output=folder, **arguments)
    summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
    if failure(summary):
        raise UserError(f"The run in {folder} failed ({describe(settings)}): leave its row out.")
    model = VanillaTransformerForConditionalGeneration(VanillaTransformerConfig.from_pretrained(folder))
    return summary["scores"] | {"parameters": model.num_parameters()}


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def mean_and_spread(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"


def table_line(letter: str, name: str, runs: list[Settings]) -> str:
    bleu = [run["bleu"] for run in runs]
    cells = [
        letter,
        name,
        mean_and_spread([math.exp(run["loss"]) for run in runs]),
        mean_and_spread(bleu),
        ", ".join(f"{score:.2f}" for score in bleu),
        f"{runs[0]['parameters']:,}",
    ]
    return f"| {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("corpus", help="anything that `vanilla-transformer train` reads")
    add("--source")
    add("--target")
    add("--validation", help="default: pairs held out from the corpus, the same for every run")
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS), help="default: all")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="default: 1 2 3")
    add("--steps", type=int, default=1000, help="of each run (default: 1000)")
    add("--preset", choices=list(PRESETS), default="tiny", help="the model that is varied (default: tiny)")
    add("--recipe", choices=RECIPES, default="default")
    add("--output", type=Path, default=Path("runs/ablations"), help="default: runs/ablations")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    seeds = sorted(set(options.seeds))
    corpora = [
        read_corpus(path, options.source, options.target)
        for path in (options.corpus, options.validation)
        if path
    ]
    base = VanillaTransformerConfig.from_preset(options.preset)
    fixed = {"dropout": base.dropout, "label_smoothing": base.label_smoothing}  # or the recipe would choose
    experiments: list[tuple[str, Settings]] = [("", {})]
    experiments += [
        (ROWS[row], change) for row in ROWS if row in options.rows for change in variants(row, base)
    ]

    lines = ["| Row | Variant | Perplexity | BLEU | BLEU by seed | Parameters |", "|---|---|---|---|---|---|"]
    for letter, change in experiments:
        runs = [train_once(options, corpora, fixed | change, seed) for seed in seeds]
        lines.append(table_line(letter, describe(change) or options.preset, runs))
        print(lines[-1], file=sys.stderr)
    print(*lines, sep="\n")
    print(
        f"\n{options.steps:,} steps; mean ± standard deviation over seeds {', '.join(map(str, seeds))}; "
        f"{runs[0]['segments']:,} validation pairs; perplexity per token; BLEU {runs[0]['bleu_signature']}"
    )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
