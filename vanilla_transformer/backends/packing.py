"""Lays a traced model's weights out as the kernels read them."""

import numpy as np
import torch
from torch import Tensor, nn

from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.runtime.records import Layout
from vanilla_transformer.runtime.sizes import BYTE_OFFSET, PANEL, stored_shape
from vanilla_transformer.runtime.weights import aligned_bytes, arrays_in, block_size

ROWS_AT_ONCE = 16 * PANEL  # so that quantizing needs next to no memory


def in_place(code: Code, tensors: dict[str, Tensor]) -> list[np.ndarray]:
    """The parameters themselves, not a copy."""
    return [tensors[need.name].detach().contiguous().numpy() for need in code.needs]


@torch.no_grad()
def pack(code: Code, tensors: dict[str, Tensor]) -> np.ndarray:
    """A copy in the code's layout, as one block."""
    block = aligned_bytes(block_size(code.needs))
    targets = dict(zip(code.needs, map(torch.from_numpy, arrays_in(block, code.needs)), strict=True))
    for need, target in targets.items():
        weight = tensors[need.name]
        if weight.shape != need.plain_shape:
            raise Unsupported(f"its {need.name} has changed shape")
        if need.layout == Layout.IN_PLACE:
            target.copy_(weight)
        elif need.layout == Layout.BF16:
            target.view(torch.bfloat16).copy_(weight)
        elif need.layout == Layout.PANELS:
            _fill_panels(weight, target.transpose(1, 2))
        elif not need.is_scales:
            _quantize(weight, target, targets[need._replace(is_scales=True)])
    return block


def _fill_panels(weight: Tensor, panels: Tensor) -> None:
    whole, rest = divmod(len(weight), PANEL)
    panels[:whole] = weight[: whole * PANEL].unflatten(0, (whole, PANEL))
    panels[whole:] = nn.functional.pad(weight[whole * PANEL :], (0, 0, 0, PANEL - rest))


def _quantize(weight: Tensor, panels: Tensor, scales: Tensor) -> None:
    """To 8 bits, with a scale for each block of each row: see runtime/products/integers.py."""
    count, length = weight.shape
    blocks, _, depth = stored_shape(count, length)
    for start in range(0, count, ROWS_AT_ONCE):
        rows = weight[start : start + ROWS_AT_ONCE].float()
        rows = nn.functional.pad(rows, (0, blocks * depth - length, 0, -len(rows) % PANEL))
        rows = rows.view(-1, blocks, depth).transpose(0, 1)  # [blocks, rows, depth]
        # Two neighbours come to at most 128 after rounding, so their products with bytes fit 16 bits.
        scale = (rows[..., ::2].abs() + rows[..., 1::2].abs()).amax(dim=2).clamp(min=1e-20) / 127
        rounded = (rows / scale[..., None]).round_().to(torch.int8).contiguous()
        # A row's sum starts from this, which cancels the offset that every activation carries.
        corrections = -BYTE_OFFSET * rounded.sum(dim=2, keepdim=True, dtype=torch.int32)
        groups = torch.cat([corrections, rounded.view(torch.int32)], dim=2)  # four weights in each
        stop = start + rows.shape[1]
        scales[:, start:stop] = scale
        panels[:, start // PANEL : stop // PANEL] = groups.unflatten(1, (-1, PANEL)).transpose(2, 3)
