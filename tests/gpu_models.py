"""Models for the GPU's kernels. Without a GPU, Triton's interpreter runs those on the CPU, in float32."""

import pytest
import torch
from toy_models import toy_model

from vanilla_transformer.backends.gpu import support

HAS_A_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_A_GPU else "cpu"
needs_a_gpu = pytest.mark.skipif(not HAS_A_GPU, reason="needs a CUDA GPU")


def take_the_cpu_for_a_gpu(setattr):
    setattr(support, "is_meant_for", lambda device: True)
    setattr(support, "obstacle", lambda device: None)


@pytest.fixture
def gpu_kernels(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv(support.SWITCH, "1")
    if not HAS_A_GPU:
        if not triton.knobs.runtime.interpret:
            pytest.skip("needs a CUDA GPU or TRITON_INTERPRET=1")
        take_the_cpu_for_a_gpu(monkeypatch.setattr)


def twins(**settings):
    """One for the kernels, and one that runs its code as written."""
    settings = {"encoder_layers": 1, "decoder_layers": 2} | settings
    fast, plain = toy_model(**settings).to(DEVICE), toy_model(**settings).to(DEVICE)
    plain.config._attn_implementation = "eager"
    return fast, plain


def on_the_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}
