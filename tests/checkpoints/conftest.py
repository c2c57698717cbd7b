import shutil

import pytest
from short_translations import short_model
from toy_checkpoints import toy_tokenizer

from vanilla_transformer.checkpoints.saving import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Random weights, saved as `train` saves them. Tests only read it."""
    folder = tmp_path_factory.mktemp("saved")
    save_model(short_model(), toy_tokenizer(), folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")
