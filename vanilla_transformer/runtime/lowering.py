"""Turns a program into instructions for the interpreter, having checked that all its sizes agree."""

import enum
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vanilla_transformer.runtime.products.packed import (
    ROW_MULTIPLE,
    WORD_BYTES,
    Kind,
    packed_bytes,
    reads_floats,
)
from vanilla_transformer.runtime.products.selecting import processor
from vanilla_transformer.runtime.program import SOURCE, TARGET, Operation, Program, Unsupported
from vanilla_transformer.runtime.records import OWN_LIST, SOURCE_LIST, Instruction, Opcode, float_bits
from vanilla_transformer.runtime.weights import Need

OPERANDS = ("first", "second", "third", "fourth", "fifth")


class Lifetime(enum.Enum):
    ENCODING = "while the encoder runs"
    MEMORY = "for a sentence, in slots: the source's keys and values"
    STEP = "for one step of the decoder"
    PAST = "for a sentence, in slots: the target's keys and values"


class Register(NamedTuple):
    """Holds [rows, width] float32 values."""

    place: int  # in the table of addresses
    width: int


@dataclass(eq=False)
class Result:
    """An instruction that has no registers yet. Its operands are other results, or arrays."""

    side: int
    instruction: Instruction
    operands: list[Result | Need | None]
    place: int = field(init=False)

    @property
    def width(self) -> int:
        return self.instruction.width

    @property
    def opcode(self) -> int:
        return self.instruction.opcode


