"""`detlab.tune`: hyperparameter search."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.console import print_status
from detlab.data import Data
from detlab.errors import UsageError
from detlab.run_store.directory import RunInfo
from detlab.run_store.info import get_run_name_prefix
from detlab.training.preflight import prepare_run, resolve_train_config
from detlab.training.run_request import RunInputs, RunRequest
from detlab.tuning.confirmation import DEFAULTS_BEST_CONFIRMATION, Confirmation, iter_seed_trials
from detlab.tuning.decoding import tune_decoding
from detlab.tuning.preflight import (
    check_counts,
    check_scorable,
    check_space,
    get_fitted_defaults,
    plan_allocation,
    preserves_graph,
)
from detlab.tuning.results import TuneResult, write_search_artifacts
from detlab.tuning.sampling import Sampler
from detlab.tuning.search import Search, SearchOptions, SearchPlan, describe_search, open_search
from detlab.tuning.space import ParameterSpace, SpaceSource, get_training_parameters, read_search_space
from detlab.tuning.trial_source import TrialSource, wait_for_trials

NO_SEARCH_TARGET_MESSAGE = "Name a detector to tune, or pass --run RUN to tune a trained run's decoding settings."


def tune(
    detector: str | None,
    data: Data,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    space: SpaceSource | None = None,
    sampler: Sampler = "tpe",
    early_stop: bool = True,
    confirm: int = 3,
    run: RunReference | None = None,
    name: str | None = None,
    workers: int | None = None,
    parallel: int | None = None,
    per_gpu: int = 1,
    recipe: str = "default",
    config: str | Path | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
    **keys: Any,
) -> TuneResult:
    """Search the hyperparameters of `detector` on `data`, for `trials` trials or `minutes` minutes.

    The default search space is the detector's, plus the learning rate. `space`, a YAML file or its content, replaces
    it and may contain other config keys. The best config and the baseline are then retrained on `confirm` new seeds.

    `workers` is per trial, `parallel` limits the concurrent trials, and `per_gpu` trials share a GPU. The other
    parameters are those of `train`. With `run` instead of `detector`, search that trained run's decoding settings.
    """
    options = SearchOptions(trials, minutes, sampler, early_stop)
    settings = {**(settings or {}), **keys}
    check_counts(1, workers=workers, parallel=parallel, per_gpu=per_gpu)
    check_counts(0, confirm=confirm)
    if run is not None:
        if detector or config or workers or parallel or per_gpu > 1 or recipe != "default":
            raise UsageError(
                "--run does not train, so it takes no detector, --config, --recipe, --workers, --parallel or --per-gpu."
            )
        return tune_decoding(run, data, options, space, name, storage, settings)
    if not (detector or config):
        raise UsageError(NO_SEARCH_TARGET_MESSAGE)

    resolve_config = partial(resolve_train_config, detector, recipe, config, settings, storage=storage)
    requested = resolve_config()
    custom_parameters = read_search_space(space, requested, storage) if space is not None else None
    name_prefix = f"{get_run_name_prefix(requested)}-search"

    def plan_search(inputs: RunInputs) -> SearchPlan:
        defaults = get_fitted_defaults(inputs.specs[0])
        return options.plan_search(
            ParameterSpace.from_parameters(custom_parameters, defaults)
            if custom_parameters
            else ParameterSpace.from_widened_parameters(get_training_parameters(inputs.configs[0]), defaults)
        )

    def describe_run(inputs: RunInputs) -> RunInfo:
        return describe_search(name or name_prefix, inputs.configs[0], inputs.stats.dataset, plan_search(inputs))

    request = RunRequest(
        name, name_prefix, [requested], lambda get_recipes: [resolve_config(get_recipes)], describe_run
    )
    with ExitStack() as stack:
        inputs = prepare_run(request, data, workers, storage, stack)
        root, stats, base_config = inputs.root, inputs.stats, inputs.configs[0]
        check_scorable(stats.dataset)
        plan = plan_search(inputs)
        check_space(plan.space, base_config, stats, workers or 1, storage)
        max_trials = plan.max_trials + 2 * confirm
        allocation = plan_allocation(stack, max_trials, workers, parallel, per_gpu)
        from detlab.tuning.tuner import run_trials

        with open_search(root, name, name_prefix, base_config, stats.dataset, plan) as search:
            trials_per_graph = (
                max_trials if all(preserves_graph(base_config, key) for key in plan.space.parameters) else 1
            )
            run_trials(
                _iter_tune_trials(search, confirm), search.group, stats, allocation, max_trials, trials_per_graph
            )
            best = search.get_best_trial()
            confirmation = _compute_confirmation(search) if confirm else None
            write_search_artifacts(search, best.config)
            gain_metrics = confirmation.get_metrics() if confirmation else {}
            search.group.finish(best, confirmation.verdict if confirmation else "", **gain_metrics)
        return TuneResult.from_search(search, confirmation)


def _iter_tune_trials(search: Search, num_seeds: int) -> TrialSource:
    """Yield the trials of `search`, then those that confirm its best trial on `num_seeds` new seeds."""
    yield from search.iter_trials()
    best, baseline = search.get_best_trial(), search.trials[0]
    if num_seeds and best is not baseline:
        print_status(f"Confirming {best.run.name} against the baseline on {num_seeds} new seeds.")
        yield from iter_seed_trials(search.group, "best", best.config, num_seeds, best.params)
        yield from iter_seed_trials(search.group, "defaults", baseline.config, num_seeds, baseline.params)
        yield from wait_for_trials(search.group.trials)


def _compute_confirmation(search: Search) -> Confirmation:
    group = search.group
    if search.get_best_trial() is search.trials[0]:
        return DEFAULTS_BEST_CONFIRMATION
    return Confirmation.from_trials(group.get_entry_trials("best"), group.get_entry_trials("defaults"), group.objective)
