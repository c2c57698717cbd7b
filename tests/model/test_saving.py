"""What `save_pretrained` does to the folder that it is given."""

import os
import stat
import subprocess
import sys

import pytest
from toy_models import toy_model
from training_runs import contents


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


@pytest.fixture
def umask():
    earlier = os.umask(0o027)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_weights_follow_the_umask_and_replaced_ones_keep_their_mode(tmp_path, umask, max_shard_size):
    folder, model = tmp_path / "new", toy_model()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    assert set(modes(folder).values()) == {0o640}

    min(folder.glob("*.safetensors")).chmod(0o664)
    (folder / "mine.safetensors").touch(0o600)
    expected = modes(folder)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    assert modes(folder) == expected


@pytest.mark.parametrize("config", [None, '{"model_type": "bart"}', "[]", "not JSON"])
def test_a_users_file_is_not_replaced_by_the_models_code(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    for name in ("loss.py", "search.py"):
        (tmp_path / name).write_text("mine")
    if config:
        (tmp_path / "config.json").write_text(config)
    before, model = contents(tmp_path), toy_model()
    for saved in (model, model.config):
        with pytest.raises(ValueError, match="would replace your loss.py, search.py in"):
            saved.save_pretrained(".")
    assert contents(tmp_path) == before


def test_an_earlier_models_code_and_an_unfinished_save_are_replaced(tmp_path):
    model = toy_model()
    model.save_pretrained(tmp_path)
    expected = contents(tmp_path)
    (tmp_path / "loss.py").write_text("an earlier release's")
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    model.save_pretrained(tmp_path)
    assert contents(tmp_path) == expected


def test_a_checkpoints_own_code_spares_a_users_file_too(tmp_path):
    toy_model().save_pretrained(tmp_path / "saved")
    (tmp_path / "loss.py").write_text("mine")
    script = """
from transformers import AutoModelForSeq2SeqLM
AutoModelForSeq2SeqLM.from_pretrained("saved", trust_remote_code=True).save_pretrained(".")
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "would replace your loss.py" in result.stderr
    assert {file.name: file.read_text() for file in tmp_path.glob("*.*")} == {"loss.py": "mine"}
