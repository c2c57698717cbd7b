"""A batch on a GPU whose values the host still knows, so that packing it needs no wait.

To pack tokens, the model asks how many there are. Asked of a GPU, that waits until all earlier work is done.
"""

from typing import Any

import torch
from torch import Tensor

# What the model does to masks and labels on the way to `nonzero`. Anything else gives a plain tensor.
FOLLOWED = {"ne", "__ne__", "gt", "__gt__", "flip", "cumsum", "flatten"}


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the copy."""
    staged = on_host.pin_memory() if device.type == "cuda" else on_host
    return _mirrored(staged.to(device, non_blocking=True), on_host)


class Mirrored(Tensor):
    on_host: Tensor
    version: int  # torch counts changes in place, after which the host's copy is out of date

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            x: Any = args[0] if args else None
            others = *args[1:], *kwargs.values()
            is_known = (
                isinstance(x, cls) and x._version == x.version and not any(map(torch.is_tensor, others))
            )
            if is_known and name == "nonzero" and not kwargs:
                return torch.nonzero_static(x, size=int(x.on_host.count_nonzero()))
            result = function(*args, **kwargs)
            if is_known and name in FOLLOWED and result is not x:
                return _mirrored(result, function(x.on_host, *args[1:], **kwargs))
            return result


def _mirrored(on_device: Tensor, on_host: Tensor) -> Tensor:
    mirrored = on_device.as_subclass(Mirrored)
    mirrored.on_host, mirrored.version = on_host, on_device._version
    return mirrored
