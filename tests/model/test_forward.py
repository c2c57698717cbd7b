"""forward(): each fast path against the plain one, and what outputs must not depend on."""

import peft
import pytest
import torch
from torch.testing import assert_close
from toy_models import PAD, gradients, padded, sentences, toy_batch, toy_model

from vanilla_transformer.backends.stand_ins import fused_loss
from vanilla_transformer.model.hf_caches import CACHE_NAME


def label_count(batch):
    return (batch["labels"] != -100).sum()


@pytest.mark.parametrize(
    "settings", [{}, {"output_bias": True, "d_k": 8}, {"learned_positions": True}], ids=str
)
@pytest.mark.parametrize("fused", [False, True])
def test_packed_equals_padded(settings, fused, monkeypatch):
    monkeypatch.setitem(fused_loss.CHUNK_ROWS, "cpu", 5)
    model, batch = toy_model(**settings).double(), toy_batch()
    batch["labels"][0, 2] = -100  # an ignored label inside a sentence is still read by later positions
    plain = model(**batch).loss
    packed = model.train()(**batch, **({"num_items_in_batch": label_count(batch)} if fused else {})).loss
    assert_close(packed, plain)
    assert_close(gradients(model, packed), gradients(model, plain))


@pytest.mark.parametrize("hidden_position", [1, 6])
def test_packing_respects_a_decoder_mask(hidden_position):
    model, batch = toy_model(), toy_batch()
    batch["decoder_attention_mask"] = torch.ones_like(batch["labels"])
    batch["decoder_attention_mask"][1, hidden_position] = 0
    assert_close(model.train()(**batch).loss, model.eval()(**batch).loss)


def test_training_sees_real_tokens_only():
    model, batch, rows = toy_model().train(), toy_batch(), []
    for stack in (model.model.encoder, model.model.decoder):
        stack.layers[0].feed_forward.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(**batch)
    assert rows == [batch["attention_mask"].sum(), label_count(batch)]


def test_only_the_training_step_skips_logits():
    model, batch = toy_model().train(), toy_batch()
    assert model(**batch).logits.shape == (3, 7, 37)
    assert model(**batch, num_items_in_batch=16).logits is None
    assert model.eval()(**batch, num_items_in_batch=16).logits is not None
    assert toy_model(always_return_logits=True).train()(**batch, num_items_in_batch=16).logits is not None


def test_accumulated_parts_equal_the_whole():
    model, batch = toy_model().train(), toy_batch()
    parts = [{name: rows[part] for name, rows in batch.items()} for part in (slice(1), slice(1, 3))]
    total = sum(model(**part, num_items_in_batch=label_count(batch)).loss for part in parts)
    assert_close(gradients(model, total), gradients(model, model(**batch).loss))


