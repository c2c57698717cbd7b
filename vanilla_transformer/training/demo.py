"""`demo`: the whole pipeline in a minute or so, with nothing to download."""

import os
import tempfile
from pathlib import Path

from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.plots.report import write_report
from vanilla_transformer.training.run import train
from vanilla_transformer.translation.translator import Translator

TRAINING_PAIRS, VALIDATION_PAIRS, TEST_PAIRS, SHOWN_PAIRS = 12_000, 100, 200, 10

# A fixed amount of work rather than a time limit, so that a slow machine learns as well as a fast one.
VOCAB_SIZE = 600
MODEL = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 64, "d_ff": 128, "num_heads": 4}
PLAN = {"max_steps": 500, "batch_tokens": 600, "learning_rate": 0.008, "dropout": 0.0, "eval_steps": 100}


def run_demo(output: str | os.PathLike[str] | None = None, overwrite: bool = False) -> float:
    """Train into `output` or a new temporary folder. Returns the share of exact held-out translations."""
    folder = Path(
        tempfile.mkdtemp(prefix="vanilla-transformer-demo-") if output is None else output
    ).expanduser()
    print(
        "The corpus is generated from a small English-Chinese grammar. The model will know only that grammar."
    )
    corpus = demo_corpus(TEST_PAIRS + VALIDATION_PAIRS + TRAINING_PAIRS, seed=0)  # no source occurs twice
    test, validation = corpus[:TEST_PAIRS], corpus.skip(TEST_PAIRS).take(VALIDATION_PAIRS)
    train(
        corpus.skip(TEST_PAIRS + VALIDATION_PAIRS),
        validation=validation,
        output=folder,
        overwrite=overwrite,
        source="en",
        target="zh",
        preset="tiny",
        vocab_size=VOCAB_SIZE,
        model_settings=MODEL | PLAN,
    )

    translations = Translator.from_pretrained(folder).translate(test["source"])
    rows = list(zip(test["source"], translations, test["target"], strict=True))
    print("\nHeld-out sentences, which the model has never seen:")
    for source, translation, reference in rows[:SHOWN_PAIRS]:
        print(
            f"  {source}\n    {translation}"
            + ("" if translation == reference else f"  (expected {reference})")
        )
    exact = sum(translation == reference for _, translation, reference in rows)
    print(f"Exact: {exact} of {len(rows)} held-out translations ({exact / len(rows):.1%}).")

    write_report(folder, test["source"][0], folder / "report.html")
    print(f"To look inside the model, open {folder / 'report.html'}")
    return exact / len(rows)
