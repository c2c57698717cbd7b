"""What the hardware can do, as far as planning a run needs to know."""

from dataclasses import dataclass

import torch

from vanilla_transformer.backends.stand_ins.precision import int16_suits_this_cpu

# Useful arithmetic a second in training. These are nominal, not measured on the spot, so that a command
# plans the same run on a busy machine as on an idle one. The clock, not this guess, ends a timed run.
CPU_THREAD_FLOPS = 60e9
CPU_THREAD_SCALING = 0.8  # n threads do the work of n ** 0.8
CPU_PRECISION_GAIN = {"fp32": 1.0, "int16": 1.3, "bf16": 1.5}
# A GPU's rate is that of its multiprocessors. These are one's operations a cycle, by compute capability.
BF16_OPERATIONS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
CONSUMER_BF16_OPERATIONS, FP32_OPERATIONS = 512, 128
GPU_CYCLES, GPU_USEFUL_SHARE = 1.5e9, 0.4
OTHER_ACCELERATOR_FLOPS = 1e12
MOST_TOKENS_A_SECOND = 1.5e6  # that one process feeds to a GPU
BATCH_TOKENS, LARGE_BATCH_TOKENS, LARGE_MEMORY = 8192, 25_000, 38 * 2**30


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 is emulated and many times slower than fp32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@dataclass(frozen=True)
class Machine:
    flops: float  # of all processes together
    processes: int = 1
    precision: str = "fp32"  # the fastest that trains as well as fp32
    is_cpu: bool = False
    batch_tokens: int = BATCH_TOKENS  # the most on one device; larger updates are accumulated

    @classmethod
    def of(cls, device: torch.device, processes: int) -> Machine:
        precision = "bf16" if has_fast_bf16(device) else "fp32"
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            generation = (card.major, card.minor) if torch.version.hip is None else (0, 0)
            operations = (
                BF16_OPERATIONS.get(generation, CONSUMER_BF16_OPERATIONS)
                if precision == "bf16"
                else FP32_OPERATIONS
            )
            flops = card.multi_processor_count * operations * GPU_CYCLES * GPU_USEFUL_SHARE
            batch_tokens = LARGE_BATCH_TOKENS if card.total_memory >= LARGE_MEMORY else BATCH_TOKENS
            return cls(flops * processes, processes, precision, batch_tokens=batch_tokens)
        if device.type != "cpu":
            return cls(OTHER_ACCELERATOR_FLOPS * processes, processes, precision)
        if precision == "fp32" and int16_suits_this_cpu():
            precision = "int16"
        flops = (
            CPU_THREAD_FLOPS * torch.get_num_threads() ** CPU_THREAD_SCALING * CPU_PRECISION_GAIN[precision]
        )
        return cls(flops * processes, processes, precision, is_cpu=True)

    def tokens_in(self, minutes: float, parameters: int) -> float:
        """A target token and its source token cost about 6 operations a parameter, forward and backward."""
        return 60 * minutes * min(self.flops / (6 * parameters), MOST_TOKENS_A_SECOND * self.processes)
