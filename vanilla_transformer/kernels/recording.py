"""Turns the model into two programs for the interpreter, by running its own layers on stand-ins.

The encoder's program also projects the memory for cross-attention. The decoder's is one search step.
This is to a CPU what a CUDA graph is to a GPU: the layers stay written once, in model/.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vanilla_transformer.kernels.integer_product import stored_shape
from vanilla_transformer.kernels.interpreter import Operation
from vanilla_transformer.kernels.simd import LANES
from vanilla_transformer.kernels.weights import Arena, Float32Matrix, PanelMatrix
from vanilla_transformer.model.attention import Heads, MultiHeadAttention
from vanilla_transformer.model.stacks import Decoder, Encoder
from vanilla_transformer.model.transformer import AddNorm, DecoderLayer, EncoderLayer, FeedForward

ACTIVATIONS = {nn.ReLU: Operation.RELU, nn.SiLU: Operation.SWISH, nn.GELU: Operation.GELU}
COMPOSITES = (EncoderLayer, DecoderLayer, MultiHeadAttention, FeedForward)
SOURCE, TARGET = 0, 1  # the two kinds of keys


class Unsupported(Exception):
    """The kernels cannot run this model: it has an adapter, say, or a width that does not fill a vector."""


class Register(NamedTuple):
    """Stands in for a [rows, width] tensor."""

    number: int
    width: int


class StandInScope(NamedTuple):
    keys: int  # SOURCE or TARGET
    cache: Callable[[int, Callable[[], Any]], Any]


class StandIn:
    """Takes a module's place as `self`: calling it records what the module would compute."""

    def __init__(self, module: Any, role: str, recording: "Recording") -> None:
        self._module, self._role, self._recording = module, role, recording

    def __getattr__(self, name: str) -> Any:
        if name not in self._module._modules:
            return getattr(self._module, name)
        return StandIn(self._module._modules[name], f"{self._role}.{name}", self._recording)

    def __call__(self, *inputs: Any) -> Register:
        if type(self._module) in COMPOSITES:
            return inspect.unwrap(type(self._module).forward)(self, *inputs)  # without gradient checkpointing
        return self._recording.record(self._module, self._role, *inputs)


