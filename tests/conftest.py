import os
import shutil
from pathlib import Path

import pytest

# Set before the libraries are imported. Test workers share the cores, so each takes one thread.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # for the stand-in Hub; a huge one from outside overflows the client
os.environ["OMP_NUM_THREADS"] = "1"
# Not the user's own cache. It lasts between runs, so that the kernels are compiled once.
os.environ["VANILLA_TRANSFORMER_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "compiled")
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # runs the GPU's kernels on the CPU


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """So that no test meets the notice of their compilation by chance."""
    from vanilla_transformer.runtime.machine_code import kernels

    kernels()


@pytest.fixture(scope="module")
def browser():
    """The Chromium or Chrome on PATH."""
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("Chromium is not installed")
    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=flags)
