"""A checkpoint loads as the class that it was saved from."""

import json

import pytest
import torch
from toy_models import SIZES, toy_batch, toy_model
from transformers import AutoModel, AutoModelForSeq2SeqLM

from vanilla_transformer import VanillaTransformerConfig, VanillaTransformerForConditionalGeneration


class ScaledConfig(VanillaTransformerConfig):
    logit_scale: float = 2.0


class ScaledLogits(VanillaTransformerForConditionalGeneration):
    config_class = ScaledConfig

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = output.logits * self.config.logit_scale
        return output


@pytest.fixture
def saved(tmp_path):
    model = ScaledLogits(ScaledConfig(**SIZES, logit_scale=3.0)).eval()
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize(
    "loader", [AutoModelForSeq2SeqLM, VanillaTransformerForConditionalGeneration, ScaledLogits]
)
def test_a_subclass_loads_as_itself(loader, saved, tmp_path):
    loaded = loader.from_pretrained(tmp_path)
    assert (type(loaded), type(loaded.config)) == (ScaledLogits, ScaledConfig)
    assert torch.equal(loaded(**toy_batch()).logits, saved(**toy_batch()).logits)


@pytest.mark.parametrize(
    "loader", [AutoModelForSeq2SeqLM, AutoModel, VanillaTransformerForConditionalGeneration]
)
def test_a_subclass_that_is_not_imported_is_refused_by_name(loader, saved, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["SomeoneElses"]}))
    with pytest.raises(ValueError, match="import the module that defines SomeoneElses"):
        loader.from_pretrained(tmp_path)


def test_a_subclass_may_start_from_the_stock_model(tmp_path):
    toy_model().save_pretrained(tmp_path)
    assert type(ScaledLogits.from_pretrained(tmp_path)) is ScaledLogits


def test_the_users_own_source_is_not_saved(saved, tmp_path):
    names = {file.name for file in tmp_path.glob("*.py")}
    assert "modeling.py" in names and "test_subclasses.py" not in names


class OwnStart(VanillaTransformerForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.set_early, self.set_late = torch.nn.Linear(2, 2), torch.nn.Linear(3, 3)
        torch.nn.init.ones_(self.set_early.bias)
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, torch.nn.Linear) and module.in_features == 3:
            torch.nn.init.ones_(module.bias)


def test_starting_weights_come_from_init_weights_and_give_way_to_saved_ones(tmp_path):
    model = OwnStart(VanillaTransformerConfig(**SIZES))
    assert (model.set_early.bias.tolist(), model.set_late.bias.tolist()) == ([0, 0], [1, 1, 1])
    model.set_late.bias.data += 1
    model.save_pretrained(tmp_path)
    assert OwnStart.from_pretrained(tmp_path).set_late.bias.tolist() == [2, 2, 2]
