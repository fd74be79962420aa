"""Sampling hyperparameters with Optuna, as a pure function of the seed and the previous trials."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from detlab.logs import redirect_to_log_file
from detlab.tuning.space import Domain, ParameterSpace, is_integer_range, round_to_range
from detlab_detectors.settings import Choice

Sampler = Literal["tpe", "random", "grid"]
NUM_STARTUP_TRIALS = 5  # sampled at random, until TPE has enough observations
MAX_SAMPLING_ATTEMPTS = 10_000
TOP_QUANTILE = 0.3  # a parameter is important if its values in this fraction of the best trials differ from the rest


class Observation(NamedTuple):
    params: dict[str, Any]
    rank_key: tuple[float, ...] | None  # higher is better; None while the trial is running


def suggest_params(
    space: ParameterSpace, sampler: Sampler, seed: int, observations: Sequence[Observation]
) -> dict[str, Any]:
    """Return the next trial's parameters, which differ from all `observations` unless `space` is exhausted."""
    study, distributions = _build_study(space, observations), _build_distributions(space)
    grid_point = _select_grid_point(space, observations)
    sampler_seed = int(np.random.SeedSequence([seed, len(observations)]).generate_state(1)[0])
    random_sampler = optuna.samplers.RandomSampler(sampler_seed)
    tpe_sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=NUM_STARTUP_TRIALS)
    for attempt in range(MAX_SAMPLING_ATTEMPTS):
        study.sampler = tpe_sampler if sampler == "tpe" and attempt == 0 else random_sampler
        sampled = study.ask(distributions).params
        params = {
            key: domain.options[sampled[key]] if isinstance(domain, Choice) else round_to_range(domain, sampled[key])
            for key, domain in space.parameters.items()
        } | grid_point
        if all(params != observation.params for observation in observations):
            break
    return params


def compute_importances(space: ParameterSpace, observations: Sequence[Observation]) -> dict[str, float]:
    """Return PED-ANOVA importances by key, which sum to 1, or `{}` if `space` has fewer than 3 distinct results."""
    if len({rank_key for params, rank_key in observations if rank_key and space.contains(params)}) < 3:
        return {}
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_QUANTILE)
    return optuna.importance.get_param_importances(_build_study(space, observations), evaluator=evaluator)


def _select_grid_point(space: ParameterSpace, observations: Sequence[Observation]) -> dict[str, Any]:
    """Return the combination of grid options that has the fewest `observations`."""
    grids = space.grids
    visited = [tuple(params[key] for key in grids) for params, _ in observations if space.contains(params)]
    return dict(zip(grids, min(itertools.product(*grids.values()), key=visited.count), strict=True))


def _build_study(space: ParameterSpace, observations: Sequence[Observation]) -> optuna.Study:
    """Return an Optuna study of `observations`. TPE and PED-ANOVA use only their order, so each value is a rank."""
    redirect_to_log_file("optuna")
    study, distributions = optuna.create_study(direction="maximize"), _build_distributions(space)
    ranks = {rank_key: rank for rank, rank_key in enumerate(sorted({key for _, key in observations if key}))}
    for params, rank_key in observations:
        if space.contains(params):
            encoded = {
                key: domain.options.index(params[key]) if isinstance(domain, Choice) else params[key]
                for key, domain in space.parameters.items()
            }
            state, value = (TrialState.COMPLETE, ranks[rank_key]) if rank_key else (TrialState.RUNNING, None)
            study.add_trial(create_trial(state=state, value=value, params=encoded, distributions=distributions))
    return study


def _build_distributions(space: ParameterSpace) -> dict[str, BaseDistribution]:
    def build_distribution(domain: Domain) -> BaseDistribution:
        if isinstance(domain, Choice):  # over indices, because an option may be a list
            return CategoricalDistribution(range(len(domain.options)))
        if is_integer_range(domain):
            return IntDistribution(math.floor(domain.low), math.floor(domain.high), domain.log)
        return FloatDistribution(domain.low, domain.high, domain.log)

    return {key: build_distribution(domain) for key, domain in space.parameters.items()}
