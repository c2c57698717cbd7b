import json

import pytest
from damaged_checkpoints import assert_refused, edit_json
from marian_checkpoints import save_marian
from toy_checkpoints import PAIRS, save_checkpoint
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from vanilla_transformer import average_checkpoints
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.run import convert


def swap_two_tokens(folder):
    content = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))


def test_another_tokenizer_of_the_same_size_is_refused_until_the_user_says_otherwise(folder):
    swap_two_tokens(folder)
    assert_refused(folder, "saved with other tokens.*delete tokenizer_fingerprint")
    edit_json(folder / "config.json", tokenizer_fingerprint=None)
    assert load_checkpoint(folder)[0].config.tokenizer_fingerprint is None


def test_an_average_of_older_checkpoints_knows_its_tokenizer(tmp_path):
    average_checkpoints([save_checkpoint(tmp_path / "old")] * 2, tmp_path / "mean")
    swap_two_tokens(tmp_path / "mean")
    assert_refused(tmp_path / "mean", "saved with other tokens")


def test_an_import_refuses_the_tokenizer_of_the_opposite_direction(tmp_path):
    folder = tmp_path / "ours"
    convert(save_marian(tmp_path / "marian"), folder)
    (folder / "source.spm").write_bytes((folder / "target.spm").read_bytes())
    assert_refused(folder, "saved with other tokens")


@pytest.mark.parametrize("imported", [False, True])
def test_tokens_may_be_added_and_trained_with_stock_classes(folder, tmp_path, imported):
    if imported:
        convert(save_marian(tmp_path / "marian"), folder := tmp_path / "imported")
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["Zebra"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<formal>"]})
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    examples = [dict(tokenizer(f"Zebra {source}", text_target=target)) for source, target in PAIRS]
    arguments = TrainingArguments(tmp_path / "tuned", max_steps=1, use_cpu=True)
    trainer = Trainer(
        model, arguments, DataCollatorForSeq2Seq(tokenizer), examples, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    tuned, loaded_tokenizer = load_checkpoint(tmp_path / "tuned")
    assert tuned.config.tokenizer_fingerprint["tokens"] == len(loaded_tokenizer) - 2
