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
