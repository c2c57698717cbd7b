import json
import os
import shutil
from dataclasses import asdict

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from toy_models import toy_model
from training_runs import MODEL, history, same_weights, taking_any_weights, toy_train, weights
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.ownership import RECORD, our_files
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop import clock
from vanilla_transformer.training.loop.trainer import TranslationTrainer
from vanilla_transformer.training.loop.validation import Validation
from vanilla_transformer.training.results.resuming import RUN_STATE, RunState


def test_the_output_is_a_stock_checkpoint(unbroken):
    model, tokenizer = (auto.from_pretrained(unbroken) for auto in (AutoModelForSeq2SeqLM, AutoTokenizer))
    assert model.config.use_cache
    assert (model.config.source_language, model.config.target_language) == ("en", "zh")
    assert model.generation_config.num_beams == 4
    assert model.generate(**tokenizer(["Tom will sing."], return_tensors="pt")).shape[1] > 1
    assert (unbroken / "training_curves.png").read_bytes().startswith(b"\x89PNG")
    assert not [file for file in unbroken.iterdir() if file.suffix in (".bin", ".pt") or file.name[0] == "."]
    losses = history(unbroken, "loss")
    assert losses[-1]["loss"] < losses[0]["loss"] - 0.3


def test_every_file_of_a_model_is_known_to_be_ours(unbroken):
    assert our_files(unbroken) == {file.name for file in unbroken.iterdir() if file.is_file()} - {RECORD}


def test_files_are_read_and_what_is_left_out_is_reported(tmp_path, capsys):
    good = demo_corpus(60, seed=0).to_dict()
    bad = [("", "空"), ("Tom sings. " * 200, "汤姆唱歌。" * 200), ("No.", "汤姆 唱歌。" * 15)]
    corpora = {
        "train": [*zip(good["source"], good["target"], strict=True), *bad],
        "dev": [(good["source"][0], good["target"][0]), ("Something new.", "新的。"), ("", "")],
    }
    for name, pairs in corpora.items():
        for side, language in enumerate(["en", "zh"]):
            (tmp_path / f"{name}.{language}").write_text("".join(f"{p[side]}\n" for p in pairs), "utf-8")
    summary = toy_train(
        tmp_path, tmp_path / "train", validation=tmp_path / "dev", max_steps=2, keep=["validation"]
    )

    assert summary["left_out"] == {"empty side": 1, "too long": 1, "absurd length ratio": 1}
    assert (summary["training_pairs"], summary["scores"]["segments"]) == (60, 2)
    printed = capsys.readouterr().out
    for words in [
        "left out 3",
        "1 empty side",
        "1 too long",
        "1 absurd",
        "1 validation sentences also occur",
    ]:
        assert words in printed
    for words in ["Preset: tiny", "vocabulary size", "Precision: ", "Schedule:", "validation BLEU"]:
        assert words in printed
    assert (tmp_path / "train.en").exists()


def test_every_precision_learns_as_fp32_does(tmp_path):
    losses = {
        precision: toy_train(tmp_path / precision, precision=precision, max_steps=8)["scores"]["loss"]
        for precision in ("fp32", "int16", "bf16")
    }
    assert len(set(losses.values())) == 3
    assert list(losses.values()) == pytest.approx([losses["fp32"]] * 3, abs=0.05)
    assert {weight.dtype for weight in weights(tmp_path / "bf16").values()} == {torch.float32}


def test_held_out_sources_are_not_trained_on(tmp_path):
    twice = concatenate_datasets([demo_corpus(40, seed=0)] * 2)
    summary = toy_train(tmp_path, twice, max_steps=1, keep=["repeats"])
    assert summary["overlap"] == 0
    assert (summary["training_pairs"], summary["scores"]["segments"]) == (76, 4)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["README.md", "config.json", "tokenizer.json", "attention.py", "checkpoint-5"]
)
def test_a_users_file_in_the_way_is_refused_before_training(tmp_path, capsys, name, overwrite):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        toy_train(tmp_path, overwrite=overwrite)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert "Schedule" not in capsys.readouterr().out


