import signal

import pytest
from training_runs import before_call, toy_train

from vanilla_transformer.data.demo_corpus import demo_corpus
from vanilla_transformer.training import run
from vanilla_transformer.training.plan.budget import affordable_bytes, sample_rows, shares_of
from vanilla_transformer.training.plan.machine import Machine

STEP = "vanilla_transformer.training.loop.trainer.TranslationTrainer.training_step"


def test_a_short_run_takes_a_small_corpus_whole_and_part_of_a_large_one():
    laptop, gpu, tiny = Machine(flops=1e11), Machine(flops=2e13), 2_000_000
    assert affordable_bytes(1, laptop, tiny) > 4_000_000  # Multi30k
    assert affordable_bytes(2, laptop, tiny) <= affordable_bytes(2, gpu, tiny) < 50_000_000
    assert affordable_bytes(180, gpu, tiny) > 1_400_000_000  # WMT14


def test_the_sample_comes_from_all_over_the_corpus():
    corpus = demo_corpus(1000, seed=0)
    rows = {source: row for row, source in enumerate(corpus["source"])}
    sample = corpus.select(sample_rows(corpus, 20_000).nonzero()[0])
    assert sum(len(text.encode()) for pair in sample for text in pair.values()) == pytest.approx(20_000, 0.15)
    assert rows[sample[0]["source"]] < 50 and rows[sample[-1]["source"]] > 950
    assert sample_rows(corpus, 10**6).all()
    assert shares_of(100, [500, 10, 900]) == [45, 10, 45]


def test_a_run_says_what_it_passed_over_and_resumes_with_the_same_pairs(tmp_path, monkeypatch, capsys):
    options = {"corpus": demo_corpus(1000, seed=0), "max_minutes": 60, "max_steps": 4}
    monkeypatch.setattr(run, "affordable_bytes", lambda *_: 8000)
    before_call(monkeypatch.setattr, STEP, 2, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        toy_train(tmp_path, **options)
    monkeypatch.setattr(run, "affordable_bytes", lambda *_: 16_000)  # as on a faster machine
    summary, printed = toy_train(tmp_path, **options), capsys.readouterr().out
    passed_over = summary["left_out"]["no time to train on"]
    assert 850 < passed_over < 950 and printed.count(f"{passed_over} passed over") == 2
    assert "Resuming" in printed
