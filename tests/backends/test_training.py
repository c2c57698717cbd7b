"""The training kernels against torch's operators."""

import multiprocessing
import runpy
import sys
import types
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from toy_models import gradients, toy_batch, toy_model

from vanilla_transformer.backends.stand_ins import (
    functions,
    launching,
    layer_parts,
    layers,
    linears,
    memory,
    precision,
)
from vanilla_transformer.backends.stand_ins.linears import KernelProducts
from vanilla_transformer.backends.stand_ins.precision import int16_products
from vanilla_transformer.runtime.products.packed import Kind
from vanilla_transformer.runtime.products.selecting import processor


@pytest.fixture(autouse=True, params=[1, 2], ids="{} threads".format)
def kernels_at_any_size(request, monkeypatch):
    monkeypatch.setattr(launching, "SMALLEST_KERNEL_INPUT", 1)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def step(model, batch):
    loss = model(**batch, num_items_in_batch=(batch["labels"] != -100).sum()).loss
    return loss, gradients(model, loss)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"d_k": 40, "d_v": 8, "output_bias": True},
        {"num_heads": 1},
        {"d_model": 21, "num_heads": 3, "d_k": 5, "d_v": 19, "d_ff": 7},
    ],
    ids=str,
)
def test_kernels_equal_torch(settings, monkeypatch):
    monkeypatch.setattr(precision, "beats_torch_in_fp32", lambda: True)
    model, batch = toy_model(**settings).train(), toy_batch((5, 19, 0, 1, 8), (17, 3, 6, 0, 1))
    launched = set()
    for module in (functions, linears):
        monkeypatch.setattr(
            module, "launch", lambda kernel, *rest: (launched.add(kernel), launching.launch(kernel, *rest))
        )
    actual = step(model, batch)
    assert len(launched) == 6
    launched.clear()
    model.config._attn_implementation = "eager"
    with int16_products():
        assert_close(actual, step(model, batch))
    assert not launched


@pytest.mark.parametrize("frozen", ["nothing", "k_proj", "proj.weight", "encoder"])
def test_a_whole_layer_equals_its_parts(frozen, monkeypatch):
    monkeypatch.setattr(precision, "beats_torch_in_fp32", lambda: True)
    model, batch = toy_model(dropout=0.2, d_k=16, d_v=32).train(), toy_batch()
    for name, weight in model.named_parameters():
        weight.requires_grad_(frozen not in name)
    calls, layer = [], layers.layer
    monkeypatch.setattr(layers, "layer", lambda *arguments: calls.append(1) or layer(*arguments))

    def seeded_step():
        torch.manual_seed(1)
        loss = model(**batch).loss
        return loss, torch.autograd.grad(
            loss, [weight for weight in model.parameters() if weight.requires_grad]
        )

    whole = seeded_step()
    monkeypatch.setattr(layer_parts, "LARGEST_JOINED_WEIGHT", 0)
    assert_close(whole, seeded_step())
    assert len(calls) == model.config.encoder_layers + model.config.decoder_layers


def test_fused_dropout_has_its_rate_and_the_same_mask_both_ways():
    norm = toy_model(dropout=0.3).model.encoder.layers[0].feed_forward_norm.train()
    x, update = (torch.randn(8000, 32, requires_grad=True) for _ in range(2))
    direction = torch.randn(8000, 32)
    out = functions.add_norm(x, update, norm.weight, norm.bias, norm.eps, 0.3)
    x_gradient, update_gradient = torch.autograd.grad(out, (x, update), direction)
    kept = (update_gradient != 0).float()
    assert kept.mean().item() == pytest.approx(0.7, abs=0.005)
    assert torch.corrcoef(kept.T).fill_diagonal_(0).abs().max() < 0.06
    expected = torch.nn.functional.layer_norm(x + update * kept / 0.7, (32,), norm.weight, norm.bias)
    assert_close(out, expected, atol=1e-4, rtol=1e-4)
    assert_close(x_gradient, torch.autograd.grad(expected, x, direction)[0], atol=1e-4, rtol=1e-4)
    assert not torch.equal(functions.add_norm(x, update, norm.weight, norm.bias, norm.eps, 0.3), out)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_dropout(reentrant):
    model, batch = toy_model(dropout=0.2).train(), toy_batch()
    torch.manual_seed(1)
    expected = step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_close(step(model, batch), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_of_the_users_own_gives_the_gradient_of_the_loss(reentrant):
    model, batch = toy_model(dropout=0.2, activation="gelu").train(), toy_batch()
    layer = model.model.decoder.layers[1]
    layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=reentrant)

    def seeded_step():
        torch.manual_seed(1)
        return step(model, batch)

    name, bias = "model.decoder.layers.1.feed_forward.fc2.bias", layer.feed_forward.fc2.bias
    loss, gradient = seeded_step()
    bias.data += 0.01 * gradient[name] / gradient[name].norm()
    assert (seeded_step()[0] - loss).item() == pytest.approx(0.01 * gradient[name].norm().item(), rel=0.05)


