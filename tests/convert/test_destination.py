import errno

import pytest
from marian_checkpoints import save_marian
from toy_checkpoints import save_checkpoint
from transformers import AutoTokenizer, MarianTokenizer

from vanilla_transformer import UserError
from vanilla_transformer.cli import main
from vanilla_transformer.convert.run import convert


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    return save_marian(tmp_path / "marian")


def test_a_model_is_replaced_only_on_request_and_other_files_stay(tmp_path, source):
    folder = save_checkpoint(tmp_path / "ours")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(UserError, match="--overwrite"):
        convert(source, folder)
    assert contents(folder) == before

    main(["convert", str(source), str(folder), "--overwrite"])
    assert (folder / "notes.txt").read_text() == "mine" and not (folder / "tokenizer.json").exists()
    assert type(AutoTokenizer.from_pretrained(folder)) is MarianTokenizer


def test_neither_the_source_nor_a_file_is_a_destination(source):
    before = contents(source)
    for destination in (source, source / ".." / source.name, source / "vocab.json", source / "vocab.json/x"):
        with pytest.raises(UserError, match="destination"):
            convert(source, destination, overwrite=True)
    assert contents(source) == before


def test_a_full_disk_leaves_the_earlier_model(tmp_path, source, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(save_checkpoint(tmp_path / "ours"))
    monkeypatch.setattr(MarianTokenizer, "save_pretrained", fail)
    with pytest.raises(UserError, match="No space"):
        convert(source, tmp_path / "ours", overwrite=True)
    assert contents(tmp_path / "ours") == before
