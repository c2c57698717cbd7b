"""Other devices: a GPU if there is one, and what stand-ins for it can show."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_models import search_options, sentences, toy_batch, toy_model

from vanilla_transformer import describe_backend
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.model.steps import TorchDecoding
from vanilla_transformer.training.loop.muon import Muon

SCRIPTS = Path(__file__).parents[2] / "scripts"
CHECKS = runpy.run_path(str(SCRIPTS / "device_checks.py"))["CHECKS"]
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", [name for name in CHECKS if name != "demo"])  # which has a test of its own
def test_the_device_checks_pass(name, device):
    CHECKS[name](device)


def test_the_gpu_benchmark_runs_to_its_end_on_a_cpu(tmp_path):
    demo_corpus(30, seed=0).rename_columns({"source": "en", "target": "de"}).to_json(tmp_path / "pairs.jsonl")
    command = [sys.executable, SCRIPTS / "benchmark_gpu.py", tmp_path / "pairs.jsonl", "--skip", *CHECKS]
    command += ["--device", "cpu", "--presets", "tiny", "--scale", "0.01"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stdout.count("| ours") == 3


class DevicesSeen(TorchDispatchMode):
    """The devices of all that torch's operators return. A lone number may be anywhere."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.devices |= {
            leaf.device.type for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.dim()
        }
        return result


@pytest.mark.parametrize(
    "settings", [{}, {"learned_positions": True, "max_position_embeddings": 64}], ids=str
)
def test_nothing_is_made_on_torchs_default_device(settings):
    """Beside a model on a GPU the default is the CPU. Here the two differ the other way round."""
    model, batch, sources = toy_model(dropout=0.1, **settings), toy_batch(), sentences([4, 9])
    options = search_options(model, max_new_tokens=5, no_repeat_ngram_size=1)
    optimizer = Muon(model, lr=1e-3)
    with torch.device("meta"):  # outside the count, as tracing uses meta tensors of its own
        decoding = TorchDecoding(model, "it is asked for")
        for is_training in (True, False):
            describe_backend(model.train(is_training))
    with torch.device("meta"), DevicesSeen() as seen:
        model(**batch)
        decoding.search(sources, options)
        decoding.score(sources, sources)
        for count in (None, 16):
            model.train()(**batch, num_items_in_batch=count).loss.backward()
        optimizer.step()
    assert seen.devices == {"cpu"}


def test_nothing_is_made_on_the_cpu_for_a_model_elsewhere():
    """The meta device holds no values, so this also shows that a padded step never waits for one."""
    model = toy_model().to("meta")
    batch = {name: tensor.to("meta") for name, tensor in toy_batch().items()}
    model(**batch)  # the stand-ins are checked, on the CPU
    with DevicesSeen() as seen:
        model(**batch).loss.backward()
    assert seen.devices == {"meta"}
