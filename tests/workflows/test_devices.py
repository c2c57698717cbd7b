"""What a CPU can show of how the model behaves on other devices."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_models import gradients, search_options, sentences, toy_batch, toy_model

from vanilla_transformer import describe_backend
from vanilla_transformer.backends.devices import default_device
from vanilla_transformer.backends.gpu import support
from vanilla_transformer.backends.mirrored import to_device
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.model.steps import TorchDecoding
from vanilla_transformer.training.loop.muon import Muon
from vanilla_transformer.training.plan.machine import Machine
from vanilla_transformer.training.plan.recipes import choose_preset

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_the_gpu_benchmark_runs_to_its_end_on_a_cpu(tmp_path):
    demo_corpus(30, seed=0).rename_columns({"source": "en", "target": "de"}).to_json(tmp_path / "pairs.jsonl")
    command = [sys.executable, SCRIPTS / "benchmark_gpu.py", tmp_path / "pairs.jsonl"]
    command += [
        "--device",
        "cpu",
        "--workloads",
        "tiny",
        "bulk",
        "one",
        "--decoder",
        "tiny",
        "--scale",
        "0.01",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stdout.count("| ours") == 4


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


@pytest.mark.parametrize("settings", [{}, {"learned_positions": True}], ids=str)
def test_a_packed_step_on_a_mirrored_batch_reads_nothing_from_the_device(settings):
    """Any read of a value on the meta device would raise an error."""
    model, rows = toy_model(**settings).to("meta").train(), []
    model.model.decoder.layers[0].register_forward_hook(lambda *call: rows.append(len(call[2])))
    batch = {name: to_device(ids, model.device) for name, ids in toy_batch().items()}
    output = model(**batch, num_items_in_batch=batch["labels"].ne(-100).sum())
    output.loss.backward()
    assert rows == [16] and output.logits is None


def test_a_mirror_does_not_outlast_a_change():
    mask = to_device(torch.tensor([1, 0, 1]), torch.device("cpu"))
    mask.on_host = mask.on_host.clone()
    assert (mask != 0).nonzero().tolist() == [[0], [2]]
    assert (mask != torch.tensor([1, 1, 1])).nonzero().tolist() == [[1]]
    mask[1:][0] = 1
    assert (mask != 0).nonzero().tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_step_is_packed_and_fused_unless_it_must_be_one_graph(fullgraph):
    model, batch, shapes = toy_model().train(), toy_batch(), set()
    expected = gradients(model, model(**batch, num_items_in_batch=16).loss)

    def note_linears(graph, inputs):
        linears = (node for node in graph.graph.nodes if node.target is torch.nn.functional.linear)
        shapes.update(tuple(node.meta["example_value"].shape) for node in linears)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=note_linears, fullgraph=fullgraph, dynamic=False)
    torch.testing.assert_close(gradients(model, compiled(**batch, num_items_in_batch=16).loss), expected)
    assert {rows for rows, _ in shapes} == ({27, 21} if fullgraph else {16})
    assert (model.config.vocab_size in {width for _, width in shapes}) == fullgraph


def card(major, minor, multiprocessors, gigabytes):
    return SimpleNamespace(
        major=major, minor=minor, multi_processor_count=multiprocessors, total_memory=gigabytes * 2**30
    )


@pytest.mark.parametrize(
    ("properties", "teraflops", "preset", "batch_tokens"),
    [
        (card(7, 5, 40, 16), 3, "small", 8192),  # T4
        (card(8, 6, 16, 4), 5, "small", 8192),  # a laptop's RTX 3050
        (card(9, 0, 132, 80), 324, "base", 25_000),  # H100
    ],
)
def test_a_gpu_is_planned_by_its_card(properties, teraflops, preset, batch_tokens, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: properties.major >= 8)
    machine = Machine.of(torch.device("cuda"), 1)
    assert (round(machine.flops / 1e12), machine.batch_tokens) == (teraflops, batch_tokens)
    assert choose_preset("default", 4_500_000, machine, 4 * 60) == preset


@pytest.mark.parametrize(("found", "used"), [("mps", "cpu"), ("cuda", "cuda"), (None, "cpu")])
def test_apples_gpu_is_used_only_if_it_is_asked_for(found, used, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: found and torch.device(found))
    assert default_device().type == used


def test_the_gpus_kernels_run_only_if_they_are_asked_for(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv(support.SWITCH, raising=False)
    assert not support.is_meant_for(torch.device("cuda"))
    monkeypatch.setenv(support.SWITCH, "1")
    assert support.is_meant_for(torch.device("cuda")) and not support.is_meant_for(torch.device("cpu"))