class Code:
    """A program's instructions at one precision. The table of addresses starts with `needs`.

    `encoder` fills the memory. `decoder` computes logits, and its last instruction chooses from them.
    `screening` is a quicker decoder that only finds the best token, or else is the same.
    """

    def __init__(self, program: Program, precision: str) -> None:
        self.program, self.precision, self.kind = program, precision, processor().kind_for(precision)
        self.vocab_sizes = [2**31, 2**31]  # by side: the rows of its smallest table
        self.most_heads = 1
        self.map_count = 0  # heads that attend to the source, in all of the decoder
        self._results: list[Result] = []
        self._copies: dict[tuple[Result, Kind | None], Result] = {}  # packed, or with None kept in slots
        self._uses = Counter(number for operation in program.operations for number in operation.inputs)
        lowered: list[Result] = []
        for operation in program.operations:
            lowered.append(self._lower(operation, [lowered[number] for number in operation.inputs]))
        logits = lowered[-1]
        _require(logits.side == TARGET, "its logits are not those of the target")
        steps = [result.instruction for result in self._results if result.side == TARGET]
        self.step_weights = sum(step.width * step.depth for step in steps if step.opcode == Opcode.LINEAR)

        choice = self._emit(TARGET, Opcode.CHOOSE, logits.width, [logits])
        exact = list(self._results)
        is_screened = program.operations[-1].kind == "linear" and self._add_screening(logits)
        rough = (
            [result for result in self._results if result not in (logits, choice)] if is_screened else exact
        )

        operands = (operand for result in self._results for operand in result.operands)
        self.needs = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Need)))
        self.registers: dict[Lifetime, list[Register]] = {lifetime: [] for lifetime in Lifetime}
        self.places = len(self.needs)
        for side in (SOURCE, TARGET):
            self._assign_registers(side)
        self.encoder, self.decoder = _instructions(exact, SOURCE), _instructions(exact, TARGET)
        self.screening = _instructions(rough, TARGET)
        self.logits = Register(logits.place, logits.width)

    def _emit(self, side: int, opcode: Opcode, width: int, operands: list[Any], **sizes: int) -> Result:
        self._results.append(Result(side, Instruction(opcode, width, **sizes), operands))
        return self._results[-1]

    def _lower(self, operation: Operation, inputs: list[Result]) -> Result:
        kind, side, width, _, arrays, settings = operation

        def emit(opcode: Opcode, operands: list[Any], **sizes: int) -> Result:
            return self._emit(side, opcode, width, operands, **sizes)

        rows = inputs[:1] if kind == "attend" else inputs
        _require(width > 0 and all(x.side == side for x in rows), "it mixes source and target tokens")
        if kind == "positions":
            _require(settings[0] >= self.program.length, "its table of positions is too short")
            return emit(Opcode.POSITIONS, [Need(arrays[0], (settings[0], width))])
        if kind == "tokens":
            self.vocab_sizes[side] = min(self.vocab_sizes[side], settings[0])
            table = Need(arrays[0], (settings[0], width), self.kind)
            return emit(Opcode.TOKENS, [table], kind=self.kind, depth=settings[0])
        x = inputs[0]
        if kind == "linear":
            return self._linear(x, Need(arrays[0], (width, x.width), self.kind), Need(arrays[1], (width,)))
        if kind == "columns":
            _require(0 <= settings[0] <= x.width - width, "it takes columns that are not there")
            return emit(Opcode.COLUMNS, [x], depth=x.width, option=settings[0])
        if kind == "attend":
            (_, keys, values), (heads, scale) = inputs, settings
            d_k, d_v = x.width // heads, width // heads
            widths = heads * d_k, heads * d_k, heads * d_v, heads * d_v
            _require((x.width, keys.width, values.width, width) == widths, "its heads differ in width")
            _require(keys.side == values.side <= side, "its encoder attends to the target")
            self.most_heads = max(self.most_heads, heads)
            operands = [x, *(self._copy(rows, None) if side == TARGET else rows for rows in (keys, values))]
            slots = OWN_LIST if keys.side == side else SOURCE_LIST
            sizes = {"heads": heads, "depth": d_k, "first_map": self.map_count}
            self.map_count += heads * (slots == SOURCE_LIST)
            return emit(Opcode.ATTEND, operands, option=slots, number=float_bits(scale), **sizes)

        _require(all(other.width == width for other in inputs), "it combines rows of different widths")
        vectors = [Need(name, (width,)) for name in arrays]
        is_only_reader = self._uses[operation.inputs[0]] == 1
        if kind == "norm":
            (gain, bias), addend = vectors, None
            if x.opcode == Opcode.ADD and x.instruction.depth and is_only_reader:  # "Add & Norm" in one pass
                self._results.remove(x)
                x, addend = x.operands  # type: ignore[assignment]
            return emit(
                Opcode.NORM, [x, gain, bias, addend], option=bool(addend), number=float_bits(settings[0])
            )
        if kind in ("add", "multiply"):
            _require(len(inputs) + len(vectors) == 2, f"its {kind} lacks an operand")
            return emit(Opcode[kind.upper()], [*inputs, *vectors], depth=0 if vectors else width)
        if kind == "relu" and x.opcode == Opcode.LINEAR and is_only_reader:  # as the product is stored
            x.instruction = x.instruction._replace(number=float_bits(0))
            return x
        _require(Opcode[kind.upper()] >= Opcode.RELU, f"it uses {kind}")
        return emit(Opcode[kind.upper()], [x])

    def _linear(self, x: Result, weight: Need, bias: Any) -> Result:
        assert weight.kind is not None
        operands = [x if reads_floats(weight.kind) else self._copy(x, weight.kind), weight, bias]
        sizes = {"kind": weight.kind, "depth": x.width, "number": float_bits(-math.inf)}
        return self._emit(x.side, Opcode.LINEAR, weight.shape[0], operands, **sizes)

    def _copy(self, x: Result, kind: Kind | None) -> Result:
        """Made once: queries, keys and values read the same packed rows."""
        if (x, kind) not in self._copies:
            if kind is None:
                copy = self._emit(x.side, Opcode.KEEP, x.width, [x])
            else:
                width = packed_bytes(kind, ROW_MULTIPLE, x.width) // ROW_MULTIPLE // WORD_BYTES
                copy = self._emit(x.side, Opcode.PACK, width, [x], kind=kind, depth=x.width)
            self._copies[x, kind] = copy
        return self._copies[x, kind]

    def _add_screening(self, logits: Result) -> bool:
        """The last linear is about half of a step, and in bytes it takes a half or a quarter of the time."""
        if not reads_floats(self.kind) or Kind.INT8 not in processor().dots:
            return False
        x, weight, bias = logits.operands
        assert isinstance(x, Result) and isinstance(weight, Need)
        rough = self._linear(x, weight._replace(kind=Kind.INT8), bias)
        operands = [rough, x, weight, bias, weight._replace(is_bounds=True)]
        self._emit(TARGET, Opcode.SCREEN, logits.width, operands, kind=self.kind, depth=x.width)
        return True

    def _assign_registers(self, side: int) -> None:
        """A register is used again after its last reader's phase, so that a step stays in the cache."""
        results = [result for result in self._results if result.side == side]
        last_reader = {operand: result for result in results for operand in result.operands}
        passing, kept = (
            (Lifetime.ENCODING, Lifetime.MEMORY) if side == SOURCE else (Lifetime.STEP, Lifetime.PAST)
        )
        places: dict[Any, int] = {need: place for place, need in enumerate(self.needs)}
        free: dict[int, list[int]] = defaultdict(list)  # by width
        for number, phase in enumerate(_phases(results)):
            for result in phase:
                if result.opcode in (Opcode.CHOOSE, Opcode.SCREEN):
                    result.place = 0  # they write elsewhere
                elif free[result.width] and result.opcode != Opcode.KEEP:
                    result.place = free[result.width].pop()
                else:
                    lifetime = kept if result.opcode == Opcode.KEEP else passing
                    self.registers[lifetime].append(Register(self.places, result.width))
                    result.place, self.places = self.places, self.places + 1
                operands = [x.place if isinstance(x, Result) else places.get(x, 0) for x in result.operands]
                result.instruction = result.instruction._replace(
                    out=result.place, phase=number, **dict(zip(OPERANDS, operands, strict=False))
                )
            for x in dict.fromkeys(operand for result in phase for operand in result.operands):
                if isinstance(x, Result) and last_reader[x] in phase and x.opcode != Opcode.KEEP:
                    free[x.width].append(x.place)


def _phases(results: list[Result]) -> list[list[Result]]:
    """Within a phase, no thread reads what another writes."""
    phases: list[list[Result]] = []
    for result in results:
        is_linear, phase = result.opcode == Opcode.LINEAR, phases[-1] if phases else []
        # Threads divide a product by its columns, and all else by rows. Attention reads other rows too. But
        # in a step, the only new slot that a row attends to is its own.
        shared = (
            result.operands[:1]
            if is_linear
            else result.operands[1:]
            if result.opcode == Opcode.ATTEND
            else []
        )
        must_wait = any(x in phase and x.opcode != Opcode.KEEP for x in shared if isinstance(x, Result))
        if not phase or must_wait or is_linear != (phase[0].opcode == Opcode.LINEAR):
            phases.append([])
        phases[-1].append(result)
    return phases


def _instructions(results: list[Result], side: int) -> np.ndarray:
    instructions = [result.instruction for result in results if result.side == side]
    return np.array(instructions, np.int64).reshape(-1, len(Instruction._fields))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise Unsupported(fault)
