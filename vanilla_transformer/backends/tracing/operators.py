"""What each of torch's operators makes of symbols. One that is not here makes the model `Unsupported`.

Operators on anything else, such as those that build masks and sinusoids, run as usual.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from vanilla_transformer.backends.tracing.symbols import Node, Storage, Symbol, as_heads, as_rows, new_symbol
from vanilla_transformer.errors import one_line
from vanilla_transformer.model.probing import trial
from vanilla_transformer.runtime.program import Unsupported

ACTIVATIONS = ("relu", "silu", "gelu", "sigmoid", "tanh")
MASKED_SCORE = -1e8  # a score this low has a weight of zero
EVERY_KEY, CAUSAL = "every key", "causal"  # a trace names a mask so, or by its place among the given ones


@contextmanager
def tracing(module: nn.Module, with_gradients: bool = False) -> Iterator[Tracer]:
    """Inside, the module may be called on symbols. Whatever goes wrong is raised as `Unsupported`.

    With `with_gradients`, so is anything that stops or replaces a gradient.
    """
    tracer = Tracer(module, with_gradients)
    try:
        # In inference mode, operators such as `linear` reach the tracer whole.
        with trial(module) as side_effect:
            with torch.inference_mode(), torch.enable_grad(), tracer:
                yield tracer
            if effect := side_effect():
                raise Unsupported(effect)
    except Unsupported:
        raise
    except Exception as error:  # the user's own code can fail in any way
        raise tracer.refusal or Unsupported(f"its code could not be followed ({one_line(error)})") from error
    if tracer.refusal:  # the model's code caught it
        raise tracer.refusal


class Tracer(TorchDispatchMode):
    """Each method whose name starts with `on_` takes the arguments of the operator of that name."""

    def __init__(self, module: nn.Module, with_gradients: bool) -> None:
        super().__init__()
        self.with_gradients = with_gradients
        weights = list(module.parameters())
        self.weights = {id(weight) for weight in weights}
        self.weight_memory = {weight.untyped_storage().data_ptr() for weight in weights}
        self.exact_types = {torch.float32, torch.float64, *(weight.dtype for weight in weights)}
        self.given_masks: list[Tensor] = []
        self.refusal: Unsupported | None = None

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._apply(operator, args, kwargs or {})
        except Unsupported as refusal:
            self.refusal = self.refusal or refusal
            raise

    def _apply(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        values = [
            v for value in (*args, *kwargs.values()) for v in (value if isinstance(value, list) else [value])
        ]
        if not any(isinstance(value, Symbol) or self._is_weight(value) for value in values):
            if torch.Tag.nondeterministic_seeded in operator.tags and (name != "dropout" or args[2]):
                raise Unsupported("it draws random numbers")
            return operator(*args, **kwargs)

        if self.with_gradients and (name.startswith("detach") or not torch.is_grad_enabled()):
            raise Unsupported("it stops or replaces a gradient")
        x, plain_name = args[0], name.removesuffix("_")
        handler = getattr(self, f"on_{plain_name}", None)
        if plain_name in ACTIVATIONS:
            kind = "gelu_tanh" if kwargs.get("approximate") == "tanh" else plain_name
            result = _each_value(x, kind)
        elif handler is not None and "out" not in kwargs:
            result = handler(*args, **kwargs)
        elif operator.is_view and isinstance(x, Symbol):
            return _view(x, operator(x.geometry, *args[1:], **kwargs))
        else:
            raise Unsupported(f"the kernels lack an operation that it uses ({name})")
        if name == plain_name or result is x:
            return result
        if not (isinstance(x, Symbol) and x.is_whole and result.geometry.stride() == x.geometry.stride()):
            raise Unsupported("it changes a part of a tensor in place")
        x.held.node = result.node
        return x

    def _is_weight(self, value: Any) -> bool:
        is_tensor = isinstance(value, Tensor) and not isinstance(value, Symbol)
        return is_tensor and (
            isinstance(value, nn.Parameter) or value.untyped_storage().data_ptr() in self.weight_memory
        )

    def _array(self, tensor: Any, shape: tuple[int, ...], default: float = 0.0) -> Tensor:
        """A parameter itself, so that its later values count; or a copy of a constant."""
        if id(tensor) in self.weights and tensor.shape == shape:
            return tensor
        if isinstance(tensor, Symbol) or self._is_weight(tensor):
            raise Unsupported("it computes its weights, or uses them in a new way")
        constant = torch.as_tensor(default if tensor is None else tensor, dtype=torch.float32, device="cpu")
        if constant.shape[: -len(shape)].numel() == 1:
            constant = constant.reshape(constant.shape[-len(shape) :])
        return constant.expand(shape).clone(memory_format=torch.contiguous_format)

    # Operators that leave the values as they are

    def on_to(self, x: Any, *args: Any, **kwargs: Any) -> Symbol:
        options = (*args, *kwargs.values())
        dtype = next((option for option in options if isinstance(option, torch.dtype)), x.dtype)
        moves = any(isinstance(option, torch.device) and option.type != "cpu" for option in options)
        if not isinstance(x, Symbol) or moves or any(isinstance(option, Tensor) for option in options):
            raise Unsupported("it moves or converts its weights as it runs")
        if dtype == x.dtype:
            return x
        if dtype not in self.exact_types or x.node.kind == "ids":
            raise Unsupported(f"it converts a result to {dtype}")
        return Symbol(replace(x.held), x.geometry, dtype)

    def on_type_as(self, x: Any, other: Tensor) -> Any:
        return (
            self.on_to(x, other.dtype) if isinstance(x, Symbol) or self._is_weight(x) else x.to(other.dtype)
        )

    def on_clone(self, x: Any, **_: Any) -> Symbol:
        return Symbol(replace(_symbol(x).held), x.geometry, x.dtype)

    def on_index(self, x: Any, indices: list[Any]) -> Symbol:
        if len(indices) != 1 or not _counts_up(indices[0]) or indices[0].shape != x.shape[:1]:
            raise Unsupported("it mixes or reorders tokens outside attention")
        return self.on_clone(x)

    def on_dropout(self, x: Any, rate: float, training: bool) -> Symbol:
        return _each_value(x, "dropout", settings=(rate,)) if training and rate else _symbol(x)

    # Operators on each token's row

    def on_embedding(self, table: Tensor, ids: Any, frozen_id: int = -1, *other_gradients: bool) -> Symbol:
        rows, width = table.shape
        if self.with_gradients and any(other_gradients):
            raise Unsupported("it stops or replaces a gradient")
        if isinstance(ids, Symbol) and ids.node.kind == "ids" and ids.is_whole:
            kind, side = "tokens", ids.node.side
        elif _counts_up(ids):
            kind, side = "positions", None
        else:
            raise Unsupported("it looks up something other than tokens and positions")
        node = Node(kind, (), (self._array(table, (rows, width)),), (rows, frozen_id), width, side)
        return new_symbol(node, (*ids.shape, width), table.dtype)

    def on_linear(self, x: Any, weight: Tensor, bias: Tensor | None = None) -> Symbol:
        rows, (width, _) = as_rows(x), weight.shape
        arrays = self._array(weight, (width, rows.width)), self._array(bias, (width,))
        return new_symbol(
            Node("linear", (rows,), arrays, (), width, rows.side), (*x.shape[:-1], width), x.dtype
        )

    def on_layer_norm(
        self, x: Any, shape: list[int], gain: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any
    ) -> Symbol:
        rows = as_rows(x)
        if list(shape) != [rows.width]:
            raise Unsupported("it normalizes over several tokens")
        arrays = self._array(gain, (rows.width,), default=1.0), self._array(bias, (rows.width,))
        return new_symbol(Node("norm", (rows,), arrays, (epsilon,), rows.width, rows.side), x.shape, x.dtype)

    def on_glu(self, x: Any, axis: int = -1) -> Symbol:
        values, gates = _view(x, _symbol(x).geometry.chunk(2, axis))
        return self.on_mul(values, _each_value(gates, "sigmoid"))

    def on_add(self, x: Any, y: Any, alpha: float = 1) -> Symbol:
        if alpha != 1:
            y = self.on_mul(y, alpha) if isinstance(y, Symbol) or self._is_weight(y) else y * alpha
        if isinstance(x, Symbol) and x.node.kind == "scores" and self._is_constant(y):
            if not ((y == 0) | (y <= _masked_score(x))).all():
                raise Unsupported("it adds a bias to attention's scores")
            return self.on_masked_fill(x, y != 0, -math.inf)
        return self._combine("add", x, y)

    def on_sub(self, x: Any, y: Any, alpha: float = 1) -> Symbol:
        return self.on_add(x, y, -alpha)

    def on_rsub(self, x: Any, y: Any, alpha: float = 1) -> Symbol:
        return self.on_add(y, x, -alpha)

    def on_neg(self, x: Any) -> Symbol:
        return self.on_mul(x, -1)

    def on_div(self, x: Any, y: Any) -> Symbol:
        if isinstance(y, Symbol) or self._is_weight(y):
            raise Unsupported("it divides by a result or by a weight")
        return self.on_mul(x, 1 / y)

    def on_mul(self, x: Any, y: Any) -> Symbol:
        x, y = (x, y) if isinstance(x, Symbol) else (y, x)
        kind, factor = _symbol(x).node.kind, self._scalar(y)
        if kind == "scores" and factor is not None and factor > 0:
            heads, scale, mask = x.node.settings
            return _with_node(x, replace(x.node, settings=(heads, scale * factor, mask)))
        is_mask = self._is_constant(y) and y.dtype == torch.bool
        if kind == "weights" and is_mask and self._name_mask(x, y) in (EVERY_KEY, x.node.settings[2]):
            return self.on_clone(x)  # those weights are zero already
        return self._combine("multiply", x, y)

    def _combine(self, kind: str, x: Any, y: Any) -> Symbol:
        x, y = (x, y) if isinstance(x, Symbol) else (y, x)
        if self._scalar(y) is not None:
            return _each_value(x, kind, lambda width: (self._array(self._scalar(y), (width,)),))
        rows, shape = as_rows(x), torch.broadcast_shapes(x.shape, y.shape)
        if shape.numel() != x.numel() or (isinstance(y, Symbol) and y.numel() != x.numel()):
            raise Unsupported("it mixes or reorders tokens outside attention")
        others: tuple[Node, ...] = ()
        arrays: tuple[Tensor, ...] = ()
        if isinstance(y, Symbol):
            others = (as_rows(y),)
        elif y.shape[:-1].numel() == 1 or self._is_weight(y):
            arrays = (self._array(y, (rows.width,)),)
        else:  # a constant that differs from token to token, as the sinusoids do
            table = self._array(y.expand(shape).reshape(-1, rows.width), (x.held.tokens, rows.width))
            others = (Node("positions", (), (table,), (len(table),), rows.width, None),)
        side = next((node.side for node in (rows, *others) if node.side is not None), None)
        return new_symbol(Node(kind, (rows, *others), arrays, (), rows.width, side), shape, x.dtype)

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not isinstance(value, Symbol) and not self._is_weight(value)

    def _scalar(self, value: Any) -> float | None:
        is_scalar = isinstance(value, int | float) or (self._is_constant(value) and value.numel() == 1)
        return float(value) if is_scalar else None

    # Attention

    def on_matmul(self, x: Any, y: Any) -> Symbol:
        if isinstance(x, Symbol) and x.node.kind == "weights":
            (queries, keys), (values, heads) = _attention(x, "weights").inputs, as_heads(y)
            if heads != x.shape[1] or y.shape[2] != x.shape[3]:
                raise Unsupported("its values and its keys differ in heads or in number")
            node = Node("attend", (queries, keys, values), (), x.node.settings, values.width, queries.side)
            by_token = new_symbol(node, (1, x.shape[2], heads, y.shape[3]), y.dtype)
            return _view(by_token, by_token.geometry.transpose(1, 2))
        (queries, heads), (keys, key_heads) = as_heads(x), as_heads(y, transposed=True)
        if heads != key_heads or queries.width != keys.width:
            raise Unsupported("its queries and its keys differ in heads")
        node = Node("scores", (queries, keys), (), (heads, 1.0, EVERY_KEY), y.shape[3], queries.side)
        return new_symbol(node, (1, heads, x.shape[2], y.shape[3]), x.dtype)

    def on_masked_fill(self, x: Any, forbidden: Any, value: Any) -> Symbol:
        node, filler = _attention(x, "scores"), self._scalar(value)
        if filler is None or filler > _masked_score(x) or not self._is_constant(forbidden):
            raise Unsupported("it masks attention in a new way")
        heads, scale, earlier = node.settings
        masks = {earlier, self._name_mask(x, ~forbidden)} - {EVERY_KEY}
        if len(masks) > 1:
            raise Unsupported("it masks attention in a new way")
        return _with_node(x, replace(node, settings=(heads, scale, masks.pop() if masks else EVERY_KEY)))

    def on_softmax(self, x: Any, axis: int, dtype: torch.dtype | None = None) -> Symbol:
        if axis not in (-1, 3):
            raise Unsupported("it takes a softmax over something other than attention's keys")
        return self.on_to(_with_node(x, replace(_attention(x, "scores"), kind="weights")), dtype or x.dtype)

    def on_scaled_dot_product_attention(
        self,
        queries: Any,
        keys: Any,
        values: Any,
        mask: Any = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Symbol:
        scores = self.on_matmul(queries, _view(keys, _symbol(keys).geometry.transpose(2, 3)))
        scores = self.on_mul(scores, queries.shape[3] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = self.on_masked_fill(scores, ~_causal(scores), -math.inf)
        if mask is not None:
            is_boolean = mask.dtype == torch.bool
            scores = (
                self.on_masked_fill(scores, ~mask, -math.inf) if is_boolean else self.on_add(scores, mask)
            )
        return self.on_matmul(self.on_dropout(self.on_softmax(scores, -1), dropout, True), values)

    def _name_mask(self, scores: Symbol, allowed: Tensor) -> str | int:
        if torch.broadcast_shapes(scores.shape, allowed.shape) == scores.shape:
            if allowed.all():
                return EVERY_KEY
            for place, mask in enumerate(self.given_masks):
                if mask.shape[-1] == allowed.shape[-1] and (allowed == mask).all():
                    return place
            if not self.given_masks and (allowed == _causal(scores)).all():
                return CAUSAL
        raise Unsupported("it masks attention in a new way")


def _masked_score(scores: Symbol) -> float:
    return max(MASKED_SCORE, torch.finfo(scores.dtype).min)


def _causal(scores: Symbol) -> Tensor:
    return torch.ones(scores.shape[2:], dtype=torch.bool, device="cpu").tril_()


def _symbol(x: Any) -> Symbol:
    if not isinstance(x, Symbol):
        raise Unsupported("it computes its weights, or uses them in a new way")
    return x


def _attention(x: Any, kind: str) -> Node:
    """Scores or weights, as [1, heads, queries, keys]."""
    if _symbol(x).node.kind != kind or x.dim() != 4 or not (x.is_whole and x.geometry.is_contiguous()):
        raise Unsupported("it computes attention in a new way")
    if x.shape != (1, x.node.settings[0], x.held.tokens // x.node.settings[0], x.node.width):
        raise Unsupported("it computes attention in a new way")
    return x.node


def _with_node(x: Symbol, node: Node) -> Symbol:
    return Symbol(Storage(node, x.held.tokens), x.geometry, x.dtype)


def _each_value(
    x: Any, kind: str, arrays: Callable[[int], tuple] = lambda width: (), settings: tuple = ()
) -> Symbol:
    """An operation that treats all values alike, so that it does not matter how the symbol views them."""
    is_whole = _symbol(x).is_whole and x.node.kind not in ("ids", "scores", "weights")
    rows = x.node if is_whole else as_rows(x)
    node = Node(kind, (rows,), arrays(rows.width), settings, rows.width, rows.side)
    return _with_node(x, node) if is_whole else new_symbol(node, x.shape, x.dtype)


def _view(x: Symbol, geometry: Any) -> Any:
    if isinstance(geometry, list | tuple):
        return [_view(x, part) for part in geometry]
    if geometry.untyped_storage() is not x.geometry.untyped_storage() or geometry.dtype != x.geometry.dtype:
        raise Unsupported("it mixes or reorders tokens outside attention")
    return Symbol(x.held, geometry, x.dtype)


def _counts_up(indices: Any) -> bool:
    if not isinstance(indices, Tensor) or isinstance(indices, Symbol) or indices.dtype != torch.long:
        return False
    return torch.equal(indices.flatten(), torch.arange(indices.numel(), device="cpu"))
