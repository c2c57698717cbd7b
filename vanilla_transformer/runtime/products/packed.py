"""The kinds of product, and the form in which their operands are packed.

Each row is cut along K into blocks of at most DEPTH values. In integers, a block is divided by a scale of
its own and rounded. The product multiplies block by block, applies the two scales, and adds up in float32.

A processor multiplies a word of 32 bits at a time: one float32, two 16-bit values or four bytes. A packed
matrix holds its scales, [blocks, rows], and then its words in one of two orders:

- row by row: [blocks, rows, words];
- in panels: [blocks, rows / panel, words, panel]. A panel interleaves as many rows as a tile has columns,
  so that a few vector loads fetch the same word of them all.

In int16, a block is scaled to a Euclidean norm just under 2^15. By the Cauchy-Schwarz inequality, no dot
product of two blocks overflows 32 bits. The relative error, about 1e-4, is a tenth of bfloat16's.

In int8, x86 multiplies unsigned by signed bytes, so `a` is stored with an offset added. That makes each dot
product too large by the offset times the sum of the block of `b`. So each block has one more word, which in
`b` comes first and holds the negative of that amount. Dot products start from there instead of from zero.
"""

import enum

DEPTH = 256
# No processor has a wider panel, or packs more values at once. So sizes are the same on all of them.
ROW_MULTIPLE, DEPTH_MULTIPLE = 64, 32
WORD_BYTES = 4


class Kind(enum.IntEnum):
    """The types of a product's operands."""

    FP32 = 0
    BF16_WEIGHTS = 1  # `b` is bfloat16, and is widened to meet an `a` in float32
    BF16 = 2
    INT16 = 3
    INT8 = 4


def value_bytes(kind: int) -> int:
    """Of a value of `b`."""
    return 4 if kind == Kind.FP32 else 1 if kind == Kind.INT8 else 2


def reads_floats(kind: int) -> bool:
    """If so, `a` needs no packing."""
    return kind <= Kind.BF16_WEIGHTS


def stored_shape(rows: int, K: int) -> tuple[int, int, int]:
    """A packed matrix's blocks, then the rows and the depth of each."""
    return -(-K // DEPTH), rows + -rows % ROW_MULTIPLE, min(DEPTH, K + -K % DEPTH_MULTIPLE)


def block_bytes(kind: int, K: int) -> int:
    """Of one block of one row."""
    return stored_shape(1, K)[2] * value_bytes(kind) + (WORD_BYTES if kind == Kind.INT8 else 0)


def scale_bytes(rows: int, K: int) -> int:
    """All kinds have room for scales, although only integers use it."""
    blocks, stored_rows, _ = stored_shape(rows, K)
    return WORD_BYTES * blocks * stored_rows


def packed_bytes(kind: int, rows: int, K: int) -> int:
    blocks, stored_rows, _ = stored_shape(rows, K)
    return blocks * stored_rows * (WORD_BYTES + block_bytes(kind, K))
