import errno
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_runs import (
    before_call,
    contents,
    history,
    run_processes,
    same_weights,
    toy_train,
    train_command,
    weights,
)

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop import clock
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.resuming import last_whole_checkpoint, list_checkpoints, seal

TRAINING = "vanilla_transformer.training"
STEP = f"{TRAINING}.loop.trainer.TranslationTrainer.training_step"


def checkpoint_names(folder):
    return [checkpoint.name for checkpoint in list_checkpoints(folder)]


@pytest.mark.parametrize(
    ("function", "call", "save_steps", "resumes_from"),
    [
        (STEP, 3, 4, None),  # before the first checkpoint
        (STEP, 18, 4, 16),  # past the first epoch, with a best model and an average to restore
        ("transformers.Trainer._save_rng_state", 3, 4, 8),  # halfway through a save
        (f"{TRAINING}.results.output.OutputFolder.discard", 5, 3, 6),  # while old checkpoints are cleared
        (f"{TRAINING}.run.write_card", 1, 4, 20),  # while the final model is written
        ("vanilla_transformer.checkpoints.publishing._write_record", 3, 4, None),  # while it moves into place
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(
    unbroken, tmp_path, capsys, function, call, save_steps, resumes_from
):
    options = {"save_steps": save_steps, "save_total_limit": 1}
    assert run_processes(tmp_path, signal_at=(signal.SIGKILL, function, call), **options) == [-signal.SIGKILL]
    assert not (tmp_path / "config.json").exists()
    for checkpoint in list_checkpoints(tmp_path):
        load_checkpoint(checkpoint)
    toy_train(tmp_path, **options)
    resumed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Resuming")]
    assert resumed == ([f"Resuming from {tmp_path}/checkpoint-{resumes_from}"] if resumes_from else [])
    assert same_weights(tmp_path, unbroken)
    assert not (tmp_path / ".training").exists()


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    assert run_processes(folder, signal_at=(signal.SIGINT, STEP, 7)) == [130]
    assert run_processes(folder, signal_at=(signal.SIGTERM, STEP, 6)) == [130]
    return folder


@pytest.fixture
def unfinished(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "model")


def test_ctrl_c_and_sigterm_save_first(unfinished, unbroken):
    assert checkpoint_names(unfinished) == ["checkpoint-7", "checkpoint-13"]
    handler = signal.getsignal(signal.SIGINT)
    toy_train(unfinished, logging_steps=3)
    assert [entry["step"] for entry in history(unfinished, "loss")] == [10, 15, 18, 20]
    assert same_weights(unfinished, unbroken)
    assert checkpoint_names(unfinished) == []
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"corpus": demo_corpus(81, seed=0)}, "corpus"),
        ({"validation": demo_corpus(5, seed=1)}, "validation"),
        ({"learning_rate": 0.001}, "learning_rate"),
        ({"seed": 1}, "seed"),
        ({"max_minutes": 9}, "max_minutes"),
        ({"model_settings": {"d_model": 64}}, "d_model"),
    ],
)
def test_a_changed_corpus_or_setting_is_not_resumed_over(unfinished, changes, name):
    with pytest.raises(UserError, match=f"differs in .*{name}"):
        toy_train(unfinished, **changes)
    assert last_whole_checkpoint(unfinished).name == "checkpoint-13"
    assert (unfinished / ".training" / "run.json").exists()


def test_overwrite_discards_another_run_but_resumes_its_own(unfinished, tmp_path, capsys):
    other = shutil.copytree(unfinished, tmp_path / "other")
    toy_train(other, max_steps=2, overwrite=True)
    assert "Resuming" not in capsys.readouterr().out
    toy_train(unfinished, overwrite=True)
    assert "checkpoint-13" in capsys.readouterr().out


def test_a_failed_run_gives_back_the_unfinished_one_that_it_displaced(unfinished, good):
    shutil.copytree(good, unfinished, dirs_exist_ok=True)
    before = {name: data for name, data in contents(unfinished).items() if data}
    with pytest.raises(UserError, match="unchanged"):
        toy_train(unfinished, learning_rate=1e12, overwrite=True, save_steps=1)
    assert {name: data for name, data in contents(unfinished).items() if data} == before


