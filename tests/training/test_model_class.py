"""`train` on a subclass of the model."""

import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from training_runs import MODEL, before_call, same_weights, toy_train, weights

from vanilla_transformer import (
    UserError,
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
)
from vanilla_transformer.checkpoints.loading import load_checkpoint

STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"
SHAPES = [(), (3,), (1, 5), (5, 1), (4, 4), (2, 3, 4)]


class GainConfig(VanillaTransformerConfig):
    gain: float = 1.0


class WithGain(VanillaTransformerForConditionalGeneration):
    """It has a setting of its own, and the stock model's weights."""

    config_class = GainConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.encoder.layers[0].register_forward_hook(lambda _, inputs, output: output * config.gain)


class WithExtras(WithGain):
    """It has parameters of every shape, inside and outside the layers, and a counter."""

    def __init__(self, config):
        super().__init__(config)
        layer = self.model.encoder.layers[0]
        for owner in (self, layer):
            owner.extras = nn.ParameterList(torch.ones(shape) for shape in SHAPES)
        self.register_buffer("counter", torch.tensor(7))
        layer.register_forward_hook(self.add_extras)

    def add_extras(self, layer, inputs, output):
        return output + sum(extra.mean() - 1 for extra in [*self.extras, *layer.extras]) * output.sin()


OPTIONS = {"model_class": WithExtras, "model_settings": MODEL | {"gain": 1.5}, "weight_decay": 0.0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subclass")
    toy_train(folder, **OPTIONS)
    return folder


def test_a_subclass_trains_all_its_parameters_and_loads_as_itself(trained):
    model, _ = load_checkpoint(trained)
    assert type(model) is WithExtras and model.config.gain == 1.5 and model.counter == 7
    extras = [weight for name, weight in model.named_parameters() if "extras" in name]
    assert len(extras) == 2 * len(SHAPES) and all((weight != 1).all() for weight in extras)
    card = (trained / "README.md").read_text()
    assert "WithExtras" in card and "```" not in card
    assert not (trained / Path(__file__).name).exists()


def test_resuming_needs_the_same_class_and_is_exact(trained, tmp_path, monkeypatch):
    before_call(monkeypatch.setattr, STEP, 18, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        toy_train(tmp_path, **OPTIONS)
    with pytest.raises(UserError, match="differs in model_class"):
        toy_train(tmp_path, **OPTIONS | {"model_class": WithGain})
    toy_train(tmp_path, **OPTIONS)
    assert same_weights(tmp_path, trained)


def test_fine_tuning_keeps_the_saved_class(trained, tmp_path):
    toy_train(tmp_path, from_checkpoint=trained, max_steps=2)
    model, _ = load_checkpoint(tmp_path)
    assert type(model) is WithExtras and model.config.gain == 1.5


def test_a_subclass_starts_from_weights_that_fit(good, tmp_path):
    tuned = tmp_path / "tuned"
    toy_train(tuned, from_checkpoint=good, model_class=WithGain, model_settings={"gain": 1.1}, max_steps=2)
    model, _ = load_checkpoint(tuned)
    assert type(model) is WithGain and (model.config.gain, model.config.target_language) == (1.1, "zh")
    torch.testing.assert_close(weights(tuned), weights(good), atol=0.01, rtol=0)


def test_weights_that_do_not_fit_are_refused(good, trained, tmp_path):
    for base, model_class, words in ((good, WithExtras, "missing"), (trained, WithGain, "left over")):
        with pytest.raises(UserError, match=f"do not fit {model_class.__name__} .{words}: counter"):
            toy_train(tmp_path / "tuned", from_checkpoint=base, model_class=model_class)
    assert not (tmp_path / "tuned").exists()
