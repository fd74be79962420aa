import pytest

from detlab.config.resolver import resolve_config
from detlab.training.optimizer import Schedule


def make_schedule(num_steps, **settings):
    return Schedule(resolve_config("fcos", settings={"lr": 0.1} | settings), num_steps)


def test_step_schedule_warms_up_then_decays_tenfold():
    schedule = make_schedule(1200, schedule="steps", warmup_steps=10)
    expected = {0: 0.01, 4: 0.05, 9: 0.1, 799: 0.1, 800: 0.01, 1099: 0.01, 1100: 0.001}
    assert {step: schedule.get_lr(step) for step in expected} == pytest.approx(expected)


def test_cosine_schedule_warms_up_over_tenth_of_short_run():
    schedule = make_schedule(200)
    assert [schedule.get_lr(step) for step in (0, 100, 200)] == pytest.approx([0.1 / 20, 0.0505, 0.001])
    assert make_schedule(1_000_000).get_lr(0) == pytest.approx(0.1 / 500)


def test_ema_rate_starts_at_one_and_window_scales_with_run():
    assert [make_schedule(400).get_ema_rate(step) for step in (0, 100, 399)] == pytest.approx([1, 1 / 10, 1 / 20])
