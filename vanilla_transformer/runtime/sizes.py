"""Sizes on which the kernels and the Python code that allocates for them must agree."""

MOST_LANES = 16  # float32 values in any processor's vector
DROPOUT_LEVELS = 2**16  # 16 random bits decide whether a value is dropped


def scores_size(keys: int) -> int:
    """The floats that one head needs for its scores while decoding."""
    return keys + 2 * MOST_LANES
