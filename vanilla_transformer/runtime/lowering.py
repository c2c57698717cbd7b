"""Turns a program into instructions for the interpreter, having checked that all its sizes agree."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vanilla_transformer.runtime.program import SOURCE, TARGET, Operation, Program, Unsupported
from vanilla_transformer.runtime.records import POSITION, TOKEN, Instruction, Layout, Opcode
from vanilla_transformer.runtime.sizes import LANES, stored_shape
from vanilla_transformer.runtime.weights import Need

OPERANDS = ("first", "second", "third", "fourth")


class Lifetime(enum.Enum):
    ENCODING = "while the encoder runs"
    MEMORY = "for a batch: the source's keys and values"
    STEP = "for one step of the decoder"
    PAST = "for a batch, growing by a step's rows at a time: the target's keys and values"


class Register(NamedTuple):
    """Holds [rows, width] float32 values."""

    place: int  # in the table of addresses. A PAST register's next place is where the step's own rows go.
    width: int


@dataclass(eq=False)
class Result:
    """An instruction that has no registers yet. Its operands are other results, or arrays."""

    side: int
    instruction: Instruction
    operands: list["Result | Need | None"]
    is_kept: bool = False  # attention in the decoder reads it
    place: int = field(init=False)

    @property
    def width(self) -> int:
        return self.instruction.width


class Code:
    """A program's instructions, for one layout of the weights. The table of addresses starts with `needs`."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self.program, self.layout = program, layout
        self.vocab_sizes = [2**31, 2**31]  # by side: the rows of its smallest table
        self.most_heads = 1
        self._results: list[Result] = []
        self._quantized: dict[Result, Result] = {}
        self._uses = Counter(number for operation in program.operations for number in operation.inputs)
        lowered: list[Result] = []
        for operation in program.operations:
            lowered.append(self._lower(operation, [lowered[number] for number in operation.inputs]))
        _require(lowered[-1].side == TARGET, "its logits are not those of the target")

        operands = (operand for result in self._results for operand in result.operands)
        self.needs = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Need)))
        self.registers: dict[Lifetime, list[Register]] = {lifetime: [] for lifetime in Lifetime}
        self.places = len(self.needs)
        self.encoder, self.decoder = self._assign_registers(SOURCE), self._assign_registers(TARGET)
        self.logits = Register(lowered[-1].place, lowered[-1].width)

    def _lower(self, operation: Operation, inputs: list[Result]) -> Result:
        kind, side, width, _, arrays, settings = operation

        def emit(opcode: Opcode, operands: list[Any], **sizes: int) -> Result:
            self._results.append(Result(side, Instruction(opcode, width, **sizes), operands))
            return self._results[-1]

        rows = inputs[:1] if kind == "attend" else inputs
        _require(width > 0 and all(x.side == side for x in rows), "it mixes source and target tokens")
        if kind == "positions":
            _require(settings[0] >= self.program.length, "its table of positions is too short")
            return emit(Opcode.LOOK_UP, [Need(arrays[0], (settings[0], width))], option=POSITION)
        if kind == "tokens":
            self.vocab_sizes[side] = min(self.vocab_sizes[side], settings[0])
            table = self._matrix(arrays[0], settings[0], width)
            return emit(Opcode.LOOK_UP, table, layout=self.layout, depth=settings[0], option=TOKEN)
        x = inputs[0]
        if kind == "linear":
            weight, scales = self._matrix(arrays[0], width, _whole_vectors(x.width))
            operands = [self._quantize(x) if scales else x, weight, Need(arrays[1], (width,)), scales]
            return emit(Opcode.LINEAR, operands, layout=self.layout, depth=x.width)
        if kind == "columns":
            _require(0 <= settings[0] <= x.width - width, "it takes columns that are not there")
            return emit(Opcode.COLUMNS, [x], depth=x.width, option=settings[0])
        if kind == "attend":
            (_, keys, values), (heads, scale) = inputs, settings
            d_k, d_v = _whole_vectors(x.width // heads), _whole_vectors(width // heads)
            widths = heads * d_k, heads * d_k, heads * d_v, heads * d_v
            _require((x.width, keys.width, values.width, width) == widths, "its heads differ in width")
            _require(keys.side == values.side <= side, "its encoder attends to the target")
            self.most_heads = max(self.most_heads, heads)
            for kept in (keys, values):
                kept.is_kept |= side == TARGET
            return emit(
                Opcode.ATTEND, list(inputs), heads=heads, depth=d_k, option=keys.side, number=_bits(scale)
            )

        _require(all(other.width == width for other in inputs), "it combines rows of different widths")
        vectors = [Need(name, (width,)) for name in arrays]
        if kind == "norm":
            _whole_vectors(width)
            (gain, bias), addend = vectors, None
            is_sum = x.instruction.opcode == Opcode.ADD and x.instruction.depth
            if is_sum and self._uses[operation.inputs[0]] == 1:  # the paper's "Add & Norm", in one pass
                self._results.remove(x)
                x, addend = x.operands  # type: ignore[assignment]
            return emit(Opcode.NORM, [x, gain, bias, addend], option=bool(addend), number=_bits(settings[0]))
        if kind in ("add", "multiply"):
            _require(len(inputs) + len(vectors) == 2, f"its {kind} lacks an operand")
            return emit(Opcode[kind.upper()], [*inputs, *vectors], depth=0 if vectors else width)
        _require(Opcode[kind.upper()] >= Opcode.RELU, f"it uses {kind}")
        return emit(Opcode[kind.upper()], [x])

    def _matrix(self, name: str, rows: int, columns: int) -> list[Any]:
        values = Need(name, (rows, columns), self.layout)
        return [values, values._replace(is_scales=True) if self.layout == Layout.INT8 else None]

    def _quantize(self, x: Result) -> Result:
        """Queries, keys and values share the work. The register holds all the scales, then the bytes."""
        if x not in self._quantized:
            blocks, _, depth = stored_shape(1, x.width)
            instruction = Instruction(Opcode.QUANTIZE, blocks * (1 + depth // 4), depth=x.width)
            self._quantized[x] = Result(x.side, instruction, [x])
            self._results.append(self._quantized[x])
        return self._quantized[x]

    def _assign_registers(self, side: int) -> np.ndarray:
        """A register is used again once nothing more reads it, so that a step stays in the cache."""
        results = [result for result in self._results if result.side == side]
        last_reader = {operand: result for result in results for operand in result.operands}
        passing, kept = (
            (Lifetime.ENCODING, Lifetime.MEMORY) if side == SOURCE else (Lifetime.STEP, Lifetime.PAST)
        )
        places = {need: place for place, need in enumerate(self.needs)}
        free: dict[int, list[int]] = defaultdict(list)  # by width
        instructions = []
        for result in results:
            if free[result.width] and not result.is_kept:
                result.place = free[result.width].pop()
            else:
                self.registers[kept if result.is_kept else passing].append(
                    Register(self.places, result.width)
                )
                self.places += 2 if result.is_kept and side == TARGET else 1
                result.place = self.places - 1
            operands = [
                operand.place if isinstance(operand, Result) else places.get(operand, 0)  # type: ignore[arg-type]
                for operand in result.operands
            ]
            if result.instruction.opcode == Opcode.ATTEND and result.instruction.option == TARGET:
                operands[1:] = [place - 1 for place in operands[1:]]  # all past rows, not just the step's
            instructions.append(
                result.instruction._replace(out=result.place, **dict(zip(OPERANDS, operands, strict=False)))
            )
            for operand in dict.fromkeys(result.operands):
                if isinstance(operand, Result) and last_reader[operand] is result and not operand.is_kept:
                    free[operand.width].append(operand.place)
        return np.array(instructions, np.int64).reshape(-1, len(Instruction._fields))


def _bits(number: float) -> int:
    return int(np.array([number, 0], np.float32).view(np.int64)[0])


def _whole_vectors(width: int) -> int:
    _require(width % LANES == 0, f"it has a width of {width}, which is not a multiple of {LANES}")
    return width


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise Unsupported(fault)
