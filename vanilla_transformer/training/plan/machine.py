"""What the hardware can do, as far as planning a run needs to know."""

from dataclasses import dataclass

import torch

from vanilla_transformer.backends.stand_ins.precision import int16_suits_this_cpu

# Useful arithmetic a second in training. These are nominal, not measured on the spot, so that a command
# plans the same run on a busy machine as on an idle one. The clock, not this guess, ends a timed run.
CPU_THREAD_FLOPS = 60e9
CPU_THREAD_SCALING = 0.8  # n threads do the work of n ** 0.8
CPU_PRECISION_GAIN = {"fp32": 1.0, "int16": 1.3, "bf16": 1.5}
GPU_FLOPS = 20e12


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

    @classmethod
    def of(cls, device: torch.device, processes: int) -> "Machine":
        precision = "bf16" if has_fast_bf16(device) else "fp32"
        if device.type != "cpu":
            return cls(GPU_FLOPS * processes, processes, precision)
        if precision == "fp32" and int16_suits_this_cpu():
            precision = "int16"
        flops = (
            CPU_THREAD_FLOPS * torch.get_num_threads() ** CPU_THREAD_SCALING * CPU_PRECISION_GAIN[precision]
        )
        return cls(flops * processes, processes, precision, is_cpu=True)

    def tokens_in(self, minutes: float, parameters: int) -> float:
        """A target token and its source token cost about 6 operations a parameter, forward and backward."""
        return 60 * minutes * self.flops / (6 * parameters)
