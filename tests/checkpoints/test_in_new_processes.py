"""What needs a process of its own: a cap on memory, a fork, and the Hub's client."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from damaged_checkpoints import edit_json
from hub_stand_in import running_hub
from marian_checkpoints import save_marian
from peft import LoraConfig, get_peft_model
from toy_checkpoints import save_checkpoint, text_model

from vanilla_transformer.checkpoints.loading import load_checkpoint

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's memory limits")

UNDER_A_CAP = """
import json, resource, sys
from vanilla_transformer import UserError
from vanilla_transformer.convert.run import convert

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
for folder in sys.argv[1:]:
    try:
        convert(folder, folder + "-converted", to=None if "marian" in folder else "marian")
        print("converted")
    except UserError as error:
        print(error)
"""

FORKED = """
import multiprocessing, sys, torch

def load():
    from vanilla_transformer.checkpoints.loading import load_checkpoint
    print(load_checkpoint(sys.argv[1])[0].config.d_ff, flush=True)

torch.set_num_threads(2)
torch.ones(2**22).exp()  # starts the threads
load()
child = multiprocessing.get_context("fork").Process(target=load)
child.start()
child.join(60)
child.kill()
"""

FROM_THE_HUB = """
from transformers import pipeline
from vanilla_transformer import UserError, average_checkpoints, write_report
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.convert.run import convert

load_checkpoint("owner/model", revision="v2")
convert("owner/marian", "imported", revision="v2")
write_report("owner/model", "She runs.", revision="v2")
average_checkpoints(["owner/model"], "mean", revision="v2")
print(len(pipeline("text-translation", model="owner/model", revision="v2", token="mine")("She runs.")))
pipeline("text-translation", model="owner/adapter", revision="v2")
for name in ("owner/model", "owner/absent", "mean/mistyped"):
    try:
        load_checkpoint(name)
    except UserError as error:
        print(error)
"""


def run(script, *arguments, folder, environment=None):
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=folder,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@linux_only
def test_sizes_that_the_weights_contradict_are_refused_in_little_memory(saved, tmp_path):
    marian, pickled = save_marian(tmp_path / "opus"), save_marian(tmp_path / "old", old=True)
    cases = [
        (saved, "config.json", {"vocab_size": 500_000_000}, "another shape"),
        (saved, "config.json", {"d_ff": 10**9}, "another shape"),
        (saved, "config.json", {"target_vocab_size": 10**9}, "missing"),
        (saved, "config.json", {"learned_positions": True, "max_position_embeddings": 10**9}, "missing"),
        (saved, "config.json", {"decoder_layers": 10**6}, "1,000,000 decoder_layers"),
        (saved, "config.json", {"num_hidden_layers": 10**6}, "1,000,000 encoder_layers"),
        (saved, "config.json", {"num_labels": 10**9}, "converted"),
        (saved, "generation_config.json", {"num_beams": 10**6}, "from 1 to 1,000"),
        (marian, "config.json", {"vocab_size": 500_000_000}, "another shape"),
        (marian, "config.json", {"encoder_layers": 10**6}, "1,000,000 encoder_layers"),
        (marian, "config.json", {"max_position_embeddings": 10**9}, "converted"),
        (pickled, "config.json", {"max_position_embeddings": 10**9}, "another shape"),
    ]
    names = [f"{'ours' if case[0] == saved else 'marian'}-{number}" for number, case in enumerate(cases)]
    for name, (source, file, changes, _) in zip(names, cases, strict=True):
        edit_json(shutil.copytree(source, tmp_path / name) / file, **changes)
    for line, (*_, changes, expected) in zip(run(UNDER_A_CAP, *names, folder=tmp_path), cases, strict=True):
        assert expected in line, json.dumps(changes)


@linux_only
def test_a_child_loads_after_its_parent_has_used_threads(tmp_path):
    save_checkpoint(tmp_path, text_model(d_ff=4096))  # large enough for torch to share the work out
    assert run(FORKED, ".", folder=tmp_path, environment={"OMP_NUM_THREADS": "2"}) == ["4096", "4096"]


def test_each_loader_reads_its_revision_and_no_mistyped_path_goes_to_the_hub(saved, tmp_path):
    marian, adapter = save_marian(tmp_path / "marian", old=True), tmp_path / "adapter"
    get_peft_model(load_checkpoint(saved)[0], LoraConfig(target_modules=["fc1"])).save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/model", revision="v2")
    with running_hub() as hub:
        for name, folder in (("model", saved), ("marian", marian), ("adapter", adapter)):
            hub.add(f"owner/{name}", folder)
            hub.branches[f"owner/{name}", "v2"] = hub.repos[f"owner/{name}"]
            hub.repos[f"owner/{name}"] = {}  # only the branch has a model
        lines = run(FROM_THE_HUB, folder=tmp_path, environment=hub.environment(tmp_path / "home"))
    assert lines[0] == "1" and ["neither a folder nor" in line for line in lines[1:]] == [True] * 3
    assert not [path for _, path in hub.requests if "mistyped" in path]
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}
