"""When a fast path may stand in for the plain one."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

# The package sets this to an importer of its compiled CPU kernels. In a checkpoint's own copy of
# this folder it stays None, and everything runs on torch's operators.
import_kernels: Callable[[str], ModuleType] | None = None

SMALLEST_KERNEL_INPUT = 8192  # values; less would not repay loading the kernels
KERNEL_LANES = 8  # the kernels take widths that fill their vectors


def is_traced() -> bool:
    """A graph is being captured, so shapes must not depend on values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_watched(module: nn.Module) -> bool:
    """Something expects this module to be called: a hook, or a wrapper such as accelerate's offloading."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
    )


class Wiring:
    """A model's submodules and forward hooks as they are now, kept in a form that is quick to compare."""

    def __init__(self, model: nn.Module) -> None:
        self.live: list[dict] = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        for module in model.modules():
            self.live += [module._modules, module._forward_hooks, module._forward_pre_hooks]
        self.seen = [dict(table) for table in self.live]

    def has_changed(self) -> bool:
        return self.live != self.seen


def input_device(model: Any) -> torch.device:
    """Offloaded weights are on the meta device. accelerate moves inputs from the CPU to where they run."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def training_kernels(*rows: Tensor) -> ModuleType | None:
    """The CPU kernels for training, if they suit these tensors."""
    if import_kernels is None or is_traced():
        return None
    suited = rows[0].numel() >= SMALLEST_KERNEL_INPUT and all(
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.bfloat16)
        and tensor.shape[-1] % KERNEL_LANES == 0
        for tensor in rows
    )
    return import_kernels("training") if suited and import_kernels("threads").can_launch() else None


def decoding_kernels(model: nn.Module, hypotheses: int) -> Any:
    """This model as programs for the CPU kernels, reading its present weights; None if they do not suit."""
    if import_kernels is None or not next(model.parameters()).is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    return import_kernels("decoding").record(model, hypotheses)
