import os
from pathlib import Path

import pytest

# Set before the libraries are imported. Test workers share the cores, so each takes one thread.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
# Not the user's own cache. It lasts between runs, so that the kernels are compiled once.
os.environ["VANILLA_TRANSFORMER_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "compiled")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """So that no test meets the notice of their compilation by chance."""
    from vanilla_transformer.runtime.machine_code import kernels

    kernels()
