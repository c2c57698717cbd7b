"""The GPU's training kernels against the model's own code."""

import pytest
import torch
from gpu_models import DEVICE, gpu_kernels, needs_a_gpu, on_the_device, twins  # noqa: F401
from torch import nn
from toy_models import PAD, gradients, padded, sentences, toy_batch

from vanilla_transformer import describe_backend
from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.mirrored import to_device
from vanilla_transformer.backends.stand_ins import fused_loss
from vanilla_transformer.backends.stand_ins.lending import stand_ins_of
from vanilla_transformer.model.transformer import Encoder

pytestmark = pytest.mark.usefixtures("gpu_kernels")

# With sentences that span tiles, an empty source and an empty target.
AWKWARD = (70, 7, 1, 0, 23), (9, 66, 0, 5, 17)


def training_twins(**settings):
    return [model.train() for model in twins(**settings)]


def loss_of(model, batch, dtype=torch.float32):
    """A sum, which spares fp16 a loss scale."""
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        return model(**on_the_device(batch), num_items_in_batch=1).loss


def kernels_of(model):
    """None if they have not run."""
    return stand_ins_of(model)[0].training


def assert_same_step(fast, plain, loss, plain_loss, tolerance=1e-4):
    assert abs(loss - plain_loss) < tolerance * abs(plain_loss)
    actual, expected = gradients(fast, loss), gradients(plain, plain_loss)
    floor = 1e-2 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < tolerance * max(floor, gradient.norm()), name


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"d_model": 24, "d_ff": 300, "num_heads": 3, "d_k": 5, "d_v": 20, "activation": "gelu"},
        {"learned_positions": True, "max_position_embeddings": 70, "tie_word_embeddings": False},
        {"activation": "swish", "output_bias": True, "decoder_start_token_id": PAD, "label_smoothing": 0.0},
    ],
    ids=["paper", "odd sizes", "learned positions", "OPUS-MT"],
)
def test_a_step_equals_the_plain_one(settings, monkeypatch):
    monkeypatch.setattr(fused_loss, "LARGE_CHUNK_ROWS", 40)
    monkeypatch.setattr(fused_loss, "CHUNK_ROWS", {})
    (fast, plain), batch = training_twins(**settings), toy_batch(*AWKWARD)
    batch["labels"][1, 3] = -100
    assert_same_step(fast, plain, loss_of(fast, batch), loss_of(plain, batch))
    assert kernels_of(fast)


@needs_a_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.05)], ids=str)
@pytest.mark.parametrize("d_model", [128, 256])
def test_a_step_in_half_precision_is_near_the_plain_one(dtype, tolerance, d_model):
    (fast, plain), batch = training_twins(d_model=d_model, vocab_size=9001), toy_batch(*AWKWARD)
    for _ in range(3):  # done, recorded, replayed
        assert_same_step(fast, plain, loss_of(fast, batch, dtype), loss_of(plain, batch), tolerance)
    assert kernels_of(fast)


def test_batches_of_any_size_follow_the_present_weights():
    fast, plain = training_twins()
    for seed, lengths in enumerate([(5, 9), (8, 2), (3,), (40, 41), (2, 2), (6, 6, 6)]):
        batch = toy_batch(lengths, lengths[::-1], seed)
        assert_same_step(fast, plain, loss_of(fast, batch), loss_of(plain, batch))
        for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
            theirs.data -= 0.003 * theirs.grad
            ours.data = theirs.data.clone() if seed == 2 else ours.data.copy_(theirs.data)
    assert kernels_of(fast).recorded.capacity == 128


def test_two_passes_can_await_their_backward_pass_and_it_can_run_twice():
    (fast, plain), batches = training_twins(), [toy_batch(seed=seed) for seed in (0, 5)]
    for _ in range(3 if DEVICE == "cuda" else 1):
        losses = [sum(loss_of(model, batch) for batch in batches) for model in (fast, plain)]
        losses[0].backward(retain_graph=True)
        assert not kernels_of(fast).recorded.is_free()
        assert_same_step(fast, plain, *losses)
        assert kernels_of(fast).recorded.is_free()


def test_a_loss_of_ones_own_reaches_logits_and_memory_with_padding_on_the_left():
    fast, plain = training_twins()
    source, target = padded(sentences([4, 9]), side="left"), padded(sentences([6, 3], seed=1))
    outputs = [model(source.to(DEVICE), decoder_input_ids=target.to(DEVICE)) for model in (fast, plain)]
    losses = [
        output.logits.square().sum() + output.encoder_last_hidden_state.exp().sum() for output in outputs
    ]
    assert_same_step(fast, plain, *losses)
    assert kernels_of(fast)


