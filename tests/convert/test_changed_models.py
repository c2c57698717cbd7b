"""The other formats store no code, so a model that computes something else must not be converted."""

import pytest
import torch
from marian_checkpoints import save_marian
from peft import LoraConfig, get_peft_model
from torch import nn
from toy_models import SIZES, toy_model

from vanilla_transformer import (
    UserError,
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
)
from vanilla_transformer.convert.ctranslate2 import save_ctranslate2
from vanilla_transformer.convert.marian import to_marian
from vanilla_transformer.convert.run import convert

pytest.importorskip("ctranslate2")


def to_ctranslate2(model, folder):
    save_ctranslate2(model, folder, [str(token) for token in range(SIZES["vocab_size"])])


def wrap(patch, module, change, method="forward"):
    """Patch the module's class, which has the effect of an edit to its source."""
    original = getattr(type(module), method)
    patch.setattr(type(module), method, lambda self, *given: change(original.__get__(self), *given))


def halved_positions(model, patch):
    wrap(patch, model.model.encoder.embed_positions, lambda forward, positions: forward(positions) / 2)


def late_positions_alike(model, patch):
    wrap(patch, model.model.encoder.embed_positions, lambda forward, at: forward(at.clamp(max=100)))


def scaled_residual(model, patch):
    wrap(patch, model.model.encoder.layers[0].feed_forward_norm, lambda forward, x, y: forward(1.5 * x, y))


def pre_norm(model, patch):
    layer = model.model.encoder.layers[0]

    def forward(x, scope):
        normed = nn.LayerNorm.forward(layer.self_attention_norm, x)
        x = x + layer.self_attention(normed, normed, scope)
        return x + layer.feed_forward(nn.LayerNorm.forward(layer.feed_forward_norm, x))

    layer.forward = forward


def attention_temperature(model, patch):
    for name, module in model.named_modules():
        if name.endswith("q_proj"):
            module.register_forward_hook(lambda _, inputs, queries: queries / 2)


def further_weights(model, patch):
    model.model.decoder.layers[0].feed_forward.activation = nn.PReLU()


def fewer_weights(model, patch):
    model.model.decoder.layers[0].feed_forward.fc1.bias = None


@pytest.mark.parametrize(
    "change",
    [
        *(halved_positions, late_positions_alike, scaled_residual, pre_norm, attention_temperature),
        *(further_weights, fewer_weights),
    ],
)
@pytest.mark.parametrize("trained", [True, False])
def test_both_exports_refuse_a_changed_model(tmp_path, monkeypatch, change, trained):
    model = toy_model()
    if not trained:  # its small weights make a change hardest to see
        model = VanillaTransformerForConditionalGeneration(VanillaTransformerConfig(**SIZES))
    change(model, monkeypatch)
    with pytest.raises(UserError, match="Marian computes the paper's model, and this one does not"):
        to_marian(model)
    with pytest.raises(UserError, match="CTranslate2 computes the paper's model, and this one does not"):
        to_ctranslate2(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_changed_learned_positions_are_refused(tmp_path, monkeypatch):
    model = toy_model(learned_positions=True, max_position_embeddings=8)
    to_ctranslate2(model, tmp_path)
    scaled_residual(model, monkeypatch)
    with pytest.raises(UserError, match="this one does not"):
        to_ctranslate2(model, tmp_path)


def test_an_edited_package_imports_nothing(tmp_path, monkeypatch):
    scaled_residual(toy_model(), monkeypatch)
    with pytest.raises(UserError, match="this one does not"):
        convert(save_marian(tmp_path / "marian"), tmp_path / "ours")


def test_an_unmerged_adapter_is_named():
    with pytest.raises(UserError, match="merge_and_unload"):
        to_marian(get_peft_model(toy_model(), LoraConfig(target_modules=["q_proj"])))


def test_a_subclass_that_computes_the_same_is_exported_and_left_as_it_was():
    class WithSpareHead(VanillaTransformerForConditionalGeneration):
        def __init__(self, config):
            super().__init__(config)
            self.length_head = nn.Linear(config.d_model, 1)

    model = WithSpareHead(VanillaTransformerConfig(**SIZES)).bfloat16().train()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert to_marian(model).dtype == torch.bfloat16
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())
