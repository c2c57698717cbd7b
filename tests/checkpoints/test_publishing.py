import os
import shutil
import stat
from pathlib import Path

import pytest
from marian_checkpoints import save_marian
from toy_checkpoints import save_checkpoint
from training_runs import FIXTURES, before_call, contents

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.ownership import RECORD, our_files
from vanilla_transformer.checkpoints.publishing import write_whole
from vanilla_transformer.convert.run import convert

NAMES = ["config.json", "model.safetensors", "README.md", "layers.py"]


def writer(text, names=NAMES):
    def write(staged):
        for name in names:
            (staged / name).write_text(text)
        (staged / "model.safetensors").chmod(0o600)  # as safetensors leaves it

    return write


def texts(folder):
    return {
        file.name: file.read_text() for file in folder.iterdir() if file.is_file() and file.name != RECORD
    }


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(FIXTURES / "finished", tmp_path / "released")


def test_our_files_are_replaced_or_removed_and_the_users_stay(tmp_path):
    mine = dict.fromkeys(["vocab.json", "model.bin", "settings.py"], "mine")
    for name in mine:
        (tmp_path / name).write_text("mine")
    write_whole(tmp_path, writer("old", [*NAMES, "stale.py"]), overwrite=False)
    (tmp_path / "config.json").write_text("edited, but still part of the model")
    with pytest.raises(UserError, match="already holds a model"):
        write_whole(tmp_path, writer("new"), overwrite=False)
    write_whole(tmp_path, writer("new"), overwrite=True)
    assert texts(tmp_path) == mine | dict.fromkeys(NAMES, "new")


@pytest.mark.parametrize("name", ["README.md", "layers.py", "vocab.json", "adapter_config.json"])
def test_a_clash_with_the_users_work_is_refused_by_name(tmp_path, name):
    write_whole(tmp_path, writer("old"), overwrite=False)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"your {name} in"):
        write_whole(tmp_path, writer("new", [*NAMES, "vocab.json"]), overwrite=True)
    assert contents(tmp_path) == before


def test_a_model_without_a_record_is_recognized_by_its_settings(released, tmp_path):
    folders = [released, save_checkpoint(tmp_path / "saved"), save_marian(tmp_path / "marian", separate=True)]
    convert(released, tmp_path / "exported", to="ctranslate2")
    (tmp_path / "exported" / RECORD).unlink()
    for folder in [*folders, tmp_path / "exported"]:
        written = {file.name for file in folder.iterdir()}
        for name in {"vocab.json", "model.bin", "README.md", "train.py"} - written:
            (folder / name).write_text("mine")
        assert our_files(folder) == written


def test_the_users_file_in_the_place_of_an_earlier_releases_is_theirs(released):
    for name in ("README.md", "settings.py"):
        (released / name).write_text("mine")
    write_whole(released, writer("new", NAMES[:2]), overwrite=True)
    assert texts(released) == dict.fromkeys(NAMES[:2], "new") | {"README.md": "mine", "settings.py": "mine"}


def test_edits_to_an_earlier_releases_card_and_code_are_kept(released):
    edited = {name: (released / name).read_text() for name in ("README.md", "attention.py")}
    for name, text in edited.items():
        edited[name] = text.replace("\n\n", "\n\n# mine\n\n", 1)
        (released / name).write_text(edited[name])
    for text in ("new", "newer"):
        write_whole(released, writer(text), overwrite=True)
    [kept] = released.glob("replaced-*")
    assert texts(kept).items() >= edited.items()
    assert texts(released) == dict.fromkeys(NAMES, "newer")


def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(tmp_path):
    umask = os.umask(0o027)
    try:
        write_whole(tmp_path, writer("old"), overwrite=False)
        (tmp_path / "README.md").chmod(0o600)
        write_whole(tmp_path, writer("new"), overwrite=True)
    finally:
        os.umask(umask)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys([*NAMES, RECORD], 0o640) | {"README.md": 0o600}


@pytest.mark.parametrize("move", range(3, 8))
def test_an_interruption_leaves_no_mix_to_load_and_can_be_repeated(released, monkeypatch, move):
    def interrupt(*_):
        raise KeyboardInterrupt

    before_call(monkeypatch.setattr, "pathlib.Path.replace", move, interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_whole(released, writer("new"), overwrite=True)
    assert not (released / "config.json").exists()
    write_whole(released, writer("newer"), overwrite=True)
    assert texts(released) == dict.fromkeys(NAMES, "newer")


def test_a_second_writer_is_refused(tmp_path):
    def write(staged: Path):
        with pytest.raises(UserError, match="Another run"):
            write_whole(tmp_path, writer("second"), overwrite=True)
        writer("first")(staged)

    write_whole(tmp_path, write, overwrite=False)
    assert texts(tmp_path) == dict.fromkeys(NAMES, "first")
