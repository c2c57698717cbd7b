"""A weight matrix as the interpreter reads it, at each precision."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from vanilla_transformer.kernels.integer_product import BYTE_OFFSET, PANEL, stored_shape
from vanilla_transformer.kernels.interpreter import Operation


class Arena:
    """One block for a model's converted weights: aligned, in large pages and in order of use."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size + 64 > len(self.free):  # pages that are never written cost nothing
            self.free = np.empty(
                size + 64 + sum(weight.nbytes for weight in self.model.parameters()), np.uint8
            )
        start = -self.free.ctypes.data % 64
        taken, self.free = self.free[start : start + size], self.free[start + size :]
        return taken.view(dtype).reshape(shape)


class Float32Matrix:
    """The parameter itself, not a copy."""

    operation = Operation.LINEAR_FP32
    scales: np.ndarray | None = None

    def __init__(self, weight: Tensor, arena: Arena) -> None:
        self.values = weight.detach().contiguous().numpy()
        self.shape = tuple(weight.shape)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """An embedding lookup, in float32."""
        return self.values[ids]


class PanelMatrix(Float32Matrix):
    """A float32 copy in panels (see panel_product.py)."""

    operation = Operation.LINEAR_PANELS

    def __init__(self, weight: Tensor, arena: Arena) -> None:
        self.shape = count, length = tuple(weight.shape)
        self.values = arena.take((-(-count // PANEL), length, PANEL), np.float32)
        rows, panels = weight.detach(), torch.from_numpy(self.values).transpose(1, 2)
        whole, rest = divmod(count, PANEL)
        panels[:whole] = rows[: count - rest].unflatten(0, (whole, PANEL))
        panels[whole:] = nn.functional.pad(rows[count - rest :], (0, 0, 0, PANEL - rest))

    def rows(self, ids: np.ndarray) -> np.ndarray:
        panels, places = np.divmod(ids, PANEL)
        return self.values[panels, :, places]


class BFloat16Matrix(Float32Matrix):
    operation = Operation.LINEAR_BF16

    def __init__(self, weight: Tensor, arena: Arena) -> None:
        super().__init__(weight.detach().bfloat16().view(torch.uint16), arena)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return (self.values[ids].astype(np.uint32) << 16).view(np.float32)


class Int8Matrix(Float32Matrix):
    """In panels, with a scale for each block of each row (see integer_product.py)."""

    operation = Operation.LINEAR_INT8
    scales: np.ndarray
    ROWS_AT_ONCE = 16 * PANEL  # so that quantizing needs next to no memory

    def __init__(self, weight: Tensor, arena: Arena) -> None:
        self.shape = count, length = tuple(weight.shape)
        blocks, lines, depth = stored_shape(count, length)
        values = torch.from_numpy(arena.take((blocks, lines // PANEL, 1 + depth // 4, PANEL), np.int32))
        scales = weight.new_empty(blocks, lines, dtype=torch.float32)
        for start in range(0, count, self.ROWS_AT_ONCE):
            rows = weight.detach()[start : start + self.ROWS_AT_ONCE].float()
            rows = nn.functional.pad(rows, (0, blocks * depth - length, 0, -len(rows) % PANEL))
            rows = rows.view(-1, blocks, depth).transpose(0, 1)  # [blocks, rows, depth]
            # Two neighbours come to at most 128 after rounding, so their products with bytes fit 16 bits.
            scale = (rows[..., ::2].abs() + rows[..., 1::2].abs()).amax(dim=2).clamp(min=1e-20) / 127
            rounded = (rows / scale[..., None]).round_().to(torch.int8).contiguous()
            first_sums = -BYTE_OFFSET * rounded.sum(dim=2, keepdim=True, dtype=torch.int32)
            words = torch.cat([first_sums, rounded.view(torch.int32)], dim=2)
            stop = start + rows.shape[1]
            scales[:, start:stop] = scale
            values[:, start // PANEL : stop // PANEL] = words.unflatten(1, (-1, PANEL)).transpose(2, 3)
        self.values, self.scales = values.numpy(), scales.numpy()

    def rows(self, ids: np.ndarray) -> np.ndarray:
        panels, places = np.divmod(ids, PANEL)
        words = np.ascontiguousarray(self.values[:, panels, 1:, places])  # [ids, blocks, depth / 4]
        rows = words.view(np.int8) * self.scales.T[ids, :, None]
        return rows.reshape(len(ids), rows.shape[1] * rows.shape[2])[:, : self.shape[1]]


MATRICES = {"in place": Float32Matrix, "fp32": PanelMatrix, "bf16": BFloat16Matrix, "int8": Int8Matrix}
