"""A model as plain data: the operations that take source and target tokens to the next token's logits."""

from typing import Any, NamedTuple, Self

SOURCE, TARGET = 0, 1  # whose tokens the rows of a result belong to


class Unsupported(Exception):
    """The kernels cannot run this model. The message gives the reason, as a clause about the model."""


class Operation(NamedTuple):
    """Computes [tokens, width] from the results of earlier operations, and from named arrays.

    kind         inputs                  arrays           settings
    tokens                               table            its rows, the row that gets no gradient
    positions                            table            its rows
    linear       x                       weight, bias
    norm         x                       gain, bias       epsilon
    add          x, and y or ...         ... a vector
    multiply     the same
    columns      x                                        the first column
    attend       queries, keys, values                    heads, scale
    relu, silu, gelu, gelu_tanh, sigmoid, tanh: x

    Keys of the target are attended to causally, and those of the source all at once.
    """

    kind: str
    side: int
    width: int
    inputs: tuple[int, ...] = ()
    arrays: tuple[str, ...] = ()
    settings: tuple[Any, ...] = ()


class Program(NamedTuple):
    operations: tuple[Operation, ...]  # the last gives the logits
    length: int  # it holds for sentences of up to this many tokens

    @classmethod
    def from_json(cls, saved: list) -> Self:
        operations, length = saved
        return cls(tuple(Operation(*row[:3], *map(tuple, row[3:])) for row in operations), length)
