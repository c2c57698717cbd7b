"""The memory in which one thread's instructions run."""

from typing import Any

import numpy as np

from vanilla_transformer.model.sampling import Sampling
from vanilla_transformer.runtime.alignment import CACHE_LINE, aligned_bytes
from vanilla_transformer.runtime.lowering import Code, Lifetime
from vanilla_transformer.runtime.machine_code import kernels
from vanilla_transformer.runtime.products.packed import ROW_MULTIPLE, WORD_BYTES
from vanilla_transformer.runtime.records import COUNTER_SPACING, Ban, Job, Wanted, float_bits
from vanilla_transformer.runtime.sizes import scores_size

# Between registers, whose first rows would otherwise compete for one set of the cache.
STAGGER = 9 * CACHE_LINE
NO_SAMPLING = Sampling()


class TooLong(Exception):
    """A sentence has outgrown the length for which the program was traced."""


class Buffer:
    """An array with its address, which NumPy is slow to give."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.address = array, array.ctypes.data


class Workspace:
    """It grows as needed, and serves one call after another: a short sentence would feel fresh memory."""

    def __init__(self, code: Code, weights: list[int]) -> None:
        self.code, self.kernels = code, kernels()
        self.encoder, self.decoder, self.screening = map(Buffer, (code.encoder, code.decoder, code.screening))
        self.addresses = Buffer(np.array(weights + [0] * (code.places - len(weights)), np.int64))
        self.registers: dict[int, np.ndarray] = {}  # by place
        self.capacity = dict.fromkeys(Lifetime, 0)  # rows
        self.buffers: dict[str, Buffer] = {}
        self.size = 0  # of all that it has allocated, in bytes

    def reserve(self, lifetime: Lifetime, rows: int, keep: bool = False) -> None:
        """Makes room for this many rows. With `keep`, those that are there stay."""
        if rows <= self.capacity[lifetime]:
            return
        rows = self.capacity[lifetime] = rows + -rows % ROW_MULTIPLE
        registers = self.code.registers[lifetime]
        block = aligned_bytes(sum(WORD_BYTES * rows * width + STAGGER for _, width in registers))
        address, offset = block.ctypes.data, 0
        self.size += len(block)
        for place, width in registers:
            register = block[offset : offset + WORD_BYTES * rows * width]
            if keep and place in self.registers:
                register[: len(self.registers[place])] = self.registers[place]
            self.registers[place], self.addresses.array[place] = register, address + offset
            offset += len(register) + STAGGER

    def buffer(self, name: str, size: int, dtype: Any = np.int32) -> Buffer:
        """With room for at least `size` values. It replaces a smaller one of that name."""
        buffer = self.buffers.get(name)
        if buffer is None or len(buffer.array) < size:
            room = size + size // 2 + 1
            buffer = self.buffers[name] = Buffer(aligned_bytes(room * np.dtype(dtype).itemsize).view(dtype))
            self.size += buffer.array.nbytes
        return buffer

    def filled(self, name: str, values: Any, dtype: Any = np.int32) -> int:
        """The address of a buffer that begins with these values."""
        buffer = self.buffer(name, len(values), dtype)
        buffer.array[: len(values)] = values
        return buffer.address

    def job(
        self,
        rows: int,
        most_keys: int,
        parts: int,
        board: int,
        wanted: Wanted = Wanted.BEST,
        count: int = 1,
        bans: Any = (),
        sampling: Sampling | None = None,
        maps: np.ndarray | None = None,
    ) -> Buffer:
        """With all but its first four fields. The buffer of lists must be in place. `bans` is flat."""
        scratch_size = self.code.most_heads * scores_size(most_keys) + 2 * COUNTER_SPACING
        temperature, top_k, top_p = sampling or NO_SAMPLING
        job = Job(
            instructions=0,
            instruction_count=0,
            rows=0,
            states=0,
            interpreter=self.kernels.interpreter,
            addresses=self.addresses.address,
            lists=self.buffers["lists"].address,
            scratch=self.buffer("scratch", parts * scratch_size, np.float32).address,
            scratch_size=scratch_size,
            progress=self.buffer("progress", 2 * parts * COUNTER_SPACING, np.int64).address,
            parts=parts,
            board=board,
            log_probs=self.buffer("log_probs", rows * count, np.float32).address,
            tokens=self.buffer("tokens", rows * count).address,
            wanted=wanted,
            candidates=count,
            bans=self.filled("bans", bans, np.int64),
            ban_count=len(bans) // len(Ban._fields),
            temperature=float_bits(temperature),
            top_k=min(top_k, self.code.logits.width),
            top_p=float_bits(top_p),
            maps=0 if maps is None else maps.ctypes.data,
            map_count=self.code.map_count,
            map_width=0 if maps is None else maps.shape[2],
        )
        self.filled("job", job, np.int64)
        return self.buffers["job"]


def check_range(numbers: Any, stop: int, name: str) -> None:
    if len(numbers) and not 0 <= numbers.min() <= numbers.max() < stop:
        raise IndexError(f"A {name} lies outside 0 to {stop - 1}.")
