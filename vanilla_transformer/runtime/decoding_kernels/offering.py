"""Starts the interpreter on a job, and lets other threads join in."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from vanilla_transformer.runtime.records import COUNTER_SPACING, HELPERS_INSIDE, JOB, TURN, Job
from vanilla_transformer.runtime.simd.compiling import inline
from vanilla_transformer.runtime.simd.emitting import instruction
from vanilla_transformer.runtime.simd.llvm_ir import I32, I64
from vanilla_transformer.runtime.simd.pointers import int64s_at, record_reader
from vanilla_transformer.runtime.simd.sharing import add_shared, read_shared, write_shared

IDLE_POLLS = 2_000_000  # about a millisecond, before a helper leaves

job_at = record_reader(Job)


@inline
def run(job_address: int) -> None:
    """Does the job, and meanwhile offers it on its board, if it has one."""
    job = job_at(job_address)
    board = int64s_at(job.board)
    for counter in range(2 * job.parts):
        int64s_at(job.progress)[counter * COUNTER_SPACING] = 0
    if job.board:
        write_shared(board + JOB, job_address)
        add_shared(board + TURN, 1)
    _work(job.interpreter, job_address, 0)
    if job.board:
        add_shared(board + TURN, 1)
        while read_shared(board + HELPERS_INSIDE):  # they still read the job's memory
            pass


@inline
def help_with_jobs(board_address: int, thread: int) -> None:
    board, last_turn, polls = int64s_at(board_address), 0, 0
    while polls < IDLE_POLLS:
        turn = read_shared(board + TURN)
        polls += 1
        if turn % 2 and turn != last_turn:
            add_shared(board + HELPERS_INSIDE, 1)
            if read_shared(board + TURN) == turn:  # it is still open, so its owner will wait for us
                job_address = read_shared(board + JOB)
                _work(job_at(job_address).interpreter, job_address, thread)
            add_shared(board + HELPERS_INSIDE, -1)
            last_turn, polls = turn, 0


@instruction(types.none)
def _work(builder: Any, address: Any, job: Any, thread: Any) -> None:
    """Calls `interpreter.work` by address. Called by name, it would be compiled again for each caller."""
    unused = cgutils.alloca_once(builder, I64)  # for its result and its exception
    signature = ir.FunctionType(I32, [unused.type, unused.type, I64, I64])
    builder.call(builder.inttoptr(address, signature.as_pointer()), [unused, unused, job, thread])
