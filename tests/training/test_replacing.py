"""A run that failed, or that has learned nothing, replaces no model."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from training_runs import before_call, contents, same_weights, toy_train

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop.clock import Clock
from vanilla_transformer.training.results import verdict


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_minutes": 0.02}, "no time to train"),
        ({"learning_rate": 1e12}, "--learning-rate below"),
        ({"learning_rate": 30.0, "weight_decay": 0.0}, "--learning-rate below"),
        ({"learning_rate": 1e-12}, "does not translate yet"),
        ({"max_steps": 2, "save_steps": 1}, "does not translate yet"),
    ],
)
def test_noise_leaves_a_good_model_as_it_was(good, changes, words):
    before = contents(good)
    with pytest.raises(UserError, match=words):
        toy_train(good, overwrite=True, **changes)
    assert contents(good) == before


def test_a_model_that_translates_replaces_an_earlier_releases_whole(good, tmp_path):
    toy_train(tmp_path / "fresh", from_checkpoint=good, max_steps=2)
    summary = toy_train(good, from_checkpoint=good, max_steps=2, overwrite=True)
    assert verdict.translates(summary) and same_weights(good, tmp_path / "fresh")
    [kept] = good.glob("replaced-*")
    shutil.rmtree(kept)
    assert contents(good).keys() == contents(tmp_path / "fresh").keys()


def test_a_run_that_diverges_late_is_kept_beside_the_model(good, monkeypatch):
    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.fill_(torch.nan)

    before = contents(good)
    before_call(monkeypatch.setattr, "vanilla_transformer.training.loop.muon.Muon.step", 5, spoil)
    with pytest.raises(UserError, match="finite.*unchanged.*rejected"):
        toy_train(good, from_checkpoint=good, overwrite=True, optimizer="muon")
    assert before.items() < contents(good).items()
    load_checkpoint(good / "rejected")


def test_a_timed_run_that_learns_nothing_fails_in_a_new_folder_too(tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "end_step", lambda _: (0, True, False))
    with pytest.raises(UserError, match="learned nothing in the 1 steps"):
        toy_train(tmp_path, max_steps=None, max_minutes=60)


def test_a_long_run_on_misaligned_sides_fails(tmp_path, monkeypatch):
    pairs = demo_corpus(2000, seed=0).to_dict()
    misaligned = Dataset.from_dict({"source": pairs["source"][1:], "target": pairs["target"][:-1]})
    monkeypatch.setattr(verdict, "LONGEST_TRIAL_STEPS", 50)
    with pytest.raises(UserError, match="ignores its source"):
        toy_train(tmp_path, misaligned, max_steps=60, eval_steps=60, validation_tokens=100, keep=["shifts"])
    assert json.loads((tmp_path / "training_summary.json").read_text())["steps"] == 60
