from types import SimpleNamespace

import pytest

from vanilla_transformer.training.plan.schedule import NO_STEP_LIMIT, Schedule, has_plateaued

PLAN = SimpleNamespace(warmup_steps=10, warmup_share=0.2, decay_share=0.6)


@pytest.mark.parametrize("by_clock", [False, True])
def test_the_rate_warms_up_holds_and_decays_to_zero(by_clock):
    schedule, rates = Schedule(NO_STEP_LIMIT if by_clock else 100), {}
    while not schedule.finished:
        step = len(rates) + 1
        schedule.advance(step, 100 - step if by_clock else 1000)
        rates[step] = schedule.rate(step, PLAN)
    assert len(rates) == 100
    assert [rates[step] for step in (1, 10, 40, 70, 100)] == pytest.approx([0.1, 1, 1, 0.5, 0])


def test_a_run_that_turns_out_short_still_reaches_its_peak():
    assert Schedule(NO_STEP_LIMIT, progress=0.2).rate(2, PLAN) == 1


def validations(bleus, losses):
    return [
        {"step": 100 * number, "eval_bleu": bleu, "eval_loss": loss}
        for number, (bleu, loss) in enumerate(zip(bleus, losses, strict=True), start=1)
    ]


@pytest.mark.parametrize(
    ("bleus", "losses", "plateau"),
    [
        ([0, 0, 0, 0, 0], [9, 8, 7, 6, 5], False),
        ([1, 2, 3, 4, 5], [3, 4, 5, 6, 7], False),
        ([1, 5, 4, 5, 5], [4, 3, 3, 4, 3], True),
        ([1, 4, 5, 5, 5], [4, 3, 3, 4, 3], False),
        ([*range(20), 0, 0, 0], [3] * 23, False),  # three bad validations are little in a long run
        ([], [], False),
    ],
)
def test_a_plateau_needs_both_measures_to_stall_for_long(bleus, losses, plateau):
    assert has_plateaued(validations(bleus, losses), patience=3) == plateau
    assert not has_plateaued(validations(bleus, losses), patience=0)
