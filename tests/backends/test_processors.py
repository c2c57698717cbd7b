"""Every processor's record, on whichever processor is at hand. .ci/run runs the kernels with several."""

import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from vanilla_transformer.errors import UserError
from vanilla_transformer.runtime import native
from vanilla_transformer.runtime.products import checking, selecting, tile
from vanilla_transformer.runtime.products.packed import DEPTH_MULTIPLE, ROW_MULTIPLE, Kind
from vanilla_transformer.runtime.products.processors import PORTABLE, PROCESSORS
from vanilla_transformer.runtime.products.tile_table import MOST_ROWS, MOST_VECTORS
from vanilla_transformer.runtime.simd.llvm_ir import I8, I64
from vanilla_transformer.runtime.sizes import MOST_LANES

RECORDS = {record.name: record for record in PROCESSORS}
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
CHIPS = [
    ("avx512-bf16", X86, "znver5"),
    ("avx512-bf16", X86, "sapphirerapids"),
    ("avx512-vnni", X86, "icelake-server"),
    ("avx512", X86, "skylake-avx512"),
    ("avx-vnni", X86, "alderlake"),
    ("avx2", X86, "haswell"),
    ("neon", ARM, "neoverse-n1"),
]


@pytest.fixture(autouse=True)
def all_targets():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@pytest.mark.parametrize("name", RECORDS)
def test_a_records_tiles_equal_the_portable_one(name):
    record = RECORDS[name]._replace(is_emulated=True)
    assert checking.fault_of(record, checking.compiled(record, list(tile.tile_sizes(record)))) is None
    assert (
        record.lanes <= MOST_LANES and record.tile_rows <= MOST_ROWS and record.tile_vectors <= MOST_VECTORS
    )
    assert ROW_MULTIPLE % record.panel == DEPTH_MULTIPLE % (2 * record.lanes) == record.tile_vectors % 2 == 0


def test_the_portable_tile_equals_numpy():
    for (kind, rows, vectors), (trial, result) in checking.expected_results(PORTABLE).items():
        if (rows, vectors) != (PORTABLE.tile_rows, PORTABLE.tile_vectors):
            continue
        a, b, addend = (trial.arrays[name] for name in ("a", "b", "addend"))
        sums, factor = 0, 2
        if kind == Kind.INT8:
            a, sums, b = a.view(np.int8), b[0].view(np.int32), np.roll(b, -1, axis=0)
        if kind == Kind.BF16_WEIGHTS:
            b = (b.astype(np.uint32) << 16).view(np.float32)
        if kind >= Kind.INT16:
            factor = trial.arrays["a_scales"][:, None] * trial.arrays["b_scales"]
        a, b = a.reshape(len(a), checking.STEPS, -1), b[:-1].reshape(checking.STEPS, PORTABLE.panel, -1)
        expected = (sums + np.einsum("mkv,knv->mn", a.astype(float), b.astype(float))) * factor + addend
        np.testing.assert_allclose(result[:rows], np.maximum(expected, -50_000)[:rows], rtol=1e-6)


