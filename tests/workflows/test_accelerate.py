"""Two real processes over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toy_models import gradients, toy_batch, toy_model
from transformers import AutoModelForSeq2SeqLM

# Unequal numbers of labels, so that a mean of the processes' means would be wrong.
BATCHES = [toy_batch(target_lengths=(2 + 4 * seed, 3, 5), seed=seed) for seed in range(4)]


def run_two_processes(folder):
    torch.save(BATCHES, folder / "batches.pt")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    here = Path(__file__).parent
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(here.parent), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    command = [sys.executable, here / "two_processes.py", folder]
    processes = [subprocess.Popen(command, env=environment | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [process.wait(timeout=1200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"results-{rank}.pt") for rank in range(2)]


def loss_in_one_process(model, batches):
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    return sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(
        counts
    )


def trained_in_one_process(*steps):
    model = toy_model()
    for batches in steps:
        gradients(model, loss_in_one_process(model, batches))
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model.state_dict()


@pytest.mark.skipif(sys.platform == "win32", reason="names the loopback interface as Unix does")
def test_two_processes_equal_one(tmp_path):
    """One test, as starting the processes takes longer than all that they do."""
    model = toy_model()
    for rank, results in enumerate(run_two_processes(tmp_path)):
        assert results["world size"] == 2
        torch.testing.assert_close(results["plain loop"], trained_in_one_process(BATCHES[:2], BATCHES[2:]))
        torch.testing.assert_close(results["trainer"], trained_in_one_process(BATCHES))

        assert results["sharded"]
        expected = gradients(model, loss_in_one_process(model, BATCHES[:2]))
        torch.testing.assert_close(results["sharded gradients"], expected)
        assert results["sharded translations"].equal(
            model.generate(BATCHES[rank]["input_ids"], max_new_tokens=6)
        )

    # FSDP gives the model a class of its own, whose file must not be shipped in the place of ours.
    auto_map = json.loads((tmp_path / "sharded/config.json").read_text())["auto_map"]
    assert all((tmp_path / f"sharded/{name.partition('.')[0]}.py").exists() for name in auto_map.values())
    assert auto_map["AutoModelForSeq2SeqLM"].startswith("modeling.")
    reloaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "sharded")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict())
