import pytest
from servers import running, save_model

from vanilla_transformer import Translator


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("english"))


@pytest.fixture(scope="session")
def alone(english):
    """What the server's answers are compared with."""
    return Translator.from_pretrained(english, device="cpu")


@pytest.fixture(scope="session")
def server(english, tmp_path_factory):
    with running(english, save_model(tmp_path_factory.mktemp("arabic"), "ara", "zho")) as server:
        yield server
