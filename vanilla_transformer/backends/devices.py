"""Which device is used when the user names none."""

import torch


def default_device() -> torch.device:
    """A GPU if there is one. Not Apple's, on which nothing has been tested and the CPU's kernels are lost."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if found is None or found.type == "mps" else found
