"""Our matrix product beside oneDNN's, in billions of operations a second on one thread.

    python scripts/benchmark_products.py

Both get packed weights and rounded inputs, add a bias and write float32 (oneDNN writes bfloat16 from that).
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from common import in_turn, machine, median_ratio, print_row

from vanilla_transformer.backends.packing import pack_matrix
from vanilla_transformer.runtime.alignment import aligned_bytes
from vanilla_transformer.runtime.decoding_kernels.operands import pack_row
from vanilla_transformer.runtime.products.multiply import NO_FLOOR, Output, multiply, packed, plain
from vanilla_transformer.runtime.products.packed import Kind, packed_bytes, reads_floats
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.simd.pointers import floats_at

SHAPES = [(240, 2048, 512), (240, 9984, 128), (240, 256, 128), (24, 512, 512)]  # M, N, K
OPERATIONS_TIMED = 2e9
Product = Callable[[], Any]


@numba.njit
def pack_rows(kind: int, x: int, shape: tuple[int, int], target: int) -> None:
    for row in range(shape[0]):
        pack_row(kind, floats_at(x) + row * shape[1], shape, row, target)


@numba.njit
def product(kind: int, a: int, b: int, shape: tuple[int, int, int], bias: int, out: int) -> None:
    M, _, K = shape
    left = plain(a, K) if reads_floats(kind) else packed(kind, a, M, K, False)
    multiply(kind, left, b, shape, Output(out, bias, np.int64(0), np.int64(NO_FLOOR)), 0, 1)


def ours(kind: Kind, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Product:
    (M, K), N = x.shape, len(weight)
    a, b = (torch.from_numpy(aligned_bytes(packed_bytes(kind, rows, K))) for rows in (M, N))
    out = torch.empty(M, N)
    pack_matrix(weight, kind, b)
    if reads_floats(kind):
        a = x
    else:
        pack_rows(int(kind), x.data_ptr(), (M, K), a.data_ptr())

    def run() -> torch.Tensor:
        product(int(kind), a.data_ptr(), b.data_ptr(), (M, N, K), bias.data_ptr(), out.data_ptr())
        return out

    return run


def onednn(precision: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Product:
    if precision != "int8":
        x, weight, bias = (t.bfloat16() if precision == "bf16" else t for t in (x, weight, bias))
        reordered = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        return functools.partial(torch.ops.mkldnn._linear_pointwise, x, reordered, bias, "none", [], "")
    # No pair of products saturates.
    x_scale, scales = (
        x.abs().max().item() / 127,
        weight.abs().amax(dim=1) / 63,
    )
    in_bytes = (x / x_scale + 128).round().to(torch.uint8)
    reordered = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), x.shape)
    operands = in_bytes, x_scale, 128, reordered, scales, torch.zeros(len(weight), dtype=torch.long), bias
    return functools.partial(
        torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], ""
    )


def rate(run: Product, operations: int) -> float:
    repeats, start = int(OPERATIONS_TIMED // operations), time.perf_counter()
    for _ in range(repeats):
        run()
    return repeats * operations / (time.perf_counter() - start) / 1e9


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    print(machine())
    print_row(["Type", "M x N x K", "Ours", "oneDNN", "Ratio"], header=True)
    for precision in ["fp32", "int8"] + ["bf16"] * (Kind.BF16 in processor().dots):
        for M, N, K in SHAPES:
            operands = torch.randn(M, K), torch.randn(N, K), torch.randn(N)
            engines = {
                "ours": ours(processor().kind_for(precision), *operands),
                "oneDNN": onednn(precision, *operands),
            }
            expected = torch.nn.functional.linear(*operands)
            assert all((run() - expected).norm() < 0.03 * expected.norm() for run in engines.values())
            rates = in_turn(
                {name: lambda _, r=run, n=2 * M * N * K: rate(r, n) for name, run in engines.items()}, 15
            )
            ratio = median_ratio(*rates.values())
            print_row(
                [precision, f"{M} x {N} x {K}", *map(statistics.median, rates.values()), f"{ratio:.2f}"]
            )


if __name__ == "__main__":
    main()
