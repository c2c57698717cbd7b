"""Compiles the kernels of a step and a search for a compute capability such as 86, with no GPU at hand.

Prints the most shared memory that each needs. The widest heads in float32 need most.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import triton
from gpu_models import take_the_cpu_for_a_gpu
from toy_models import toy_batch, toy_model
from triton.backends.compiler import GPUTarget

target, shared, run = GPUTarget("cuda", int(sys.argv[1]), 32), Counter(), triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = run(kernel, *arguments, warmup=True, **options)
    shared[compiled.name] = max(shared[compiled.name], compiled.metadata.shared)


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)
take_the_cpu_for_a_gpu(setattr)
model, batch = toy_model(d_model=256, encoder_layers=1, decoder_layers=1, dropout=0.1).train(), toy_batch()
model(**batch, num_items_in_batch=1).loss.backward()
model.eval().generate(batch["input_ids"], max_new_tokens=1)
for name, size in shared.items():
    print(name, size)