def test_a_run_killed_before_it_saves_leaves_the_displaced_one_to_resume(unfinished, unbroken, capsys):
    assert run_processes(unfinished, signal_at=(signal.SIGKILL, STEP, 2), seed=1, overwrite=True) != [0]
    toy_train(unfinished)
    assert "checkpoint-13" in capsys.readouterr().out and same_weights(unfinished, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_mapped_file_is_deleted(unfinished, good, monkeypatch):
    def check_maps(*_):
        mapped.append(str(unfinished.parent) in Path("/proc/self/maps").read_text())

    mapped = []
    for options in ({"output": unfinished}, {"output": good, "from_checkpoint": good, "overwrite": True}):
        before_call(monkeypatch.setattr, f"{TRAINING}.results.output.OutputFolder.discard", 1, check_maps)
        toy_train(**options)
    assert mapped == [False, False]


def test_a_closed_pipe_does_not_cost_the_model(tmp_path):
    command = [sys.executable, "-m", "vanilla_transformer", *train_command(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    load_checkpoint(tmp_path / "model")


def test_a_damaged_checkpoint_is_passed_over(unfinished, unbroken, tmp_path):
    (unfinished / "checkpoint-13" / "optimizer.pt").unlink()
    hopeless = shutil.copytree(unfinished, tmp_path / "hopeless")
    toy_train(unfinished)
    assert same_weights(unfinished, unbroken)

    file = hopeless / "checkpoint-7" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        toy_train(hopeless)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "run_state.pt"])
def test_resuming_runs_no_pickled_code(unfinished, tmp_path, name):
    checkpoint = unfinished / "checkpoint-13"
    torch.save(Touches(tmp_path / "touched"), checkpoint / name)
    (checkpoint / "manifest.json").unlink()
    seal(checkpoint)
    with pytest.raises(UserError, match="more than tensors"):
        toy_train(unfinished)
    assert not (tmp_path / "touched").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(unfinished, unbroken, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(*_):  # writes now really fail, partway through the weights
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))

    def make_room(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(clock, "SAVE_INTERVAL_SECONDS", 0)
        before_call(patch.setattr, f"{TRAINING}.loop.trainer.save_model", 1, fill_disk)
        before_call(patch.setattr, f"{TRAINING}.results.output.OutputFolder.release", 1, make_room)
        with pytest.raises(UserError, match=f"os error {errno.EFBIG}.*disk space"):
            toy_train(unfinished)
    assert last_whole_checkpoint(unfinished).name == "checkpoint-13"
    assert not (unfinished / ".training" / "staging").exists()
    toy_train(unfinished)
    assert same_weights(unfinished, unbroken)


@pytest.mark.parametrize("broken_step", [4, 10, 20])
def test_a_loss_that_is_not_finite_stops_the_run_with_good_weights(tmp_path, monkeypatch, broken_step):
    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.fill_(torch.nan)

    before_call(monkeypatch.setattr, f"{TRAINING}.loop.muon.Muon.step", broken_step, spoil)
    with pytest.raises(UserError, match=f"finite by step {broken_step},"):
        toy_train(tmp_path, save_steps=1)
    assert checkpoint_names(tmp_path)[-1] == f"checkpoint-{broken_step - 1}"
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
    assert any(
        same_weights(tmp_path, tmp_path / f"checkpoint-{step}")
        for step in {broken_step - 1, min(10, broken_step - 1)}
    )


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = OutputFolder(tmp_path)
    first.claim({})
    with pytest.raises(UserError, match="Another run"):
        toy_train(tmp_path)
    assert first.work.exists()
    first.release(finished=True)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_an_absurd_learning_rate_is_an_error_that_leaves_a_loadable_model(tmp_path, recipe):
    with pytest.raises(UserError, match="finite"):
        toy_train(tmp_path, recipe=recipe, learning_rate=1e30)
    load_checkpoint(tmp_path)
