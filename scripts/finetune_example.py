"""Fine-tune a checkpoint with nothing but stock Hugging Face classes.

    python scripts/finetune_example.py CHECKPOINT train.en train.de OUTPUT

The same script fine-tunes Marian or BART. Only the import of vanilla_transformer is particular to this model.
"""

import argparse
from pathlib import Path

import numpy
import sacrebleu
from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EvalPrediction,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import vanilla_transformer  # noqa: F401 (registers the model with the Auto classes)


def read_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="\n") as lines:
        return [line.strip() for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    for name in ("source_file", "target_file", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=float, default=1)
    options = parser.parse_args()
    if (options.output / "config.json").exists():
        parser.error(f"{options.output} already holds a model: choose another output.")

    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.checkpoint)
    pairs = Dataset.from_dict(
        {"source": read_lines(options.source_file), "target": read_lines(options.target_file)}
    )
    examples = pairs.map(lambda batch: tokenizer(batch["source"], text_target=batch["target"]), batched=True)
    splits = examples.train_test_split(test_size=min(500, len(examples) // 10 + 1), seed=0)

    def chrf(prediction: EvalPrediction) -> dict[str, float]:
        hypotheses, references = (  # Trainer pads both with -100
            tokenizer.batch_decode(
                numpy.where(ids < 0, tokenizer.pad_token_id, ids), skip_special_tokens=True
            )
            for ids in (prediction.predictions, prediction.label_ids)
        )
        return {"chrf": sacrebleu.corpus_chrf(hypotheses, [references]).score}

    trainer = Seq2SeqTrainer(
        model=model,
        args=Seq2SeqTrainingArguments(
            str(options.output),
            num_train_epochs=options.epochs,
            per_device_train_batch_size=64,
            learning_rate=1e-4,
            eval_strategy="epoch",
            save_strategy="no",
            predict_with_generate=True,
        ),
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
        processing_class=tokenizer,
        compute_metrics=chrf,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
