"""Whether the Triton kernels can run on a device. Triton is imported only once there is one that suits."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import torch

from vanilla_transformer.errors import one_line

SWITCH = "VANILLA_TRANSFORMER_GPU_KERNELS"  # they are off by default, as they have not run on a GPU
OLDEST_CAPABILITY = 8, 0  # Ampere, as Triton itself requires
DTYPES = torch.float32, torch.bfloat16, torch.float16


def gpu_module(name: str) -> ModuleType:
    return import_module(f".{name}", __package__)


def is_meant_for(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and os.environ.get(SWITCH) == "1"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """On a device that they are meant for: a clause about the model, or None if nothing stands in the way."""
    if torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return "its GPU is older than Triton supports"
    try:
        with on_device(device):
            gpu_module("operations").try_a_kernel(device)
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know the card
        return f"Triton cannot run here ({one_line(error)})"
    return None


def computing_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    is_mixed = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_mixed else weight.dtype


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton launches on the current GPU. Every tensor already has the type that it is meant to have."""
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter runs the kernels on a CPU, for tests."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