def test_overwriting_replaces_the_model_and_nothing_else(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "model")
    mine = [folder / name for name in ("notes.txt", "vocab.json", "model.bin", "source.spm")]
    for file in mine:
        file.write_text("mine")
    with pytest.raises(UserError, match="already holds a model"):
        toy_train(folder)
    with pytest.raises(UserError, match="would delete"):
        toy_train(folder, from_checkpoint=folder / "checkpoint-10", overwrite=True)
    with pytest.raises(UserError, match="No pair is fit"):
        empty = Dataset.from_dict({"source": ["a", "b"], "target": ["", ""]})
        toy_train(folder, empty, overwrite=True)
    assert same_weights(folder, unbroken) and same_weights(
        folder / "checkpoint-10", unbroken / "checkpoint-10"
    )

    toy_train(folder, max_steps=2, overwrite=True)
    assert not same_weights(folder, unbroken)
    assert all(file.read_text() == "mine" for file in mine)
    assert not list(folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"preset": "huge"}, "no preset 'huge'"),
        ({"recipe": "mine"}, "no recipe"),
        ({"precision": "int4"}, "no precision"),
        ({"max_minutes": 0}, "max-minutes"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_steps": 2.5}, "max_steps"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"learning_rte": 0.1}, "learning_rte"),
        ({"model_settings": {"d_modle": 8}}, "d_modle"),
        ({"model_settings": {"d_model": 30}}, "num_heads"),
        ({"model_settings": {"pad_token_id": 5}}, "pad_token_id"),
        ({"label_smoothing_factor": 1.5}, "label_smoothing"),
        ({"optim": "none_such"}, "none_such"),
        ({"report_to": "none_such"}, "none_such"),
        ({"resume_from_checkpoint": "x"}, "resumes by itself"),
        ({"from_checkpoint": "x", "preset": "base"}, "leave out preset"),
        ({"revision": "main"}, "add --from"),
        ({"language_tag": "deu"}, "add --from"),
        ({"model_class": torch.nn.Linear}, "cannot be Linear"),
        ({"model_class": "MyModel"}, "cannot be a str"),
        ({"max_minutes": 0.02}, "no time to train"),
        ({"batch_tokens": 3}, "larger batches"),
        ({"validation": Dataset.from_dict({"source": [" "], "target": ["x"]})}, "No validation pair"),
    ],
)
def test_a_bad_request_is_one_line_and_leaves_nothing(tmp_path, changes, words):
    with pytest.raises(UserError, match=words) as error:
        toy_train(tmp_path / "model", **changes)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_trainers_own_arguments_take_effect(tmp_path):
    summary = toy_train(
        tmp_path,
        max_steps=None,
        batch_tokens=None,
        num_train_epochs=2,
        per_device_train_batch_size=40,
        eval_strategy="epoch",
        optim="sgd",
        lr_scheduler_type="constant",
        learning_rate=0.125,
        label_smoothing_factor=0.25,
        generation_num_beams=2,
        save_strategy="epoch",
        save_total_limit=1,
        report_to="tensorboard",
    )
    assert summary["epochs"] == 2 and summary["steps"] in (4, 6)
    assert [entry["epoch"] for entry in history(tmp_path, "eval_bleu")] == [1, 2]
    assert history(tmp_path, "learning_rate")[-1]["learning_rate"] == 0.125
    assert summary["scores"]["num_beams"] == 2
    assert json.loads((tmp_path / "config.json").read_text())["label_smoothing"] == 0.25
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    assert "nesterov" in torch.load(checkpoint / "optimizer.pt", weights_only=True)["param_groups"][0]
    (events,) = tmp_path.glob("runs/*/events.out.tfevents.*")
    assert b"eval/bleu" in events.read_bytes()


def test_the_paper_recipe_follows_equation_3_and_ends_with_the_average(tmp_path):
    summary = toy_train(
        tmp_path,
        recipe="paper",
        max_steps=6,
        warmup_steps=3,
        average_spacing=1 / 6,
        save_steps=1,
        logging_steps=1,
    )
    rates = [entry["learning_rate"] for entry in history(tmp_path, "learning_rate")]
    expected = [MODEL["d_model"] ** -0.5 * min(step**-0.5, step * 3**-1.5) for step in range(1, 7)]
    assert rates == pytest.approx(expected)
    assert summary["plan"]["gradient_accumulation_steps"] > 1
    last_five = [weights(tmp_path / f"checkpoint-{step}") for step in range(2, 7)]
    for name, weight in weights(tmp_path).items():
        torch.testing.assert_close(weight, torch.stack([each[name] for each in last_five]).mean(dim=0))


def script_validation(monkeypatch, bleus):
    """Make validations return these scores in turn, then the last one for ever."""
    bleus = list(bleus)
    fixed = {"chrf": 1.0, "loss": 1.0, "segments": 1, "bleu_signature": "-", "chrf_signature": "-"}

    def score(*args, **kwargs):
        return fixed | {"bleu": bleus.pop(0) if len(bleus) > 1 else bleus[0]}

    monkeypatch.setattr(Validation, "score", score)


