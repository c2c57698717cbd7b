"""Finds the paper's architecture in a trace: embeddings, then sublayers that each end in an add-and-norm."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from vanilla_transformer.backends.tracing.symbols import Node
from vanilla_transformer.runtime.program import SOURCE, TARGET, Unsupported

NOT_THE_PAPERS = "its code is not the paper's formula"
OWN, MEMORY = 0, 1  # what a sublayer attends to; also the places of a layer's inputs and scopes


class Sublayer(NamedTuple):
    """Attention or a feed-forward network, with the add-and-norm after it."""

    epsilon: float
    dropout: float
    attends_to: int | None = None  # None for a feed-forward network
    head_sizes: tuple[int, int, int] = (0, 0, 0)  # their number, d_k and d_v
    scale: float = 0.0
    mask: Any = None  # as the tracer names it
    activation: str | None = None


class Embedding(NamedTuple):
    tokens: Tensor
    positions: Tensor  # a parameter if they are learned
    scale: float
    dropout: float
    frozen_id: int  # the token whose embedding gets no gradient, or -1


class Stack(NamedTuple):
    embedding: Embedding
    sublayers: list[tuple[Sublayer, tuple]]  # each with the weight and bias of its linears, then of its norm


def find_sublayers(
    result: Node, is_memory: Callable[[Node], bool]
) -> tuple[Node, list[tuple[Sublayer, tuple]]]:
    """What the first sublayer reads, and the sublayers that lead from there to the result."""
    found: list[tuple[Sublayer, tuple]] = []
    while True:
        match result:
            case Node("norm", [Node("add", [x, update])], norm, [epsilon]):
                update, rate = _before_dropout(update)
                sublayer, arrays = _sublayer(x, update, Sublayer(epsilon, rate), is_memory)
                if not all(isinstance(array, nn.Parameter) for array in (*arrays, *norm)):
                    raise Unsupported(NOT_THE_PAPERS)
                found.insert(0, (sublayer, (*arrays, *norm)))
                result = x
            case _:
                return result, found


def _before_dropout(x: Node) -> tuple[Node, float]:
    return (x.inputs[0], x.settings[0]) if x.kind == "dropout" and x.settings[0] < 1 else (x, 0.0)


def _sublayer(
    x: Node, update: Node, frame: Sublayer, is_memory: Callable[[Node], bool]
) -> tuple[Sublayer, tuple]:
    match update:
        case Node("linear", [Node("relu" | "silu" | "gelu" as kind, [Node("linear", [read], first)])], last):
            if read is x:
                return frame._replace(activation=kind), (*first, *last)
        case Node("linear", [Node("attend", linears, settings=[heads, scale, mask])], last):
            queries, keys, values = (one.inputs[0] if one.kind == "linear" else None for one in linears)
            if queries is x and keys is not None and keys is values and (keys is x or is_memory(keys)):
                sizes = heads, linears[0].width // heads, linears[2].width // heads
                side = OWN if keys is x else MEMORY
                attention = frame._replace(attends_to=side, head_sizes=sizes, scale=scale, mask=mask)
                return attention, (*(array for linear in linears for array in linear.arrays), *last)
    raise Unsupported(NOT_THE_PAPERS)


def find_stacks(last_hidden: Node) -> tuple[Stack, Stack, Node]:
    """The encoder, the decoder and the memory between them, in a trace whose masks have been checked."""
    memories: list[Node] = []

    def is_memory(node: Node) -> bool:
        memories.append(node)
        return node is memories[0]

    decoder = _stack(last_hidden, TARGET, is_memory)
    if not memories:
        raise Unsupported("its decoder does not attend to the source")
    return _stack(memories[0], SOURCE, lambda _: False), decoder, memories[0]


def _stack(result: Node, side: int, is_memory: Callable[[Node], bool]) -> Stack:
    start, sublayers = find_sublayers(result, is_memory)
    start, rate = _before_dropout(start)
    match start:
        case Node(
            "add", [Node("multiply", [Node("tokens") as tokens], [scale]), Node("positions") as positions]
        ):
            is_number = not isinstance(scale, nn.Parameter) and bool((scale == scale[0]).all())
            is_plain = isinstance(tokens.arrays[0], nn.Parameter) and positions.settings[1:] in ((), (-1,))
            if is_number and is_plain and tokens.side == side and sublayers:
                tables = tokens.arrays[0], positions.arrays[0]
                return Stack(Embedding(*tables, float(scale[0]), rate, tokens.settings[1]), sublayers)
    raise Unsupported(NOT_THE_PAPERS)
