"""Does a device compute what the CPU does? Each check raises AssertionError if not."""

import functools
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch.testing import assert_close

from vanilla_transformer import VanillaTransformerConfig, VanillaTransformerForConditionalGeneration

PAD, VOCABULARY = 1, 203
# The largest error allowed in the gradient of all weights, as a share of its length.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.03}


def seeded_model(device: str) -> Any:
    """Its matrices are enlarged, so that outputs depend on the source and few scores tie."""
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_ff": 128, "num_heads": 2, "encoder_layers": 2, "decoder_layers": 2}
    model = VanillaTransformerForConditionalGeneration(
        VanillaTransformerConfig(vocab_size=VOCABULARY, dropout=0.0, **sizes)
    )
    for weight in model.parameters():
        weight.data *= 3 if weight.dim() == 2 else 1
    return model.to(device).eval()


def seeded_batch(device: str) -> dict[str, torch.Tensor]:
    """With an empty source and an empty target, whose attention has nothing to attend to."""
    ids = torch.randint(3, VOCABULARY, (2, 5, 40), generator=torch.Generator().manual_seed(0))
    real = torch.arange(40) < torch.tensor([[40, 7, 1, 0, 23], [9, 40, 0, 5, 17]])[:, :, None]
    batch = {
        "input_ids": ids[0].where(real[0], PAD),
        "attention_mask": real[0],
        "labels": ids[1].where(real[1], -100),
    }
    return {name: tensor.to(device) for name, tensor in batch.items()}


def training_step(device: str, dtype: torch.dtype = torch.float32, packed: bool = True) -> list[torch.Tensor]:
    """The loss and all gradients. Only training mode packs tokens and fuses the loss."""
    model, batch = seeded_model(device).train(packed), seeded_batch(device)
    with torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32):
        loss = model(**batch, num_items_in_batch=1).loss  # a sum, which spares fp16 a loss scale
    loss.backward()
    return [loss.detach().cpu(), torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()]


def assert_same_step(actual: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> None:
    for name, a, b in zip(("loss", "gradient"), actual, expected, strict=True):
        error = float((a - b).norm() / b.norm())
        assert error < tolerance, f"the {name} is off by {error:.2g}"


def precision_equals_the_cpu(dtype: torch.dtype, device: str) -> None:
    assert_same_step(training_step(device, dtype), training_step("cpu", packed=False), TOLERANCES[dtype])


def packed_equals_padded(device: str) -> None:
    assert_same_step(training_step(device), training_step(device, packed=False), TOLERANCES[torch.float32])


def search_equals_the_stock_loop(device: str) -> None:
    model, source = seeded_model(device), seeded_batch(device)["input_ids"][[0, 1, 2, 4]]
    for beams in (1, 4):
        generate = functools.partial(model.generate, source, num_beams=beams, max_new_tokens=12)
        assert_close(generate(), generate(return_dict_in_generate=True, use_cache=True).sequences)


def demo_learns(device: str) -> None:
    """`train` chooses the device itself."""
    from vanilla_transformer import run_demo

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        exact = run_demo(folder)
    assert exact >= 0.95, f"only {exact:.0%} of the translations are exact"


CHECKS: dict[str, Callable[[str], None]] = {
    **{f"{dtype} equals the CPU": functools.partial(precision_equals_the_cpu, dtype) for dtype in TOLERANCES},
    "packed equals padded": packed_equals_padded,
    "our search equals the stock loop": search_equals_the_stock_loop,
    "demo": demo_learns,
}