def test_dropout_has_its_rate_and_the_same_mask_on_the_way_back():
    operations = support.gpu_module("operations")
    seeds = torch.tensor([7, 12345], dtype=torch.int32, device=DEVICE)
    x, update, gradient = torch.randn(3, 200, 100, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    norm, masks = nn.LayerNorm(100, device=DEVICE), []
    for site in (0, 1):
        noise, total, sums = operations.Noise(seeds, site, 0.3), update.clone(), x.new_zeros(3, 100)
        out = operations.add_norm(x, total, (norm.weight, norm.bias), norm.eps, noise)
        masks.append(total != x)
        inputs = x.clone().requires_grad_(), update.clone().requires_grad_()
        expected = norm(inputs[0] + inputs[1] * masks[-1] / 0.7)
        found = operations.add_norm_backward(gradient, total, norm.weight, norm.eps, noise, tuple(sums))
        torch.testing.assert_close(
            (out, *found), (expected, *torch.autograd.grad(expected, inputs, gradient))
        )
    for others in (
        masks[0],
        masks[0] & masks[1],
        masks[0][1:] & masks[0][:-1],
        masks[0][:, 1:] & masks[0][:, :-1],
    ):
        assert abs(others.float().mean() - (0.7 if others is masks[0] else 0.49)) < 0.012


def test_with_dropout_the_gradient_is_that_of_the_loss_and_a_seed_repeats_it():
    (model, _), batch = training_twins(dropout=0.2, activation="swish"), toy_batch()

    def seeded_loss(seed=0):
        torch.manual_seed(seed)
        return loss_of(model, batch)

    found = gradients(model, seeded_loss())
    length = torch.cat([gradient.flatten() for gradient in found.values()]).norm()
    losses = []
    for step in (0.01, -0.02):
        for name, weight in model.named_parameters():
            weight.data += step * found[name] / length
        losses.append(seeded_loss().item())
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(length.item(), rel=0.01)
    assert abs(seeded_loss(1).item() - losses[1]) > 0.01


def test_a_part_in_evaluation_mode_drops_nothing():
    (fast, plain), batch = training_twins(dropout=0.5), toy_batch()
    loss_of(fast, batch)
    for part in (*fast.modules(), *plain.modules()):
        part.training &= not isinstance(part, nn.Dropout)
    assert_same_step(fast, plain, loss_of(fast, batch), loss_of(plain, batch))
    assert kernels_of(fast)


def without_the_padding_mask(model, monkeypatch):
    def encode(self, source):
        return self.run_layers(self.embed(source), source, source.attending_to(source, None))

    monkeypatch.setattr(Encoder, "encode", encode)


def with_another_activation(model, monkeypatch):
    model.model.decoder.layers[1].feed_forward.activation = nn.Tanh()


def with_a_hook(model, monkeypatch):
    model.model.encoder.layers[0].register_forward_hook(lambda module, inputs, output: 2 * output)


def with_sparse_scaling(model, monkeypatch):
    model.model.encoder.embed_tokens.scale_grad_by_freq = True


@pytest.mark.parametrize(
    "change", [without_the_padding_mask, with_another_activation, with_a_hook, with_sparse_scaling]
)
def test_a_changed_model_runs_as_written(change, monkeypatch):
    (fast, plain), batch = training_twins(), toy_batch()
    for model in (fast, plain):
        change(model, monkeypatch)
    assert_same_step(fast, plain, loss_of(fast, batch), loss_of(plain, batch))
    assert "VanillaTransformerModel: as written" in describe_backend(fast)


@needs_a_gpu
@pytest.mark.parametrize(("is_changed", "switch"), [(False, "1"), (True, "1"), (False, "0")])
def test_a_step_on_a_mirrored_batch_never_waits(is_changed, switch, monkeypatch):
    monkeypatch.setenv(support.SWITCH, switch)
    model, _ = training_twins(dropout=0.1, learned_positions=True)
    if is_changed:
        with_another_activation(model, None)
    try:
        for step in range(5):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            batch = {name: to_device(ids, model.device) for name, ids in toy_batch(seed=step).items()}
            with torch.autocast("cuda", torch.bfloat16):
                model(**batch, num_items_in_batch=batch["labels"].ne(-100).sum()).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bool(kernels_of(model)) == (switch == "1" and not is_changed)
