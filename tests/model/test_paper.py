"""The model against the paper's numbers and against torch's own layers."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toy_models import PAD, padded, toy_batch, toy_model

from vanilla_transformer import (
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
    sinusoidal_table,
)
from vanilla_transformer.backends.stand_ins.dropout import cheap_dropout
from vanilla_transformer.model.scope import padding_mask


def test_worked_position_table():
    expected = [[0, 1, 0, 1], [0.84, 0.54, 0.01, 1.0], [0.91, -0.42, 0.02, 1.0], [0.14, -0.99, 0.03, 1.0]]
    assert_close(sinusoidal_table(len("想去新疆"), 4).round(decimals=2), torch.tensor(expected))


def test_late_positions_and_odd_widths_are_exact():
    angle = 99_999 / 10000 ** (2 / 5)
    assert sinusoidal_table(100_000, 5)[-1, 2:4].tolist() == pytest.approx(
        [math.sin(angle), math.cos(angle)], abs=1e-6
    )


def test_worked_padding_mask():
    ids = padded([list(map(ord, text)) for text in ("我想去新疆滑雪", "想去就去啊")])
    assert padding_mask(ids, PAD)[1].int().tolist() == [1, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(("preset", "count"), [("base", 63_082_496), ("big", 214_245_376)])
def test_parameter_counts(preset, count):
    with torch.device("meta"):
        model = VanillaTransformerForConditionalGeneration(VanillaTransformerConfig.from_preset(preset))
    assert model.num_parameters() == count


@pytest.mark.parametrize(
    "row",
    [{"num_heads": 1}, {"num_heads": 32}, {"d_k": 4}, {"label_smoothing": 0}, {"learned_positions": True}],
    ids=str,
)
def test_table_3_variations_train_and_decode(row):
    model, batch = toy_model(**row), toy_batch()
    model.train()(**batch).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.eval().generate(batch["input_ids"], min_new_tokens=4, max_new_tokens=4).shape == (3, 5)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("num_heads", 7),
        ("d_model", 0),
        ("d_ff", "8"),
        ("d_k", -1),
        ("dropout", 1.5),
        ("label_smoothing", -0.1),
        ("decoder_layers", 2.0),
        ("activation", "tanh"),
        ("pad_token_id", 37000),
        ("learned_positions", "no"),
    ],
)
def test_bad_config_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        VanillaTransformerConfig(**{field: value})


def torch_layer(ours):
    is_decoder = hasattr(ours, "cross_attention")
    layer = (nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer)(
        32, 2, 48, 0, batch_first=True
    )
    attentions = {"self_attn": ours.self_attention}
    norms = [ours.self_attention_norm, ours.feed_forward_norm]
    if is_decoder:
        attentions["multihead_attn"] = ours.cross_attention
        norms.insert(1, ours.cross_attention_norm)
    parts = {"linear1": ours.feed_forward.fc1, "linear2": ours.feed_forward.fc2}
    parts |= {f"norm{number}": norm for number, norm in enumerate(norms, 1)}
    parts |= {f"{name}.out_proj": attention.out_proj for name, attention in attentions.items()}
    state = {}
    for kind in ("weight", "bias"):
        state |= {f"{name}.{kind}": getattr(part, kind) for name, part in parts.items()}
        for name, a in attentions.items():
            state[f"{name}.in_proj_{kind}"] = torch.cat(
                [getattr(p, kind) for p in (a.q_proj, a.k_proj, a.v_proj)]
            )
    layer.load_state_dict(state)
    return layer


def test_whole_model_equals_torchs_layers():
    model, batch = toy_model(), toy_batch()
    source, target = batch["input_ids"], model.prepare_decoder_input_ids_from_labels(batch["labels"])
    table = model.lm_head.weight
    memory, x = (table[ids] * math.sqrt(32) + sinusoidal_table(ids.shape[1], 32) for ids in (source, target))
    for layer in model.model.encoder.layers:
        memory = torch_layer(layer)(memory, src_key_padding_mask=source == PAD)
    future = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
    for layer in model.model.decoder.layers:
        x = torch_layer(layer)(x, memory, future, memory_key_padding_mask=source == PAD)

    output = model(**batch)
    assert_close(output.encoder_last_hidden_state, memory)
    assert_close(output.logits, x @ table.T)
    assert_close(
        output.loss, nn.functional.cross_entropy((x @ table.T).mT, batch["labels"], label_smoothing=0.1)
    )


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3])
def test_dropout_has_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(999, 1001)
    dropped = cheap_dropout(x, rate)
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)
