import pytest
from short_translations import short_model
from toy_checkpoints import save_checkpoint

from vanilla_transformer.translation.translator import Translator


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Random weights, and translations short enough to be quick."""
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), short_model())


@pytest.fixture(scope="session")
def translator(checkpoint):
    return Translator.from_pretrained(checkpoint, device="cpu")
