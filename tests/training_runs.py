"""Small runs of `train`, in this process or in real ones that can be killed."""

import json
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop.trainer import TranslationTrainer
from vanilla_transformer.training.run import train

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
MODEL = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "d_ff": 48, "num_heads": 2}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Children are forked from one server that has done the slow imports, but has started no threads.
SLOW_IMPORTS = [
    "vanilla_transformer",
    "transformers.trainer_seq2seq",
    "datasets",
    "matplotlib.figure",
    "numba",
]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(SLOW_IMPORTS)


def toy_train(output, corpus=None, **changes):
    """About 6 steps an epoch, with dropout, two validations and several snapshots to average."""
    options = {"source": "en", "target": "zh", "max_steps": 20, "batch_tokens": 200, "eval_steps": 10}
    if "from_checkpoint" not in changes:
        options |= {"preset": "tiny", "vocab_size": 400, "model_settings": MODEL, "both_ways_share": 0.6}
    options |= {"use_cpu": True, "disable_tqdm": True} | changes
    corpus = demo_corpus(80, seed=0) if corpus is None else corpus
    return train(
        corpus, output=output, **{name: value for name, value in options.items() if value is not None}
    )


def taking_any_weights(monkeypatch):
    """A toy's BLEU is noise, on which fine-tuning may return its starting weights."""
    monkeypatch.setattr(TranslationTrainer, "_is_no_worse", lambda *_: True)


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def contents(folder):
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def history(folder, key):
    entries = json.loads((Path(folder) / "trainer_state.json").read_text())["log_history"]
    return [entry for entry in entries if key in entry]


def before_call(patch, target, number, action):
    """Arrange for `action` to get the arguments of the `number`th call of `target`, just before it."""
    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action(*args)
        return original(*args, **kwargs)

    patch(owner, name, counted)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def train_command(folder):
    """The command line's arguments for a run of a few steps into `folder`/model."""
    demo_corpus(40, seed=0).rename_columns({"source": "en", "target": "zh"}).to_json(folder / "pairs.jsonl")
    command = ["train", str(folder / "pairs.jsonl"), "--output", str(folder / "model")]
    command += ["--source", "en", "--target", "zh", "--max-steps", "4", "--use-cpu", "--precision", "fp32"]
    return command + [f"--set={name}={value}" for name, value in MODEL.items()]


def run_processes(output, count=1, signal_at=None, **changes):
    """Train in `count` new processes and return their exit codes.

    With `signal_at` = (signal, function, n), the last one gets that signal at the function's nth call.
    """
    port = free_port()
    children = [
        PROCESSES.Process(target=_child, args=(output, rank, count, port, signal_at, changes))
        for rank in range(count)
    ]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(timeout=3000)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()


def _child(output, rank, count, port, signal_at, changes):
    if count > 1:  # what torchrun sets
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        launch |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        launch |= LOOPBACK
        os.environ.update({name: str(value) for name, value in launch.items()})
    if signal_at and rank == count - 1:
        number, target, call = signal_at
        before_call(setattr, target, call, lambda *_: signal.raise_signal(number))
    try:
        toy_train(output, **changes)
    except KeyboardInterrupt:
        sys.exit(130)
