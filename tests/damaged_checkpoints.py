"""Changing a checkpoint's files, and checking how the loader refuses it."""

import json

import pytest

from vanilla_transformer import UserError
from vanilla_transformer.checkpoints.loading import load_checkpoint


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def assert_refused(folder, message, load=load_checkpoint):
    with pytest.raises(UserError, match=message) as refusal:
        load(folder)
    assert "\n" not in str(refusal.value)
