"""`train` on two real processes, which talk over loopback."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from training_runs import (
    LOOPBACK,
    free_port,
    history,
    run_processes,
    same_weights,
    toy_train,
    train_command,
    weights,
)

from vanilla_transformer.data.demo_corpus import demo_corpus

STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"


def summary_of(folder):
    return json.loads((folder / "training_summary.json").read_text())


def test_two_processes_update_and_validate_as_one_does(tmp_path):
    # Seven pairs do not divide by two. A large epsilon keeps Adam from magnifying rounding errors.
    options = {"validation": demo_corpus(7, seed=1), "dropout": 0.0, "adam_epsilon": 1e-4, "logging_steps": 1}
    options |= {"max_steps": None, "num_train_epochs": 2, "precision": "fp32"}
    one, two = tmp_path / "one", tmp_path / "two"
    assert run_processes(two, count=2, **options) == [0, 0]
    alone, together = toy_train(one, gradient_accumulation_steps=2, **options), summary_of(two)

    assert (alone["processes"], together["processes"]) == (1, 2)
    assert together["steps"] == alone["steps"]
    for key in ("loss", "grad_norm"):  # equal at every step only if no batch is lost or repeated
        assert [e[key] for e in history(two, key)] == pytest.approx([e[key] for e in history(one, key)], 1e-3)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
    assert together["scores"]["segments"] == 7
    assert together["scores"]["loss"] == pytest.approx(alone["scores"]["loss"], abs=1e-4)


def test_a_signal_to_one_process_stops_both_and_resuming_is_exact(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run_processes(whole, count=2) == [0, 0]
    assert run_processes(broken, count=2, signal_at=(signal.SIGINT, STEP, 11)) == [130, 130]
    epoch = json.loads((broken / "checkpoint-11" / "trainer_state.json").read_text())["epoch"]
    assert epoch > 1 and epoch % 1
    assert run_processes(broken, count=2) == [0, 0]
    assert same_weights(broken, whole)


def test_processes_agree_on_when_time_is_up(tmp_path):
    options = {"max_steps": None, "max_minutes": 0.25, "patience": 0, "precision": "fp32"}
    assert run_processes(tmp_path, count=2, **options) == [0, 0]
    assert summary_of(tmp_path)["ending"] == "time"


def launch(*launchers, command):
    """Start each launcher on the command, and return their exit codes."""
    lines = [
        [sys.executable, "-m", *line.split(), "-m", "vanilla_transformer", *command] for line in launchers
    ]
    nodes = [subprocess.Popen(line, env=os.environ | LOOPBACK) for line in lines]
    try:
        return [node.wait(timeout=600) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def test_two_nodes_train_as_the_docs_start_them(tmp_path):
    line = f"--nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    nodes = [f"torch.distributed.run --nnodes 2 --node-rank {rank} {line}" for rank in (0, 1)]
    assert launch(*nodes, command=[*train_command(tmp_path), "--save-steps", "2"]) == [0, 0]
    assert summary_of(tmp_path / "model")["processes"] == 2
    assert len(list((tmp_path / "model" / "checkpoint-2").glob("rng_state_*"))) == 2


def test_accelerate_launches_two_processes(tmp_path):
    line = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    assert launch(f"accelerate.commands.launch {line}", command=train_command(tmp_path)) == [0]
    assert summary_of(tmp_path / "model")["processes"] == 2


def test_processes_stop_together_when_the_loss_is_not_finite(tmp_path):
    assert run_processes(tmp_path, count=2, learning_rate=1e30) == [1, 1]
    assert summary_of(tmp_path)["ending"] == "diverged"
