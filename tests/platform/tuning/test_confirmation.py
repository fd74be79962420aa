import numpy as np
import pytest
from scipy.stats import ttest_rel

from detlab.run_store.events import EndEvent
from detlab.tuning.confirmation import Confirmation, iter_seed_trials
from tests.platform.tuning.scripted import CONFIG, make_trial_group, simulate_trials


def make_confirmation(best, defaults):
    return Confirmation.from_scores(list(range(len(best))), best, defaults, "ap")


def test_confirmation_interval_matches_paired_t_test():
    best, defaults = [0.52, 0.55, 0.50], [0.45, 0.47, 0.44]
    result = make_confirmation(best, defaults)
    assert (result.low, result.high) == pytest.approx(tuple(ttest_rel(best, defaults).confidence_interval()))
    assert result.better
    assert result.verdict == (
        "The best config is better than the baseline: +0.070 ap over 3 new seeds "
        "(95% confidence interval +0.045 to +0.095)."
    )
    assert "is worse" in make_confirmation(defaults, best).verdict


def test_confirmation_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    scores = 0.5 + rng.normal(0, 0.01, (2000, 1, 3)) + rng.normal(0, 0.02, (2000, 2, 3))
    results = [make_confirmation(*pair) for pair in scores.tolist()]
    assert np.mean([result.low <= 0 <= result.high for result in results]) == pytest.approx(0.95, abs=0.015)
    assert np.mean([result.better for result in results]) == pytest.approx(0.025, abs=0.01)


def test_confirmation_with_one_seed_or_equal_scores_is_not_significant():
    one_seed, tie = make_confirmation([0.9], [0.1]), make_confirmation([0.0, 0.0], [0.0, 0.0])
    assert (one_seed.delta, one_seed.low, one_seed.better) == (pytest.approx(0.8), None, False)
    assert not tie.better
    assert "not significantly better" in tie.verdict


def test_confirmation_scores_divergence_as_zero_and_excludes_failed_seed(tmp_path):
    group, config = make_trial_group(tmp_path), CONFIG.to_flat_dict() | {"seed": 7}
    outcomes = {8: 0.6, 9: EndEvent(status="diverged"), 10: EndEvent(status="failed")}
    names = simulate_trials(
        group, iter_seed_trials(group, "best", config, 3, {}), lambda settings: outcomes[settings["seed"]]
    )
    simulate_trials(group, iter_seed_trials(group, "defaults", config, 3, {}), lambda _: 0.5)
    result = Confirmation.from_trials(group.get_entry_trials("best"), group.get_entry_trials("defaults"), "ap")
    assert names == ["best--seed8", "best--seed9", "best--seed10"]
    assert (result.seeds, result.best, result.defaults) == ([8, 9], [0.6, 0], [0.5, 0.5])
    assert "seed9: diverged" in result.verdict

    resumed = make_trial_group(tmp_path)
    assert simulate_trials(resumed, iter_seed_trials(resumed, "best", config, 3, {}), lambda _: 0.6) == ["best--seed10"]
