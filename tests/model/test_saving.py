"""What `save_pretrained` does to the folder that it is given."""

import os
import stat

import pytest
from toy_models import toy_model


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
