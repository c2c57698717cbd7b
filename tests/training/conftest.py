import shutil

import pytest
from training_runs import FIXTURES, toy_train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of a finished toy run that kept its checkpoints. Tests only read it."""
    folder = tmp_path_factory.mktemp("unbroken") / "model"
    toy_train(folder, save_steps=10, logging_steps=1, report_to="none")
    return folder


@pytest.fixture
def good(tmp_path):
    """A folder with a model that translates, as an earlier release wrote it."""
    return shutil.copytree(FIXTURES / "finished", tmp_path / "good")
