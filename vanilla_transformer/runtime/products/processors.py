"""What each kind of processor offers a matrix product. To support another, add a record."""

from typing import NamedTuple

from vanilla_transformer.runtime.products.packed import Kind


class Processor(NamedTuple):
    name: str
    features: tuple[str, ...]  # that it needs, as LLVM names them
    lanes: int  # 32-bit words in a vector
    tile_vectors: int  # across a tile
    tile_rows: int  # its sums, one row of `b` and one word of `a` must all fit the registers
    dots: dict[Kind, str]  # instructions from dots.py. Other kinds are computed in portable code.
    byte_tile_rows: int = 0  # fewer, if a dot product of bytes needs registers for its partial results
    byte_offset: int = 128  # added to the bytes of `a`, where the instruction wants them unsigned
    is_emulated: bool = False  # all kinds are computed in portable code, for tests on another processor

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.lanes * self.tile_vectors

    @property
    def adds_byte_pairs_in_16_bits(self) -> bool:
        """If so, two neighbouring weights must not both be large."""
        return self.dots.get(Kind.INT8) == "vpmaddubsw"

    def rows(self, kind: Kind) -> int:
        return kind == Kind.INT8 and self.byte_tile_rows or self.tile_rows

    def kind_for(self, precision: str) -> Kind:
        bf16 = Kind.BF16 if Kind.BF16 in self.dots else Kind.BF16_WEIGHTS
        return {"fp32": Kind.FP32, "bf16": bf16, "int16": Kind.INT16, "int8": Kind.INT8}[precision]


AVX2, AVX512 = ("avx2", "fma"), ("avx512f", "avx512bw", "avx512dq", "avx512vl")
IN_TWO_STEPS = {Kind.INT16: "vpmaddwd", Kind.INT8: "vpmaddubsw"}
VNNI = {Kind.INT16: "vpdpwssd", Kind.INT8: "vpdpbusd"}

PORTABLE = Processor("portable", (), lanes=4, tile_vectors=2, tile_rows=4, dots={}, byte_offset=0)
PROCESSORS = (  # best first
    Processor(
        "avx512-bf16", (*AVX512, "avx512vnni", "avx512bf16"), 16, 4, 6, VNNI | {Kind.BF16: "vdpbf16ps"}
    ),
    Processor("avx512-vnni", (*AVX512, "avx512vnni"), 16, 4, 6, VNNI),
    Processor("avx512", AVX512, 16, 4, 6, IN_TWO_STEPS, byte_tile_rows=5),
    Processor("avx-vnni", (*AVX2, "avxvnni"), 8, 2, 6, VNNI),
    Processor("avx2", AVX2, 8, 2, 6, IN_TWO_STEPS, byte_tile_rows=4),
    Processor("neon", ("dotprod",), 4, 4, 5, {Kind.INT8: "sdot"}, byte_offset=0),
    PORTABLE,
)
