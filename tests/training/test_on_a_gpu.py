"""`train` as it runs on a GPU."""

import multiprocessing
import subprocess
import sys

import pytest
import torch
from gpu_models import needs_a_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from training_runs import before_call, same_weights, toy_train, weights

from vanilla_transformer import run_demo
from vanilla_transformer.backends.gpu import support
from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training.loop.trainer import TranslationTrainer

with_and_without_kernels = pytest.mark.parametrize("switch", ["0", "1"])


class Reads(TorchDispatchMode):
    """Counts the single values that are read from tensors, as each would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.count += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*arguments, **keywords or {})


def test_the_loop_reads_from_the_device_only_when_it_logs(tmp_path, monkeypatch):
    reads, counts = Reads(), []

    def compute_loss(trainer, model, inputs, **_):
        counts.append(reads.count)
        return sum(weight.square().sum() for weight in model.parameters())

    def fit(trainer, checkpoint):
        with reads:
            trainer.train()
        raise KeyboardInterrupt

    monkeypatch.setattr(TranslationTrainer, "compute_loss", compute_loss)
    monkeypatch.setattr(TranslationTrainer, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        toy_train(tmp_path, demo_corpus(600, seed=0), max_steps=24, eval_steps=100, average_count=1)
    assert [step for step in range(2, 24) if counts[step] > counts[step - 1]] == [10, 20]


def test_workers_prepare_the_same_batches_and_outlast_a_schedulers_signal(tmp_path, monkeypatch):
    def signal_the_workers(*_):
        for worker in set(multiprocessing.active_children()) - others:
            subprocess.run([sys.executable, "-c", f"import os; os.kill({worker.pid}, 15)"], check=True)

    others = set(multiprocessing.active_children())
    before_call(
        monkeypatch.setattr, "vanilla_transformer.training.loop.muon.Muon.step", 25, signal_the_workers
    )
    for workers in (0, 2):
        toy_train(tmp_path / str(workers), dataloader_num_workers=workers)
    assert same_weights(tmp_path / "0", tmp_path / "2")


@needs_a_gpu
@with_and_without_kernels
def test_the_demo_learns_on_a_gpu(tmp_path, switch, monkeypatch):
    monkeypatch.setenv(support.SWITCH, switch)
    assert run_demo(tmp_path) >= 0.95


@needs_a_gpu
@with_and_without_kernels
def test_a_run_resumes_and_is_fine_tuned_on_a_gpu(tmp_path, switch, monkeypatch):
    monkeypatch.setenv(support.SWITCH, switch)
    save, on_the_gpu = TranslationTrainer._save_checkpoint, {"use_cpu": False, "save_steps": 8}

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    toy_train(tmp_path / "unbroken", **on_the_gpu)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TranslationTrainer, "_save_checkpoint", save_and_stop)
        toy_train(tmp_path / "resumed", **on_the_gpu)
    toy_train(tmp_path / "resumed", **on_the_gpu)
    torch.testing.assert_close(
        weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"), atol=0.01, rtol=0
    )
    summary = toy_train(tmp_path / "tuned", from_checkpoint=tmp_path / "resumed", **on_the_gpu)
    assert summary["hardware"] == torch.cuda.get_device_name()
