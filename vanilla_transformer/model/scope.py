"""Who may attend to whom.

Layers see a batch as rows of tokens, [tokens, d_model]. Only attention must know which rows form a
sentence, and its `Scope` tells it. True in a mask always means "may attend".
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

KeysAndValues = tuple[Tensor, Tensor]
# Given a layer's index and a function that projects keys and values, a cache returns all those that
# the layer attends to. It decides whether the function needs calling.
Cache = Callable[[int, Callable[[], KeysAndValues]], KeysAndValues]


def padding_mask(token_ids: Tensor, pad_id: int) -> Tensor:
    """True at real tokens, False at padding."""
    return token_ids != pad_id  # [batch, length]


def causal_mask(query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """A position may attend to itself and to those before it (section 3.2.3)."""
    return key_positions[None, :] <= query_positions[:, None]  # [queries, keys]


def no_cache(layer_index: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
    return project()


@dataclass
class Layout:
    """Where each token row sits in the [batch, length] grid. A packed layout has no rows for padding."""

    batch: int
    length: int
    cells: Tensor | None = None  # packed: each row's index in the flattened grid
    starts: Tensor | None = None  # packed: each sentence's first row, then the number of rows

    @classmethod
    def packed(cls, real: Tensor) -> "Layout":
        starts = torch.nn.functional.pad(real.sum(dim=1).cumsum(dim=0), (1, 0))
        return cls(real.shape[0], real.shape[1], real.flatten().nonzero().squeeze(1), starts)

    def to_rows(self, grid: Tensor) -> Tensor:
        rows = grid.flatten(0, 1)  # [batch, length, ...] -> [tokens, ...]
        return rows if self.cells is None else rows.index_select(0, self.cells)

    def to_grid(self, rows: Tensor) -> Tensor:
        if self.cells is not None:
            rows = rows.new_zeros(self.batch * self.length, *rows.shape[1:]).index_copy_(0, self.cells, rows)
        return rows.unflatten(0, (self.batch, self.length))  # [tokens, ...] -> [batch, length, ...]

    def split_heads(self, rows: Tensor, heads: int) -> Tensor:
        if rows.dim() == 4:  # a cache keeps its keys and values split
            return rows
        return self.to_grid(rows).unflatten(2, (heads, -1)).transpose(1, 2)  # [batch, heads, length, d_head]

    def concatenate_heads(self, heads: Tensor) -> Tensor:
        return self.to_rows(heads.transpose(1, 2).flatten(2))  # [tokens, heads * d_head]


@dataclass
class Scope:
    """What one kind of attention sees, built once for all the layers of a stack."""

    queries: Layout
    keys: Layout
    mask: Tensor | None  # broadcasts to [batch, heads, queries, keys]; None allows every pair
    cache: Cache = no_cache
    maps: list[Tensor] | None = None  # a list collects each layer's attention weights


@dataclass
class Side:
    """The source or the target sentences of a batch, as a stack gets them."""

    layout: Layout
    visible: Tensor  # False at padding, [batch, 1, 1, keys]
    positions: Tensor  # of the grid's columns, [length]
    key_positions: Tensor  # the same, and those of the earlier tokens in a cache, [keys]
    position_of_row: Tensor  # as an index into `positions`, [tokens]
    ids: Tensor | None = None  # [batch, length]
    embeddings: Tensor | None = None  # a caller may give these in place of the ids
    cache: Cache = no_cache
    maps: list[Tensor] | None = None  # a list collects the weights of all attention to this side
    states: list[Tensor] | None = None  # a list collects each layer's input

    def attending_to(self, keys: "Side", mask: Tensor) -> Scope:
        return Scope(self.layout, keys.layout, mask, keys.cache, keys.maps)

    def note_state(self, rows: Tensor) -> Tensor:
        """Keeps a layer's input for `output_hidden_states`, and hands it on."""
        if self.states is None:
            return rows
        self.states.append(self.layout.to_grid(rows))
        return self.layout.to_rows(self.states[-1])  # by way of the state, so that it gets a gradient
