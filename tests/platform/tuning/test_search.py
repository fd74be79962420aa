import math
from itertools import islice

import pytest
from PIL import Image

from detlab.errors import TrainingError, UsageError
from detlab.run_store.events import EndEvent
from detlab.tuning.plots import write_search_plots
from detlab.tuning.search import Search, SearchOptions
from detlab.tuning.space import GridChoice, ParameterSpace
from detlab.tuning.trial_source import interleave_sources
from detlab_detectors.settings import Range
from tests.platform.tuning.scripted import CONFIG, make_trial_group, simulate_trial, simulate_trials

LR_RANGE = Range(1e-4, 1e-1, log=True)


def make_search(directory, lr_domain=LR_RANGE, *labels, **options):
    space = ParameterSpace.from_parameters({"lr": lr_domain}, CONFIG.to_flat_dict())
    return Search(
        make_trial_group(directory), CONFIG.to_flat_dict(), SearchOptions(**options).plan_search(space), *labels
    )


def compute_score(config):
    """Return a score that peaks at lr=0.01."""
    return math.exp(-(math.log10(config["lr"] / 0.01) ** 2))


def simulate_search(search, get_outcome=compute_score):
    return simulate_trials(search.group, search.iter_trials(), get_outcome)


def test_search_prunes_trial_at_first_rung_below_median(tmp_path):
    search = make_search(tmp_path, GridChoice((0.2, 0.8, 0.4, 0.7)))
    simulate_search(search, lambda config: 0.5 if config["lr"] == 0.001 else config["lr"])
    assert [(trial.status, trial.history.best.epoch) for trial in search.trials] == [
        ("finished", 4),
        ("stopped early", 1),
        ("finished", 4),
        ("stopped early", 1),
        ("finished", 4),
    ]
    assert search.get_best_trial().params == {"lr": 0.8}


def test_search_without_early_stop_finishes_all_trials_and_baseline_wins_tie(tmp_path):
    search = make_search(tmp_path, GridChoice((0.2, 0.5)), early_stop=False)
    simulate_search(search, lambda config: 0.2 if config["lr"] == 0.2 else 0.5)
    assert {trial.status for trial in search.trials} == {"finished"}
    assert search.get_best_trial() is search.trials[0]


def test_search_baseline_keeps_config_and_is_never_pruned(tmp_path):
    config = CONFIG.to_flat_dict() | {"lr": None}
    search = Search(
        make_trial_group(tmp_path),
        config,
        SearchOptions(3).plan_search(ParameterSpace({"lr": LR_RANGE}, {"lr": 0.001})),
    )
    baseline, *sampled_trials = islice(search.iter_trials(), 3)
    for trial in sampled_trials:
        simulate_trial(search.group, trial, 0.9)
    simulate_trial(search.group, baseline, 0.1)
    assert (baseline.config, baseline.params, baseline.status) == (config, {"lr": 0.001}, "finished")


def test_search_after_resume_matches_uninterrupted_search(tmp_path):
    uninterrupted, interrupted = make_search(tmp_path / "a", trials=10), make_search(tmp_path / "b", trials=10)
    simulate_search(uninterrupted)
    source = interrupted.iter_trials()
    simulate_trials(interrupted.group, islice(source, 6), compute_score)
    next(source).run.request_stop("interrupted")

    resumed = make_search(tmp_path / "b", trials=10)
    assert simulate_search(resumed) == ["t6", "t7", "t8", "t9"]
    expected = [(trial.params, trial.status) for trial in uninterrupted.trials]
    assert [(trial.params, trial.status) for trial in resumed.trials] == expected
    assert simulate_search(make_search(tmp_path / "b", trials=10)) == []


@pytest.mark.parametrize("status", ["diverged", "out of memory", "failed"])
def test_search_continues_after_failed_trials(tmp_path, status):
    search = make_search(tmp_path, trials=12)
    simulate_search(search, lambda config: 0.3 if config["lr"] == 0.001 else EndEvent(status=status))
    assert [trial.status for trial in search.trials] == ["finished"] + [status] * 11
    assert simulate_search(make_search(tmp_path, trials=12)) == []


def test_search_aborts_on_identical_failures_and_retries_them_on_resume(tmp_path):
    search = make_search(tmp_path, trials=6)
    assert simulate_search(search, lambda config: EndEvent(status="failed", message="No such device.")) == [
        "t0",
        "t1",
        "t2",
    ]
    with pytest.raises(TrainingError, match=r"None of 3 trials finished.*No such device"):
        search.get_best_trial()
    assert simulate_search(make_search(tmp_path, trials=6)) == ["t0", "t1", "t2", "t3", "t4", "t5"]


def test_search_with_distinct_failures_does_not_abort(tmp_path):
    names = simulate_search(
        make_search(tmp_path, trials=6), lambda config: EndEvent(status="failed", message=str(config["lr"]))
    )
    assert len(names) == 6


def test_time_budget_stops_trials_and_persists_across_resume(tmp_path):
    search = make_search(tmp_path, minutes=10)
    source = search.iter_trials()
    baseline, sampled_trial = islice(source, 2)
    search.budget.start_time -= 601
    simulate_trial(search.group, sampled_trial, 0.9)
    simulate_trial(search.group, baseline, 0.5)
    assert (baseline.status, sampled_trial.message) == ("finished", "The search reached its time limit at epoch 1.")
    assert list(source) == simulate_search(make_search(tmp_path, minutes=10)) == []


def test_search_rejects_trials_of_deleted_parent(tmp_path):
    search = make_search(tmp_path, trials=2)
    simulate_search(search)
    search.group.parent.location.remove()
    with pytest.raises(UsageError, match="belongs to an earlier run 'parent'"):
        simulate_search(make_search(tmp_path, trials=2))


def test_interleave_sources_skips_waiting_source(tmp_path):
    search_a, search_b = make_search(tmp_path, LR_RANGE, "a", trials=1), make_search(tmp_path, LR_RANGE, "b", trials=1)
    source = interleave_sources([search_a.iter_trials(), search_b.iter_trials()])
    trial_a, trial_b, no_trial = islice(source, 3)
    assert (trial_a.run.name, trial_b.run.name, no_trial) == ("parent--a--t0", "parent--b--t0", None)
    simulate_trial(search_a.group, trial_a, 0.1)
    simulate_trial(search_b.group, trial_b, 0.1)
    assert list(source) == []


def test_search_plots_handle_failed_trials_special_options_and_unset_defaults(tmp_path):
    parameters = {"lr": LR_RANGE, "warmup_steps": Range(1, 99), "backbone": GridChoice(("$a_$", [1, 2]))}
    search = Search(
        make_trial_group(tmp_path),
        CONFIG.to_flat_dict(),
        SearchOptions(8).plan_search(ParameterSpace.from_parameters(parameters, CONFIG.to_flat_dict())),
    )
    simulate_search(
        search, lambda config: EndEvent(status="diverged") if config["lr"] > 0.02 else compute_score(config)
    )
    write_search_plots(search)
    for name in ("progress.png", "importance.png"):
        assert len(Image.open(str(search.group.parent / name)).getcolors(2**24)) > 50
