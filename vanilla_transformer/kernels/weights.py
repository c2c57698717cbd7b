"""A weight matrix as the interpreter reads it, at each precision."""

import numpy as np
import torch
from torch import Tensor

from .integer_product import PANEL, stored_shape
from .interpreter import Operation


class Float32Matrix:
    """The parameter itself, not a copy."""

    operation = Operation.LINEAR_FP32
    scales: np.ndarray | None = None

    def __init__(self, weight: Tensor) -> None:
        self.values = weight.detach().contiguous().numpy()
        self.shape = tuple(weight.shape)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """An embedding lookup, in float32."""
        return self.values[ids]


class BFloat16Matrix(Float32Matrix):
    operation = Operation.LINEAR_BF16

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.detach().bfloat16().view(torch.uint16))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return (self.values[ids].astype(np.uint32) << 16).view(np.float32)


class Int8Matrix(Float32Matrix):
    """In panels, with a scale for each block of each row (see integer_product.py)."""

    operation = Operation.LINEAR_INT8
    scales: np.ndarray
    ROWS_AT_ONCE = 16 * PANEL  # so that quantizing needs next to no memory

    def __init__(self, weight: Tensor) -> None:
        self.shape = count, length = tuple(weight.shape)
        blocks, lines, depth = stored_shape(count, length)
        values = torch.empty(blocks, lines // PANEL, depth // 2, PANEL, 2, dtype=torch.int8)
        scales = torch.empty(blocks, lines, dtype=torch.float32)
        for start in range(0, count, self.ROWS_AT_ONCE):
            rows = weight.detach()[start : start + self.ROWS_AT_ONCE].float()
            rows = torch.nn.functional.pad(rows, (0, blocks * depth - length, 0, -len(rows) % PANEL))
            rows = rows.view(-1, blocks, depth).transpose(0, 1)  # [blocks, rows, depth]
            scale = rows.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / 127
            stop = start + rows.shape[1]
            scales[:, start:stop] = scale[..., 0]
            rounded = (rows / scale).round_().to(torch.int8).reshape(blocks, -1, PANEL, depth // 2, 2)
            values[:, start // PANEL : stop // PANEL] = rounded.transpose(2, 3)
        self.values, self.scales = values.numpy(), scales.numpy()

    def rows(self, ids: np.ndarray) -> np.ndarray:
        pairs = self.values.view(np.int16)[:, ids // PANEL, :, ids % PANEL, 0]  # [ids, blocks, depth / 2]
        rows = np.ascontiguousarray(pairs).view(np.int8) * self.scales[:, ids].T[:, :, None]
        return rows.reshape(len(ids), -1)[:, : self.shape[1]] if len(ids) else np.empty((0, self.shape[1]))


MATRICES = {"fp32": Float32Matrix, "bf16": BFloat16Matrix, "int8": Int8Matrix}
