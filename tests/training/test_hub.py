import os
import subprocess
import sys

import pytest
from hub_stand_in import running_hub
from training_runs import MODEL, toy_train

from vanilla_transformer import UserError
from vanilla_transformer.data.demo import demo_corpus
from vanilla_transformer.training.results import uploading

TRAIN_THEN_RUN_THE_CARD = """
import sys
from pathlib import Path
from huggingface_hub import ModelCard
from vanilla_transformer.cli import main

assert main(sys.argv[1:]) == 0
card = ModelCard.load("your-name/model")
exec(card.text.split("```python")[1].split("```")[0])
assert checkpoint == "your-name/model"
"""


def test_the_command_pushes_the_model_and_nothing_else(tmp_path):
    demo_corpus(40, seed=0).rename_columns({"source": "en", "target": "zh"}).to_json(tmp_path / "pairs.jsonl")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "notes.txt").write_text("private")
    command = [
        "train",
        str(tmp_path / "pairs.jsonl"),
        "--source",
        "en",
        "--target",
        "zh",
        "--output",
        str(folder),
    ]
    command += ["--max-steps", "2", "--save-steps", "1", "--push-to-hub", "--hub-token", "my-secret"]
    command += [f"--set={name}={value}" for name, value in MODEL.items()]
    with running_hub() as stand_in:
        environment = os.environ | stand_in.environment(tmp_path / "home")
        subprocess.run([sys.executable, "-c", TRAIN_THEN_RUN_THE_CARD, *command], env=environment, check=True)

    pushed = stand_in.repos["your-name/model"]
    local = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    assert local.pop("notes.txt") and pushed == local
    assert "model.safetensors" in pushed
    for name, content in pushed.items():
        assert os.fsencode(tmp_path) not in content and b"my-secret" not in content, name


def test_an_unreachable_hub_is_found_before_training(tmp_path):
    with pytest.raises(UserError, match="Cannot create"):  # the tests run in the client's offline mode
        toy_train(tmp_path, push_to_hub=True)
    assert not list(tmp_path.iterdir())


def test_a_failed_upload_is_repeated_without_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(uploading, "create_repository", lambda *_: "your-name/model")
    with pytest.raises(UserError, match="is saved in"):
        toy_train(tmp_path, max_steps=2, push_to_hub=True)
    assert (tmp_path / "config.json").exists()
    assert "Schedule" in capsys.readouterr().out

    uploads = []
    monkeypatch.setattr(uploading, "upload", lambda folder, files, *_: uploads.append(files))
    toy_train(tmp_path, max_steps=2, push_to_hub=True)
    assert "Schedule" not in capsys.readouterr().out
    assert uploads == [sorted(file.name for file in tmp_path.iterdir())]