@pytest.mark.parametrize(("name", "triple", "chip"), CHIPS, ids=[chip for _, _, chip in CHIPS])
def test_a_full_tile_is_its_instruction_on_whole_registers(name, triple, chip):
    record = RECORDS[name]
    machine, register = (
        checking.machine_for(record, triple, chip),
        {16: "%zmm", 8: "%ymm", 4: ".4s"}[record.lanes],
    )
    for kind, instruction in {Kind.FP32: "fmla" if triple == ARM else "vfmadd", **record.dots}.items():
        module = tile.tiles_module(record, [(kind, record.rows(kind), record.tile_vectors)])
        assembly = machine.emit_assembly(native.optimized(module, machine))
        loop = re.search(r"(\.LBB0_\d+):\n((?:\t.*\n)*?)\t(?:j|b\.|cb).*\1\n", assembly)[2].splitlines()
        assert (
            sum(instruction in line and register in line for line in loop)
            == record.rows(kind) * record.tile_vectors
        )
        assert not [line for line in loop if "%rsp" in line or "[sp" in line]  # no sum leaves its register


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")),
    reason="needs qemu-user and binutils-aarch64-linux-gnu",
)
def test_the_arm_tiles_on_an_emulated_arm(tmp_path):
    """A program without a C library: it holds the operands, runs each tile, and writes out what it got."""
    record, start = RECORDS["neon"], 0x10000000
    expected, data, cases = checking.expected_results(record), bytearray(), []

    def placed(array):
        data.extend(array.tobytes() + bytes(-array.nbytes % 16))
        return start + len(data) - array.nbytes - -array.nbytes % 16

    for size, (trial, _) in expected.items():
        trial.arrays["out"].fill(0)
        fields = trial.tile(placed)
        cases.append((size, placed(np.array(fields, np.int64)), fields.out - start))
    module = tile.tiles_module(record, list(expected))
    memory = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), "memory")
    memory.initializer, memory.section = ir.Constant(memory.value_type, data), ".operands"
    builder = ir.IRBuilder(
        ir.Function(module, ir.FunctionType(ir.VoidType(), []), "run").append_basic_block()
    )
    for size, fields, _ in cases:
        function = module.globals[tile.tile_name(*size)]
        builder.call(function, [builder.inttoptr(I64(fields), function.args[0].type)])
    builder.ret_void()
    machine = llvm.Target.from_triple(ARM).create_target_machine("neoverse-n1")
    (tmp_path / "tiles.o").write_bytes(machine.emit_object(native.optimized(module, machine)))
    write_and_exit = (
        f"mov x0, 1; ldr x1, ={start}; ldr x2, ={len(data)}; mov x8, 64; svc 0; mov x0, 0; mov x8, 93; svc 0"
    )
    (tmp_path / "start.s").write_text(f".global _start\n_start: bl run; {write_and_exit}\n")
    for command in (
        "aarch64-linux-gnu-as start.s -o start.o",
        f"aarch64-linux-gnu-ld start.o tiles.o --section-start=.operands={start:#x} -o tiles",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    with (tmp_path / "memory").open("wb") as output:
        subprocess.run(["qemu-aarch64", "-cpu", "max", tmp_path / "tiles"], stdout=output, check=True)
    for size, _, offset in cases:
        right = expected[size][1]
        assert np.array_equal(
            np.fromfile(tmp_path / "memory", np.float32, right.size, offset=offset), right.ravel()
        ), size


@pytest.mark.parametrize("fault", ["wrong numbers", "no such instruction"])
def test_a_faulty_record_gives_way(fault, monkeypatch, caplog):
    faulty, add_dots = PORTABLE._replace(name="faulty"), tile.add_dots

    def with_a_fault(builder, record, kind, sums, a, b):
        if record == faulty and fault == "no such instruction":
            raise RuntimeError
        return add_dots(builder, record, kind, sums, a, a if record == faulty and kind == Kind.INT8 else b)

    monkeypatch.setattr(tile, "add_dots", with_a_fault)
    notes, _ = selecting._first_that_passes([faulty, PORTABLE])
    assert notes["candidate"] == 1 and "The faulty kernels are not used" in caplog.text


def test_the_best_record_with_all_its_features_is_chosen(monkeypatch):
    monkeypatch.setattr(native, "host", lambda: (X86, "", "+avx2,+fma,+avxvnni,+avx512f,-avx512bw"))
    monkeypatch.delenv(selecting.SETTING, raising=False)
    assert [record.name for record in selecting._candidates()] == ["avx-vnni", "avx2", "portable"]
    for name, is_emulated in {"avx2": False, "neon": True}.items():
        monkeypatch.setenv(selecting.SETTING, name)
        assert selecting._candidates()[0] == RECORDS[name]._replace(is_emulated=is_emulated)
    monkeypatch.setenv(selecting.SETTING, "avx3")
    with pytest.raises(UserError, match="avx3.*avx-vnni"):
        selecting._candidates()


@pytest.mark.parametrize(("flags", "name"), [("fp asimd asimddp", "neon"), ("fp asimd", "portable")])
def test_arms_dot_products_are_found_although_llvm_does_not_report_them(flags, name, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"Features\t: {flags}\n")
    monkeypatch.setattr(native, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(native, "host", native.host.__wrapped__)
    monkeypatch.setattr(native.sys, "platform", "linux")
    monkeypatch.setattr(llvm, "get_process_triple", lambda: ARM)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
    monkeypatch.delenv(selecting.SETTING, raising=False)
    assert selecting._candidates()[0].name == name
