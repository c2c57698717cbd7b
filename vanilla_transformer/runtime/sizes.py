"""Sizes on which the kernels and the Python code that allocates for them must agree."""

LANES = 8  # float32 values in a vector
PANEL = 2 * LANES  # columns of a product that are computed together
DEPTH = 256  # an integer product scales this many values of a row alike
BYTE_OFFSET = 128  # added to an 8-bit activation, as the processor wants one operand unsigned
CACHE_LINE = 64  # bytes
DROPOUT_LEVELS = 2**16  # 16 random bits decide whether a value is dropped


def stored_shape(rows: int, length: int) -> tuple[int, int, int]:
    """Of a matrix in integers: its blocks, then the rows and depth of each, rounded up to whole panels."""
    return -(-length // DEPTH), -(-rows // PANEL) * PANEL, min(DEPTH, -(-length // PANEL) * PANEL)


def scores_size(keys: int) -> int:
    """The floats that one head needs for its scores while decoding."""
    return keys + LANES
