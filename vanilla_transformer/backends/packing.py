"""Lays a traced model's weights out as the kernels read them: see runtime/products/packed.py."""

from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from vanilla_transformer.runtime.alignment import aligned_bytes
from vanilla_transformer.runtime.lowering import Code
from vanilla_transformer.runtime.products.packed import ROW_MULTIPLE, Kind, scale_bytes, stored_shape
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import Unsupported
from vanilla_transformer.runtime.records import Bounds
from vanilla_transformer.runtime.weights import arrays_in, block_size

VALUES_AT_ONCE = 2**18  # so that packing needs next to no memory


def digest(tensors: dict[str, Tensor]) -> int:
    """Of every value. It takes about as long as one step of a search."""
    summary = xxhash.xxh3_64()
    for tensor in tensors.values():
        summary.update(tensor.detach().contiguous().numpy().data)
    return summary.intdigest()


@torch.no_grad()
def pack(code: Code, tensors: dict[str, Tensor]) -> np.ndarray:
    """A copy, as one block."""
    block = aligned_bytes(block_size(code.needs))
    for need, target in zip(code.needs, map(torch.from_numpy, arrays_in(block, code.needs)), strict=True):
        weight = tensors[need.name]
        if weight.shape != need.shape:
            raise Unsupported(f"its {need.name} has changed shape")
        if need.kind is None:
            target.view(torch.float32).copy_(weight.flatten())
        elif need.is_bounds:
            target.view(torch.float32).copy_(torch.tensor(_bounds(weight, need.kind), device="cpu"))
        else:
            pack_matrix(weight, need.kind, target)
    return block


def pack_matrix(weight: Tensor, kind: Kind, target: Tensor) -> None:
    (blocks, rows, _), panel, split = (
        stored_shape(*weight.shape),
        processor().panel,
        scale_bytes(*weight.shape),
    )
    scales = target[:split].view(torch.float32).view(blocks, rows).zero_()
    word = torch.int16 if kind == Kind.BF16_WEIGHTS else torch.int32
    panels = target[split:].view(word).view(blocks, rows // panel, -1, panel)
    for start, values in _in_blocks(weight):
        stop = start + values.shape[1]
        if kind == Kind.INT8:
            values, scales[:, start:stop] = _to_bytes(values)
            corrections = -processor().byte_offset * values.sum(dim=2, keepdim=True, dtype=torch.int32)
            words = torch.cat([corrections, values.view(word)], dim=2)
        else:
            words = (values if kind == Kind.FP32 else values.bfloat16()).contiguous().view(word)
        panels[:, start // panel : stop // panel] = words.unflatten(1, (-1, panel)).transpose(2, 3)


def _in_blocks(weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Some rows at a time, with the number of the first. Padded with zeros, [blocks, rows, depth]."""
    blocks, _, depth = stored_shape(*weight.shape)
    count = ROW_MULTIPLE * max(1, VALUES_AT_ONCE // (ROW_MULTIPLE * blocks * depth))
    for start in range(0, len(weight), count):
        rows = weight[start : start + count].float()
        rows = nn.functional.pad(rows, (0, blocks * depth - weight.shape[1], 0, -len(rows) % ROW_MULTIPLE))
        yield start, rows.reshape(-1, blocks, depth).transpose(0, 1)


def _to_bytes(values: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each block of each row."""
    sizes = values.abs()
    if processor().adds_byte_pairs_in_16_bits:
        # Two neighbours come to at most 128 after rounding, so their products with bytes fit 16 bits.
        sizes = sizes[..., ::2] + sizes[..., 1::2]
    scales = sizes.amax(dim=2).clamp(min=1e-20) / 127
    return (values / scales[..., None]).round_().to(torch.int8).contiguous(), scales


def _bounds(weight: Tensor, kind: Kind) -> Bounds:
    rounding, length = [], []
    for _, values in _in_blocks(weight):
        in_bytes, scales = _to_bytes(values)
        rough, exact = in_bytes * scales[..., None], values if kind == Kind.FP32 else values.bfloat16()
        rounding.append(torch.linalg.vector_norm(rough - exact, dim=(0, 2)))
        length.append(torch.linalg.vector_norm(rough, dim=(0, 2)))
    return Bounds(torch.cat(rounding).max().item(), torch.cat(length).max().item())
