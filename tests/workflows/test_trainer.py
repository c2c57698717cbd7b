"""transformers' own Trainer and Seq2SeqTrainer, with nothing of ours but the model."""

import runpy
import sys
from pathlib import Path

import datasets
import numpy
import pytest
import torch
from toy_checkpoints import PAIRS, save_checkpoint, text_model, toy_tokenizer
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
)

from vanilla_transformer import Translator

TOKENIZER = toy_tokenizer()
EXAMPLES = [dict(TOKENIZER(source, text_target=target)) for source, target in PAIRS]
RATE = 0.1
ONE_PLAIN_STEP = {
    "max_steps": 1,
    "per_device_train_batch_size": len(EXAMPLES),
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


def make_trainer(model, folder, kind=Seq2SeqTrainer, parts=None, tokenizer=TOKENIZER, **arguments):
    return kind(
        model=model,
        args=Seq2SeqTrainingArguments(folder, **ONE_PLAIN_STEP | arguments),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
        processing_class=tokenizer,
        **{"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES} | (parts or {}),
    )


def cross_entropy(logits, labels, smoothing, **options):
    return torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), labels, label_smoothing=smoothing, **options
    )


def stepped_by_hand(smoothing=0.1):
    """The weights after one step on all the examples, by padded logits and torch's own loss."""
    model = text_model()
    batch = DataCollatorForSeq2Seq(TOKENIZER, model=model)(EXAMPLES)
    labels = batch.pop("labels")
    cross_entropy(model(**batch).logits, labels, smoothing).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return model.state_dict()


ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"kind": Trainer},
        ACCUMULATED,
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"label_smoothing_factor": 0.2},
        {"label_smoothing_factor": 0.2, "kind": Trainer},
        {"torch_compile": True, "torch_compile_backend": "aot_eager"},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_a_step_equals_one_by_hand(tmp_path, arguments):
    model = text_model()
    make_trainer(model, tmp_path, **arguments).train()
    torch.testing.assert_close(
        model.state_dict(), stepped_by_hand(arguments.get("label_smoothing_factor", 0.1))
    )


def test_a_loss_function_gets_the_logits(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits, labels, 0.3, reduction="sum") / num_items_in_batch

    model = text_model()
    make_trainer(model, tmp_path, parts={"compute_loss_func": loss}, **ACCUMULATED).train()
    torch.testing.assert_close(model.state_dict(), stepped_by_hand(0.3))


def test_a_streamed_dataset_gives_the_same_step(tmp_path):
    pairs = datasets.Dataset.from_list([{"en": en, "zh": zh} for en, zh in PAIRS]).to_iterable_dataset()
    stream = pairs.map(lambda pair: TOKENIZER(pair["en"], text_target=pair["zh"]))
    model = text_model()
    make_trainer(model, tmp_path, parts={"train_dataset": stream}, **ACCUMULATED).train()
    torch.testing.assert_close(model.state_dict(), stepped_by_hand())


def test_bf16_steps_in_nearly_the_same_direction(tmp_path):
    model, start = text_model(), text_model().state_dict()
    make_trainer(model, tmp_path, bf16=True).train()
    ours, exact = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start])
        for weights in (model.state_dict(), stepped_by_hand())
    )
    assert 1e-4 < (ours - exact).norm() / exact.norm() < 0.1


def test_resuming_is_exact(tmp_path):
    arguments = {
        "max_steps": 7,
        "per_device_train_batch_size": 4,
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
    }
    unbroken, resumed = text_model(dropout=0.2), text_model(seed=1, dropout=0.2)
    make_trainer(unbroken, tmp_path, save_strategy="steps", save_steps=5, **arguments).train()
    make_trainer(resumed, tmp_path, **arguments).train(str(tmp_path / "checkpoint-5"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    scores, shapes = iter([1, 3, 2]), []

    def metrics(prediction):
        shapes.append(prediction.predictions.shape)  # the logits alone, not a tuple with hidden states
        return {"score": next(scores)}

    model = text_model()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    every_step = {"max_steps": 3, "eval_strategy": "epoch", "save_strategy": "epoch"}
    make_trainer(model, tmp_path, Trainer, {"compute_metrics": metrics}, **best, **every_step).train()
    second = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(model.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert {shape[::2] for shape in shapes} == {(len(EXAMPLES), len(TOKENIZER))}


def test_predictions_are_whole_sentences_and_the_settings_survive(tmp_path):
    def translations(model):
        rows = [model.generate(torch.tensor([example["input_ids"]]))[0] for example in EXAMPLES[:3]]
        return TOKENIZER.batch_decode(rows, skip_special_tokens=True)

    model = text_model()
    expected = translations(model)
    trainer = make_trainer(model, tmp_path, predict_with_generate=True, per_device_eval_batch_size=2)
    for _ in range(2):  # the first call writes every stock default into the model's settings
        tokens = trainer.predict(EXAMPLES[:3]).predictions
        tokens = numpy.where(tokens < 0, TOKENIZER.pad_token_id, tokens)
        assert TOKENIZER.batch_decode(tokens, skip_special_tokens=True) == expected
    assert (tokens != TOKENIZER.pad_token_id).sum(axis=1).max() > 21

    trainer.train()
    trainer.save_model()
    reloaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    fresh = text_model()
    fresh.load_state_dict(model.state_dict())
    assert translations(reloaded) == translations(fresh)


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "output_bias": True}])
def test_added_tokens_are_learned_and_saved(tmp_path, settings):
    model, tokenizer = text_model(**settings), toy_tokenizer()
    tokenizer.add_tokens(["斑马"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    examples = [dict(tokenizer("A zebra", text_target="斑马"))]
    assert tokenizer.convert_tokens_to_ids("斑马") in examples[0]["labels"]
    learning = {"max_steps": 25, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer = make_trainer(
        model, tmp_path, parts={"train_dataset": examples}, tokenizer=tokenizer, **learning
    )
    trainer.train()
    trainer.save_model()
    assert Translator.from_pretrained(tmp_path).translate(["A zebra"]) == ["斑马"]


def test_the_example_script_fine_tunes(tmp_path, monkeypatch):
    for language, lines in zip(("en", "zh"), zip(*PAIRS, strict=True), strict=True):
        (tmp_path / language).write_text("\n".join(lines * 3) + "\n", encoding="utf-8")
    start = save_checkpoint(tmp_path / "start")
    monkeypatch.setattr(
        sys, "argv", ["", str(start), *(str(tmp_path / name) for name in ("en", "zh", "tuned"))]
    )
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/finetune_example.py"), run_name="__main__")

    batch = DataCollatorForSeq2Seq(TOKENIZER)(EXAMPLES)
    before, after = (AutoModelForSeq2SeqLM.from_pretrained(tmp_path / name) for name in ("start", "tuned"))
    assert after(**batch).loss < before(**batch).loss