def test_fused_loss_under_autocast_is_close():
    model, batch = toy_model().train(), toy_batch()
    expected = gradients(model, model(**batch).loss)["model.encoder.embed_tokens.weight"]
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch, num_items_in_batch=label_count(batch)).loss
    actual = gradients(model, loss)["model.encoder.embed_tokens.weight"]
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("cache_argument", ["cache", "past_key_values"])
def test_cached_equals_uncached(cache_argument):
    model, source, target = toy_model(), toy_batch()["input_ids"], padded(sentences([6, 6, 6]))
    cache, logits = None, []
    for tokens in target.split([2, 1, 3], dim=1):
        output = model(source, decoder_input_ids=tokens, **{cache_argument: cache})
        cache = output[CACHE_NAME]
        logits.append(output.logits)
    assert_close(torch.cat(logits, dim=1), model(source, decoder_input_ids=target, use_cache=False).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(side):
    model, sources, target = toy_model(), sentences([3, 9]), padded(sentences([4, 4]))
    together = model(padded(sources, side=side), decoder_input_ids=target).logits  # no mask given
    assert_close(together[:1], model(padded(sources[:1]), decoder_input_ids=target[:1]).logits)


def test_later_target_tokens_change_nothing_before_them():
    model, source, target = toy_model(), padded(sentences([5])), padded(sentences([6]))
    before = model(source, decoder_input_ids=target).logits
    target[0, 4] = 1
    after = model(source, decoder_input_ids=target).logits
    assert_close(after[:, :4], before[:, :4])
    assert not torch.allclose(after[:, 5], before[:, 5])


@pytest.mark.parametrize("options", [{}, {"output_attentions": True}, {"num_items_in_batch": 3}], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("others", [0, 1])
def test_rows_of_padding_stay_finite(options, training, others):
    model, batch = toy_model().train(training), toy_batch()
    batch["attention_mask"][others:] = 0
    batch["labels"][2 * others :] = -100
    output = model(**batch, **options)
    assert output.loss.isfinite() and (output.logits is None or output.logits.isfinite().all())
    assert all(gradient.isfinite().all() for gradient in gradients(model, output.loss).values())


def test_attention_maps_and_hidden_states():
    model, batch = toy_model(), toy_batch()
    output = model(**batch, output_attentions=True, output_hidden_states=True)
    assert_close(output.logits, model(**batch).logits)
    assert [tuple(weights.shape) for weights in output.encoder_attentions] == [(3, 2, 9, 9)] * 2
    assert [tuple(weights.shape) for weights in output.cross_attentions] == [(3, 2, 7, 9)] * 3
    assert_close(output.cross_attentions[0][0, :, :, :5].sum(-1), torch.ones(2, 7))
    assert output.decoder_attentions[0].triu(1).count_nonzero() == 0
    assert (len(output.encoder_hidden_states), len(output.decoder_hidden_states)) == (3, 4)


def test_embeddings_and_encoder_outputs_as_input():
    model, source, target = toy_model(), toy_batch()["input_ids"], padded(sentences([4, 4, 4]))
    expected, mask, embed = (
        model(source, decoder_input_ids=target).logits,
        source != PAD,
        model.get_input_embeddings(),
    )
    assert_close(
        model(None, mask, inputs_embeds=embed(source), decoder_inputs_embeds=embed(target)).logits, expected
    )
    encoded = model.get_encoder()(source, return_dict=False)
    assert_close(model(None, mask, target, encoder_outputs=encoded, return_dict=False)[0], expected)


def test_long_input_in_bf16_keeps_its_positions():
    model, source = toy_model(), padded(sentences([1500]))
    expected = model.get_encoder()(source, output_hidden_states=True).hidden_states[0]
    actual = model.bfloat16().get_encoder()(source, output_hidden_states=True).hidden_states[0]
    assert_close(actual.float(), expected, atol=0.05, rtol=0.02)


def test_learned_positions_refuse_longer_input():
    with pytest.raises(ValueError, match="max_position_embeddings=8"):
        toy_model(learned_positions=True, max_position_embeddings=8)(**toy_batch())


def test_training_with_a_tuned_prefix_equals_evaluation():
    config = peft.PrefixTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=4, num_layers=3)
    model, batch = peft.get_peft_model(toy_model(), config), toy_batch()
    assert_close(model.train()(**batch).loss, model.eval()(**batch).loss)


def test_labels_of_another_shape_are_refused():
    batch, target = toy_batch(), padded(sentences([9, 9, 9]))
    batch |= {"decoder_input_ids": target, "decoder_attention_mask": target != PAD}
    with pytest.raises(ValueError, match="labels have shape"):
        toy_model().train()(**batch, num_items_in_batch=16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_keep_the_loss_in_float32(dtype):
    model, batch = toy_model(output_bias=True).train(), toy_batch()
    expected = model(**batch, num_items_in_batch=70_001).loss  # more than float16 holds
    loss = model.to(dtype)(**batch, num_items_in_batch=70_001).loss
    assert_close(loss, expected, atol=0, rtol=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())
