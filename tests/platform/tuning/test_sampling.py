import itertools
import math
from collections import Counter
from statistics import fmean

import pytest

from detlab.tuning.sampling import Observation, compute_importances, suggest_params
from detlab.tuning.space import GridChoice, ParameterSpace
from detlab_detectors.settings import Choice, Range

SPACE = ParameterSpace({"scale": Range(0.25, 4.0, log=True), "idle": Range(0.0, 1.0)}, {"scale": 4.0, "idle": 0.5})


def compute_score(params):
    """Return a score that peaks at scale 1 and ignores the other parameter."""
    return -abs(math.log(params["scale"]))


def run_search(space, sampler, num_trials, seed=0, objective=lambda params: 0):
    observations = [Observation(space.defaults, (objective(space.defaults),))]
    while len(observations) < num_trials:
        params = suggest_params(space, sampler, seed, observations)
        observations.append(Observation(params, (objective(params),)))
    return observations


def test_tpe_sampler_converges_and_random_sampler_does_not():
    def compute_second_half_mean(sampler):
        runs = [run_search(SPACE, sampler, 24, seed, compute_score) for seed in range(4)]
        return fmean(observation.rank_key[0] for observations in runs for observation in observations[12:])

    uniform_mean, standard_error = -math.log(4) / 2, math.log(4) / math.sqrt(12 * 48)
    assert compute_second_half_mean("random") == pytest.approx(uniform_mean, abs=3 * standard_error)
    assert compute_second_half_mean("tpe") > uniform_mean + 4 * standard_error


def test_suggest_params_depends_only_on_seed_and_observations():
    observations = run_search(SPACE, "tpe", 8, objective=compute_score)
    assert (
        suggest_params(SPACE, "tpe", 0, observations[:7])
        == observations[7].params
        != suggest_params(SPACE, "tpe", 1, observations[:7])
    )


@pytest.mark.parametrize("sampler", ["tpe", "random"])
@pytest.mark.parametrize("defaults", [{"a": [1], "b": 1, "c": "x"}, {"a": None, "b": 1, "c": "x"}])
def test_suggest_params_covers_finite_space_without_duplicates(sampler, defaults):
    space = ParameterSpace({"a": Choice(([1], [1, 2])), "b": Range(1, 3), "c": GridChoice(("x", "y"))}, defaults)
    params_in_space = [
        observation.params for observation in run_search(space, sampler, space.size) if observation.params["a"]
    ]
    assert sorted(tuple(params.values()) for params in params_in_space) == [
        *itertools.product([[1], [1, 2]], [1, 2, 3], "xy")
    ]


def test_suggest_params_stays_in_narrow_range_and_balances_grid():
    space = ParameterSpace(
        {"lr": Range(0.012345, 0.012355), "backbone": GridChoice(("a", "b", "c"))}, {"lr": 0.001, "backbone": "a"}
    )
    samples = [observation.params for observation in run_search(space, "tpe", 10)[1:]]
    assert all(0.012345 <= params["lr"] <= 0.012355 for params in samples)
    assert Counter(params["backbone"] for params in samples) == {"a": 3, "b": 3, "c": 3}


def test_suggest_params_accepts_running_trials():
    observations = [
        *run_search(SPACE, "tpe", 6, objective=compute_score),
        Observation({"scale": 1.0, "idle": 0.1}, None),
    ]
    assert SPACE.contains(suggest_params(SPACE, "tpe", 0, observations))


def test_compute_importances_identifies_relevant_parameter():
    importances = compute_importances(SPACE, run_search(SPACE, "random", 40, objective=compute_score))
    assert importances["scale"] > 0.8
    assert sum(importances.values()) == pytest.approx(1)
    assert compute_importances(SPACE, run_search(SPACE, "random", 6)) == {}