@pytest.mark.parametrize(("bleus", "step"), [([9, 5, 7], 10), ([5, 9, 7], 20), ([5, 7, 9], None)])
def test_the_weights_that_validate_best_are_kept(unbroken, tmp_path, monkeypatch, bleus, step):
    script_validation(monkeypatch, bleus)  # at step 10, at step 20, and of the average
    summary = toy_train(tmp_path)
    assert summary["scores"]["bleu"] == 9
    assert ("average" in summary["weights"]) == (step is None)
    for saved in (10, 20):
        assert same_weights(tmp_path, unbroken / f"checkpoint-{saved}") == (saved == step)


def test_a_plateau_ends_the_run_after_a_decay(tmp_path, monkeypatch):
    script_validation(monkeypatch, [1, 2, 3])
    summary = toy_train(tmp_path, max_steps=10_000, eval_steps=2, warmup_steps=1, logging_steps=1)
    assert (summary["ending"], summary["steps"]) == ("plateau", 21)  # last gain at 6, patience spent at 14
    rates = [entry["learning_rate"] / 0.004 for entry in history(tmp_path, "learning_rate")]
    assert rates[13] == 1 and rates[14:] == sorted(rates[14:], reverse=True) and rates[-1] < 0.3


def test_a_timed_run_uses_its_time_and_decays_by_the_clock(tmp_path, monkeypatch):
    class Time:
        now = 0.0

        def monotonic(self):
            return self.now

    def costing(seconds, function):
        def slow(*args, **kwargs):
            time.now += seconds
            return function(*args, **kwargs)

        return slow

    time = Time()
    monkeypatch.setattr(clock, "time", time)
    monkeypatch.setattr(TranslationTrainer, "training_step", costing(8, TranslationTrainer.training_step))
    monkeypatch.setattr(Validation, "score", costing(10, Validation.score))
    summary = toy_train(tmp_path, max_steps=None, max_minutes=6, warmup_steps=2, logging_steps=1)
    assert summary["ending"] == "time"
    assert 290 < time.now < 360
    rates = [entry["learning_rate"] for entry in history(tmp_path, "learning_rate")]
    assert max(rates) == 0.004 and rates[-1] < 0.0006
    assert not list(tmp_path.glob("checkpoint-*"))


def test_fine_tuning_starts_from_the_checkpoint_and_keeps_its_settings(unbroken, tmp_path, monkeypatch):
    taking_any_weights(monkeypatch)
    base = shutil.copytree(unbroken, tmp_path / "base")
    settings = json.loads((base / "generation_config.json").read_text()) | {"num_beams": 3}
    (base / "generation_config.json").write_text(json.dumps(settings))
    tuned = tmp_path / "tuned"
    summary = toy_train(
        tuned,
        demo_corpus(40, seed=5),
        from_checkpoint=base,
        source=None,
        target=None,
        max_steps=3,
        dropout=0.0,
    )
    assert summary["plan"]["learning_rate"] == 0.0004
    assert json.loads((tuned / "generation_config.json").read_text()) == settings
    assert AutoTokenizer.from_pretrained(tuned).get_vocab() == AutoTokenizer.from_pretrained(base).get_vocab()
    config = json.loads((tuned / "config.json").read_text())
    assert (config["dropout"], config["target_language"]) == (0, "zh")
    before, after = weights(base), weights(tuned)
    assert before.keys() == after.keys()
    assert all(
        0 < (after[name] - before[name]).abs().max() < 0.01 for name in before if "k_proj.bias" not in name
    )
    for file in tuned.iterdir():
        assert os.fsencode(tmp_path) not in file.read_bytes(), file.name


def test_only_the_first_share_of_a_run_goes_both_ways(tmp_path, monkeypatch):
    steps, training_step = [], TranslationTrainer.training_step

    def watched(trainer, model, batch, count):
        steps.append("decoder_input_ids" in batch)
        assert count == (batch["labels"] != -100).sum()
        return training_step(trainer, model, batch, count)

    monkeypatch.setattr(TranslationTrainer, "training_step", watched)
    toy_train(tmp_path, max_steps=10, both_ways_share=0.35)
    assert steps == [True] * 4 + [False] * 6


def test_both_ways_is_refused_with_two_vocabularies(unbroken, tmp_path):
    for part in (toy_model(vocab_size=400, target_vocab_size=400), AutoTokenizer.from_pretrained(unbroken)):
        part.save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match="one vocabulary"):
        toy_train(tmp_path / "tuned", from_checkpoint=tmp_path / "base", both_ways_share=0.5)


def test_a_plan_saved_by_release_0_1_trains_one_way(unbroken, tmp_path):
    saved = torch.load(unbroken / "checkpoint-10" / RUN_STATE)
    assert saved["plan"].pop("both_ways_share")
    torch.save(saved, tmp_path / RUN_STATE)
    assert asdict(RunState.load(tmp_path).plan) == saved["plan"] | {"both_ways_share": 0}
