from types import SimpleNamespace

import pytest

from vanilla_transformer.training.loop import clock


def test_a_resumed_run_gets_the_share_of_its_time_that_was_left(monkeypatch):
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: 0.0))
    fresh, resumed = clock.Clock(max_minutes=10), clock.Clock(max_minutes=10)
    fresh.start_training(progress=0, validation_batches=1)
    resumed.start_training(progress=0.75, validation_batches=1)
    assert 570 < fresh.deadline < 600
    assert resumed.deadline == pytest.approx(fresh.deadline / 4)


def test_one_slow_step_at_the_start_does_not_end_the_run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0]))
    timed = clock.Clock(max_minutes=6)
    timed.start_training(0, validation_batches=7)
    for seconds in (60, 10):
        now[0] += seconds
        steps_that_fit, _, _ = timed.end_step()
    assert steps_that_fit > 20
