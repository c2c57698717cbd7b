import json
import shutil

import pytest
import torch
from damaged_checkpoints import edit_json
from training_runs import weights

from vanilla_transformer import UserError, average_checkpoints
from vanilla_transformer.checkpoints.loading import load_checkpoint


def test_the_average_is_the_mean_and_overwrites_nothing(unbroken, tmp_path):
    paths = [unbroken / "checkpoint-10", unbroken / "checkpoint-20", unbroken]
    average_checkpoints(paths, tmp_path)
    load_checkpoint(tmp_path)
    each = [weights(path) for path in paths]
    torch.testing.assert_close(weights(tmp_path), {name: sum(w[name] for w in each) / 3 for name in each[0]})
    with pytest.raises(UserError, match="already holds a model"):
        average_checkpoints(paths[:1], tmp_path)


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", lambda config: config.update(activation="gelu"), "differ in activation"),
        ("tokenizer.json", swap_two_tokens, "differ in vocabulary"),
    ],
)
def test_different_models_of_the_same_shape_are_refused(unbroken, tmp_path, file, change, words):
    other = shutil.copytree(unbroken / "checkpoint-10", tmp_path / "other")
    content = json.loads((other / file).read_text("utf-8"))
    change(content)
    (other / file).write_text(json.dumps(content), "utf-8")
    edit_json(other / "config.json", tokenizer_fingerprint=None)  # older checkpoints have none
    with pytest.raises(UserError, match=words):
        average_checkpoints([unbroken, other], tmp_path / "mean")
    assert not (tmp_path / "mean").exists()
