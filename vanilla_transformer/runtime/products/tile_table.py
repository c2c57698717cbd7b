"""How a tile is found and called. tile.py generates the functions, and multiply.py calls them."""

from typing import NamedTuple

MOST_ROWS, MOST_VECTORS = 6, 4  # in any processor's tile
TABLE = "vanilla_transformer_tiles"  # the symbol of an array of the functions' addresses


class Tile(NamedTuple):
    """out = max(floor, addend + factor * a b^T) for a few rows and vectors, whose sums stay in registers.

    The fields are int64. Addresses and strides count bytes. A step moves along K by one word.
    """

    a: int
    a_row_stride: int
    a_step: int
    b: int  # the tile's columns lie side by side
    b_step: int
    steps: int
    out: int
    out_stride: int
    addend: int  # 0 for none
    addend_stride: int  # 0 for a bias
    factor: int  # the bits of a float32. Integers use the scales instead.
    floor: int  # likewise: 0 for ReLU, and minus infinity for nothing
    a_scales: int  # one for each row
    b_scales: int  # one for each column
    ahead: int  # memory that is needed soon, and is fetched meanwhile
    ahead_step: int


def place_in_table(kind: int, rows: int, vectors: int) -> int:
    return (kind * MOST_ROWS + rows - 1) * MOST_VECTORS + vectors - 1
