"""What the kernels change for the whole process must not reach other code, or outlast its block."""

import json
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from numba.core.errors import TypingError

from vanilla_transformer.backends.stand_ins import memory
from vanilla_transformer.runtime.alignment import CACHE_LINE
from vanilla_transformer.runtime.simd.pointers import floats_at

BLOCK_BYTES = 2**27  # glibc would never keep a block of this size by itself

# Prints how much of a block stays resident once it is freed: before, inside and after `keeping_freed_memory`.
MEMORY_PROBE = f"""
import contextlib, json, mmap, pathlib, sys
import numpy as np
from vanilla_transformer.backends.stand_ins.memory import keeping_freed_memory

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

def use_a_block():
    np.ones({BLOCK_BYTES}, np.uint8)

def note(moment):
    kept[moment] = (resident() - baseline) / {BLOCK_BYTES}

kept, baseline = dict(), resident()
use_a_block()
note("before")
with contextlib.suppress(InterruptedError), keeping_freed_memory():
    use_a_block()
    note("inside")
    if sys.argv[1] == "exception":
        raise InterruptedError
note("on leaving")
use_a_block()
note("later")
print(json.dumps(kept))
"""


def test_adding_to_a_pointer_works_on_ours_and_still_not_on_numbas():
    values = np.arange(5, dtype=np.float32)
    assert numba.njit(lambda address: (floats_at(address) + 3)[0])(values.ctypes.data) == 3

    signature = (numba.types.CPointer(numba.float32),)
    numba.njit(signature)(lambda pointer: pointer[3])  # so it is the sum that is refused below
    with pytest.raises(TypingError, match=r"add\(float32\*, "):
        numba.njit(signature)(lambda pointer: (pointer + 3)[0])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")
@pytest.mark.parametrize("ending", ["normal", "exception"])
def test_freed_memory_is_kept_inside_the_block_and_nowhere_else(ending):
    probe = subprocess.run([sys.executable, "-c", MEMORY_PROBE, ending], capture_output=True, text=True)
    assert probe.returncode == 0, probe.stderr
    expected = {"before": 0, "inside": 1, "on leaving": 0, "later": 0}
    assert json.loads(probe.stdout) == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("shape", [(3, 5), (memory.SMALLEST_PLAIN_BLOCK + 1, 3)], ids=["torch's", "NumPy's"])
def test_empty_tensors_start_on_a_cache_line(shape):
    tensor = memory.empty(*shape)
    assert tensor.shape == shape and tensor.dtype == torch.float32 and tensor.is_contiguous()
    assert tensor.data_ptr() % CACHE_LINE == 0
