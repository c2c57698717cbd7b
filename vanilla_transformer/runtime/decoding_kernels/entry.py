"""The one function that Python calls. With several, Numba would compile all that they share for each."""

from vanilla_transformer.runtime.decoding_kernels.offering import help_with_jobs, run
from vanilla_transformer.runtime.decoding_kernels.searching import search
from vanilla_transformer.runtime.records import Command
from vanilla_transformer.runtime.simd.compiling import routine


@routine
def enter(command: int, address: int, thread: int) -> None:
    if command == Command.RUN:
        run(address)
    elif command == Command.SEARCH:
        search(address)
    else:
        help_with_jobs(address, thread)
