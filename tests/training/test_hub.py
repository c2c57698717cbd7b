import copy
import os
import subprocess
import sys

import pytest
from hub_stand_in import running_hub
from huggingface_hub import constants
from training_runs import toy_train, train_command

from vanilla_transformer import UserError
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
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "notes.txt").write_text("private")
    command = [*train_command(tmp_path), "--save-steps", "1", "--push-to-hub", "--hub-token", "my-secret"]
    with running_hub() as stand_in:
        environment = os.environ | stand_in.environment(tmp_path / "home")
        subprocess.run([sys.executable, "-c", TRAIN_THEN_RUN_THE_CARD, *command], env=environment, check=True)

    pushed = stand_in.repos["your-name/model"]
    local = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    assert local.pop("notes.txt") and pushed == local
    assert "model.safetensors" in pushed and stand_in.private == {"your-name/model"}
    for name, content in pushed.items():
        assert os.fsencode(tmp_path) not in content and b"my-secret" not in content, name
        assert b"pairs.jsonl" not in content, name


@pytest.fixture
def hub(monkeypatch, good):
    """It holds a private and a public model, and an empty public repository."""
    with running_hub() as stand_in:
        for name in ("private", "public"):
            stand_in.add(f"your-name/{name}", good)
        stand_in.repos["your-name/empty"] = {".gitattributes": b""}
        stand_in.private.add("your-name/private")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield stand_in


def push(folder, name, **options):
    hub_options = {"push_to_hub": True, "hub_model_id": f"your-name/{name}", "hub_token": "stand-in"}
    return toy_train(folder / "model", max_steps=2, **hub_options | options)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("private", {}, "add --overwrite"),
        ("public", {"hub_private_repo": False}, "add --overwrite"),
        ("public", {"overwrite": True}, "is public"),
        ("empty", {}, "is public"),
        ("empty", {"hub_private_repo": True}, "is public"),
    ],
)
def test_a_push_that_would_expose_or_replace_is_refused_before_training(hub, tmp_path, name, options, words):
    before = copy.deepcopy(hub.repos)
    with pytest.raises(UserError, match=words):
        push(tmp_path, name, **options)
    assert hub.repos == before and not (tmp_path / "model").exists()


def test_a_push_is_public_on_request(hub, tmp_path):
    for name in ("new", "empty"):
        push(tmp_path / name, name, hub_private_repo=False)
        assert "config.json" in hub.repos[f"your-name/{name}"] and f"your-name/{name}" not in hub.private


def test_only_a_model_that_translates_replaces_one_on_the_hub(hub, good, tmp_path):
    before = dict(hub.repos["your-name/private"])
    with pytest.raises(UserError, match="a model that translates"):
        push(tmp_path, "private", overwrite=True)
    push(tmp_path / "branch", "private", hub_revision="trial")
    assert hub.repos["your-name/private"] == before != hub.branches["your-name/private", "trial"]

    push(tmp_path, "private", overwrite=True, from_checkpoint=good)
    replaced = hub.repos["your-name/private"]["model.safetensors"]
    assert replaced == (tmp_path / "model" / "model.safetensors").read_bytes() != before["model.safetensors"]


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
