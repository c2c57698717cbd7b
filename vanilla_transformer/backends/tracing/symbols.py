"""A symbol is a tensor without values, which knows how it would have been computed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vanilla_transformer.runtime.program import Unsupported


@dataclass(frozen=True, eq=False)
class Node:
    """A [tokens, width] result. The kinds are those of `program.Operation`, and these on the way to them:

    input (of a part of the model), ids, dropout, and attention's scores and weights.
    """

    kind: str
    inputs: tuple[Node, ...]
    arrays: tuple[Any, ...]  # parameters and constants
    settings: tuple[Any, ...]
    width: int
    side: int | None  # None for learned positions, until they meet the tokens of one side


@dataclass
class Storage:
    """Shared by a symbol and its views, so that an operation in place changes them all."""

    node: Node
    tokens: int


class Symbol(Tensor):
    """`geometry` is a meta tensor. Its strides say how the symbol views its [tokens, width] storage."""

    held: Storage
    geometry: Tensor

    def __new__(cls, held: Storage, geometry: Tensor, dtype: torch.dtype) -> Symbol:
        symbol: Any = Tensor._make_wrapper_subclass(
            cls, geometry.shape, dtype=dtype, device=torch.device("cpu")
        )
        symbol.held, symbol.geometry = held, geometry
        return symbol

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        raise Unsupported("it prints a tensor")

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Unsupported("it keeps a tensor from one call to the next")

    @property
    def node(self) -> Node:
        return self.held.node

    @property
    def is_whole(self) -> bool:
        """It shows each value of its storage once, in whatever order."""
        steps = [step for size, step in zip(self.shape, self.geometry.stride(), strict=True) if size > 1]
        return self.numel() == self.held.tokens * self.node.width and 0 not in steps


def new_symbol(node: Node, shape: Any, dtype: torch.dtype) -> Symbol:
    geometry = torch.empty(tuple(shape), device="meta")
    return Symbol(Storage(node, geometry.numel() // node.width), geometry, dtype)


def as_rows(x: Any, geometry: Tensor | None = None) -> Node:
    """The node of a symbol whose last axis holds features, and whose other axes count its tokens in order."""
    if not isinstance(x, Symbol) or x.node.kind in ("ids", "scores", "weights"):
        raise Unsupported("it computes with token ids, attention's scores or weights alone in a new way")
    geometry = x.geometry if geometry is None else geometry
    node, width, first = x.node, geometry.shape[-1], geometry.storage_offset()
    rows = geometry.view(-1, width)
    in_order = rows.stride(1) == 1 and (len(rows) == 1 or rows.stride(0) == node.width)
    if len(rows) != x.held.tokens or not in_order or first + width > node.width:
        raise Unsupported("it mixes or reorders tokens outside attention")
    return node if width == node.width else Node("columns", (node,), (), (first,), width, node.side)


def as_heads(x: Any, transposed: bool = False) -> tuple[Node, int]:
    """The node of a symbol that is [1, heads, tokens, d_head], and the number of its heads."""
    if not isinstance(x, Symbol) or x.dim() != 4 or x.shape[0] != 1:
        raise Unsupported("it multiplies matrices other than a linear layer's or attention's")
    by_token = (x.geometry.transpose(2, 3) if transposed else x.geometry).transpose(1, 2)
    return as_rows(x, by_token.view(by_token.shape[1], -1)), x.shape[1]
