import json
import shutil
from pathlib import Path

import pytest
import torch
from damaged_checkpoints import edit_json
from safetensors.torch import load_file, save_file
from training_runs import toy_train, weights

from vanilla_transformer import UserError, average_checkpoints
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.checkpoints.saving import save_model

EARLIER_RELEASE = Path(__file__).parent.parent / "fixtures/format_1"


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


def test_runs_with_other_seeds_are_refused_and_fine_tunings_of_one_model_are_not(unbroken, tmp_path):
    toy_train(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="come from unrelated runs"):
        average_checkpoints([unbroken, tmp_path / "other"], tmp_path / "mean")

    tuned = [tmp_path / "first", tmp_path / "second"]
    for seed, folder in enumerate(tuned):
        toy_train(folder, from_checkpoint=unbroken, seed=seed)
    average_checkpoints([unbroken, *tuned], tmp_path / "mean")
    assert weights(tmp_path / "mean").keys() == weights(unbroken).keys()


def test_models_that_share_a_start_but_not_their_features_are_refused(tmp_path):
    """Negating the values and the linear that reads them changes no output, but they cancel in a mean."""
    original = EARLIER_RELEASE / "finished"
    other, changed = shutil.copytree(original, tmp_path / "other"), weights(original)
    for name, weight in changed.items():
        if name.endswith(("v_proj.weight", "v_proj.bias", "out_proj.weight")):
            changed[name] = -weight
    save_file(changed, other / "model.safetensors")
    with pytest.raises(UserError, match="worse than each checkpoint"):
        average_checkpoints([original, other], tmp_path / "mean")


def test_checkpoints_of_the_earlier_release_average_with_their_successors(tmp_path):
    earlier = EARLIER_RELEASE / "interrupted/checkpoint-34"
    later = shutil.copytree(earlier, tmp_path / "later")
    model, tokenizer = load_checkpoint(earlier)
    model.load_state_dict(load_file(EARLIER_RELEASE / "resumed_weights.safetensors"), strict=False)
    save_model(model, tokenizer, later)
    average_checkpoints([earlier, later], tmp_path / "mean")
    expected = {name: (weight + weights(later)[name]) / 2 for name, weight in weights(earlier).items()}
    torch.testing.assert_close(weights(tmp_path / "mean"), expected)