class Recording:
    """Registers are named by role, so one layer reuses those of the last. Each has a lifetime:

    "encoder" while that runs, "memory" (projected keys and values) for a batch, "decoder" for a step,
    and "past" (the target's keys and values) growing by one step's rows at a time.
    """

    def __init__(self, model: Any, matrix_type: type[Float32Matrix]) -> None:
        self.matrix_type, self._arena = matrix_type, Arena(model)
        self.registers: dict[str, Register] = {}
        self.lifetimes: dict[str, list[Register]] = {"encoder": [], "memory": [], "decoder": [], "past": []}
        self.newest: list[Register] = []  # for each "past" register, where the step's own rows go
        self._instructions: dict[str, list[tuple[int, ...]]] = {"encoder": [], "decoder": []}
        self._matrices: dict[int, Float32Matrix] = {}
        self._vectors: list[np.ndarray] = []  # kept alive, as instructions hold only addresses
        self._quantized: tuple[Register, Register, Register] | None = None
        self.most_heads = 0
        encoder, decoder = model.model.encoder, model.model.decoder
        if (type(encoder), type(decoder)) != (Encoder, Decoder):
            raise Unsupported("its encoder or decoder is not the package's own")

        self._stack = self._lifetime = "encoder"
        self.source_embedding = self._embedding(encoder)
        self.source = memory = self._register("source", model.config.d_model)
        for layer in encoder.layers:
            scope = StandInScope(SOURCE, lambda _, project: project())
            memory = StandIn(layer, "encoder", self)(memory, scope)

        self._stack = self._lifetime = "decoder"
        self.target_embedding = self._embedding(decoder)
        self.target = x = self._register("target", model.config.d_model)
        scopes = StandInScope(TARGET, self._extend_past), StandInScope(SOURCE, self._project_memory)
        for layer in decoder.layers:
            x = StandIn(layer, "decoder", self)(x, memory, *scopes)
        self.logits = self.record(model.lm_head, "logits", x)
        self.encoder, self.decoder = (np.array(program, np.int64) for program in self._instructions.values())

    def record(self, module: Any, role: str, x: Register, *more: Any) -> Register:
        kind: Any = type(module)
        # A subclass that supplies training's `products` is a plain linear in evaluation.
        if kind is nn.Linear or "products" in vars(kind):
            return self._linear(module, role, x)
        if kind is AddNorm:
            epsilon = torch.tensor([module.eps], dtype=torch.float32, device="cpu")
            vectors = [self._vector(vector) for vector in (module.weight, module.bias, epsilon)]
            return self._emit(
                Operation.ADD_NORM, self._register(role, x.width), [x, *more], x.width, *vectors
            )
        if kind is Heads:
            keys, values, scope = more
            self.most_heads = max(self.most_heads, module.count)
            sizes = [_whole_vectors(rows.width // module.count) for rows in (keys, values)]
            out = self._register(role, values.width)
            return self._emit(Operation.ATTEND, out, [x, keys, values], module.count, *sizes, scope.keys)
        if kind in ACTIVATIONS and getattr(module, "approximate", "none") == "none":
            return self._emit(ACTIVATIONS[kind], self._register(role, x.width), [x], x.width)
        raise Unsupported(f"it contains a {kind.__name__}")

    def _linear(self, module: Any, role: str, x: Register) -> Register:
        matrix = self._matrix(module.weight)
        columns, length = matrix.shape
        bias = module.weight.new_zeros(columns) if module.bias is None else module.bias
        if _whole_vectors(length) != x.width or len(bias) != columns:
            raise Unsupported(f"{role} does not fit its input or its bias")
        constants = [columns, length, matrix.values.ctypes.data, self._vector(bias)]
        inputs = [x]
        if matrix.scales is not None:
            inputs = self._quantize(x)
            constants.append(matrix.scales.ctypes.data)
        return self._emit(matrix.operation, self._register(role, columns), inputs, *constants)

    def _quantize(self, x: Register) -> list[Register]:
        """Queries, keys and values share the work."""
        if self._quantized is None or self._quantized[0] != x:
            blocks, _, depth = stored_shape(1, x.width)
            words, scales = (
                self._register(f"{name} of {x.width}", width, self._stack)
                for name, width in (("words", blocks * depth // 4), ("scales", blocks))
            )
            self._emit(Operation.QUANTIZE, words, [x, scales], x.width)
            self._quantized = x, words, scales
        return list(self._quantized[1:])

    def _extend_past(self, layer: int, project: Callable[[], Any]) -> list[Register]:
        self._lifetime = "newest"
        newest = project()
        self._lifetime = "decoder"
        self.newest += newest
        return [self._register(f"past of {rows.number}", rows.width, "past") for rows in newest]

    def _project_memory(self, layer: int, project: Callable[[], Any]) -> Any:
        self._stack, self._lifetime = "encoder", "memory"
        projected = project()
        self._stack = self._lifetime = "decoder"
        return projected

    def _register(self, role: str, width: int, lifetime: str | None = None) -> Register:
        lifetime = lifetime or self._lifetime
        name = f"{lifetime} {role} {width}"
        if lifetime in ("memory", "newest"):  # each layer keeps its own
            name += f" {len(self.registers)}"
        if name not in self.registers:
            self.registers[name] = Register(len(self.registers), width)
            self.lifetimes.get(lifetime, []).append(self.registers[name])
        return self.registers[name]

    def _emit(self, operation: Operation, out: Register, inputs: list[Register], *constants: int) -> Register:
        numbers = [register.number for register in (out, *inputs)]
        self._instructions[self._stack].append(
            (operation, *(numbers + [0] * 2)[:4], *(constants + (0,) * 4)[:5])
        )
        if self._quantized and self._quantized[0] == out:
            self._quantized = None
        return out

    def _embedding(self, stack: Any) -> Float32Matrix:
        if type(stack.embed_tokens) is not nn.Embedding or stack.embed_tokens.max_norm is not None:
            raise Unsupported("its embedding is not a plain one")
        return self._matrix(stack.embed_tokens.weight)

    def _matrix(self, weight: Tensor) -> Float32Matrix:
        if type(weight) is not nn.Parameter or not weight.is_cpu:
            raise Unsupported("its weights are not plain tensors on the CPU")
        if self.matrix_type in (Float32Matrix, PanelMatrix) and weight.dtype != torch.float32:
            raise Unsupported("its weights are not float32")
        if id(weight) not in self._matrices:  # tied weights are converted once
            self._matrices[id(weight)] = self.matrix_type(weight, self._arena)
        return self._matrices[id(weight)]

    def _vector(self, tensor: Any) -> int:
        self._vectors.append(
            tensor.detach().to(torch.float32, copy=self.matrix_type is not Float32Matrix).contiguous().numpy()
        )
        return self._vectors[-1].ctypes.data


def _whole_vectors(width: int) -> int:
    if width % LANES:
        raise Unsupported(f"it has a width of {width}, which is not a multiple of {LANES}")
    return width