def test_a_damaged_kernel_cache_is_compiled_again(tmp_path):
    (tmp_path / "small.py").write_text(
        "from numba import prange\n"
        "from vanilla_transformer.runtime.simd.compiling import parallel_kernel\n"
        "@parallel_kernel\n"
        "def total(threads, count):\n"
        "    result = 0\n"
        "    for number in prange(count):\n"
        "        result += number\n"
        "    return result\n"
    )

    def compiles():
        kernel = runpy.run_path(str(tmp_path / "small.py"), run_name="small")["total"]
        assert launching.launch(kernel, 5) == 10
        return bool(kernel.stats.cache_misses)

    sys.modules["small"] = types.ModuleType("small")  # Numba's cache looks for the kernel's module
    try:
        assert compiles() and not compiles()
        (code,) = tmp_path.glob("__pycache__/*.nbc")
        code.write_bytes(code.read_bytes()[:2000] + bytes(4096) + code.read_bytes()[6096:])
        assert compiles() and not compiles()
    finally:
        del sys.modules["small"]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_still_trains():
    model, batch = toy_model().train(), toy_batch()
    expected, _ = step(model, batch)

    def in_child():
        torch.set_num_threads(1)  # torch's own threads do not follow a fork either
        assert_close(model(**batch).loss, expected)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_label_outside_the_vocabulary_is_an_error():
    model, batch = toy_model().train(), toy_batch()
    batch["labels"][0, -1] = 37
    with pytest.raises(IndexError, match="37 tokens"):
        step(model, batch)


@pytest.mark.parametrize("slice_limit", [0, 2**30], ids=["whole", "sliced"])
@pytest.mark.parametrize("rectify", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 37, 265), (50, 3, 513), (302, 17, 16), (513, 300, 40)], ids=str
)
@pytest.mark.parametrize(("kind", "error"), [(Kind.FP32, 1e-6), (Kind.INT16, 2e-4), (Kind.BF16, 8e-3)])
def test_products_at_awkward_sizes(kind, error, shape, rectify, slice_limit, monkeypatch):
    if kind == Kind.BF16 and kind not in processor().dots:
        pytest.skip("this processor's record has no bf16")
    monkeypatch.setattr(linears, "LARGEST_SLICED_WEIGHTS", slice_limit)
    monkeypatch.setattr(memory, "SMALLEST_PLAIN_BLOCK", 0)

    def assert_product(actual, left, right, where=True):
        bound = error * left.norm(dim=1)[:, None] * right.norm(dim=1)
        assert (((actual - left @ right.T).abs() <= bound) | ~torch.as_tensor(where)).all()

    tokens, outputs, inputs = shape
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs)
    gradient = torch.randn(tokens, outputs) * torch.logspace(-8, 4, tokens)[:, None]
    weight[0] = x[-1]  # parallel lines come closest to overflow
    read = x.relu() if rectify else x
    products = KernelProducts(kind, weight.requires_grad_(), None, after_relu=rectify)
    out, kept = products.output(read)
    assert torch.equal(KernelProducts(kind, weight, None, before_relu=True).output(read)[0], out.relu())
    for_x, for_weight, for_bias = products.gradients(gradient, kept)
    assert_product(out, read, weight)
    assert_product(for_x, gradient, weight.T, where=x > 1e-3 if rectify else True)
    assert (for_x[x <= 0] == 0).all() == rectify or (x > 0).all()
    assert_product(for_weight, gradient.T, read.T)
    assert_product(products.gradients(gradient, kept, for_weight)[1] / 2, gradient.T, read.T)
    assert_product(for_bias[:, None], gradient.T, torch.ones(1, tokens))
    products.trains_weight = False
    frozen = products.gradients(gradient, kept)
    assert torch.equal(frozen[0], for_x) and frozen[1] is None
    x[0, 0] = torch.nan
    assert products.output(x)[0][0].isnan().all()


@pytest.mark.parametrize(("activation", "tolerance"), [("swish", 5e-3), ("relu", 5e-2)])  # a kink can flip
def test_int16_gradients_are_close_and_evaluation_is_exact(activation, tolerance):
    model, batch = (
        toy_model(output_bias=True, activation=activation).train(),
        toy_batch((40, 30, 9), (290, 21, 7)),
    )
    loss, expected = step(model, batch)
    logits = model.eval()(**batch).logits
    with int16_products():
        assert torch.equal(model(**batch).logits, logits)
        rounded_loss, actual = step(model.train(), batch)
    assert not any("forward" in vars(module) for module in model.modules())
    assert_close(rounded_loss, loss, atol=1e-3, rtol=0)
    for name, gradient in expected.items():
        if "k_proj.bias" not in name:  # zero but for rounding
            assert 0 < (actual[name] - gradient).norm() < tolerance * gradient.norm(), name


def test_int16_gradients_without_a_label_are_zero():
    model, batch = toy_model().train(), toy_batch()
    batch["labels"][:] = -100
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    try:
        with int16_products():
            _, actual = step(model, batch)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(gradient.any() for gradient in actual.values())


def test_torchs_default_device_does_not_matter():
    model, batch = toy_model(dropout=0.2).train(), toy_batch()
    with int16_products():
        torch.manual_seed(0)
        expected = step(model, batch)
        torch.manual_seed(0)
        with torch.device("meta"):  # stands in for a GPU
            actual = step(model, batch)
    assert_close(actual, expected)
