"""`detlab.study`: training and comparing several detectors under one protocol."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from detlab.api.compare import Comparison, compare
from detlab.config.resolver import Settings
from detlab.config.schema import TrainConfig
from detlab.console import print_status
from detlab.data import Data
from detlab.errors import TrainingError
from detlab.metrics.scores import PRIMARY_METRIC
from detlab.models.spec import ModelSpec
from detlab.outputs import reserve_output_files
from detlab.run_store.directory import RunInfo
from detlab.run_store.info import build_run_info
from detlab.run_store.lease import RESUME_MUTABLE_KEYS
from detlab.training.preflight import prepare_run
from detlab.training.run_request import RunInputs, RunRequest
from detlab.tuning.confirmation import iter_seed_trials
from detlab.tuning.preflight import check_counts, check_scorable, get_fitted_defaults, plan_allocation
from detlab.tuning.results import write_search_artifacts
from detlab.tuning.search import Search, SearchOptions, SearchPlan
from detlab.tuning.space import ParameterSpace, get_training_parameters
from detlab.tuning.study_config import PROTOCOL_KEYS, read_shared_settings, resolve_entries
from detlab.tuning.trial_group import TrialGroup, TrialResult, open_trial_group
from detlab.tuning.trial_source import TrialRun, TrialSource, interleave_sources, wait_for_trials

DEFAULT_NAME_PREFIX = "study"


@dataclass(frozen=True)
class StudyResult:
    name: str
    run_id: str | None
    objective: str
    protocol: dict[str, Any]  # the settings that all entries share
    best: TrialResult  # selected on val: the best run of the entry with the highest mean score
    trials: list[TrialResult]  # the runs on new seeds, which have an `entry`, and the trials of any searches
    comparison: Comparison  # on the test split, if the dataset has one
    confirmation: None = None  # the confidence intervals are in `comparison`


def study(
    *entries: str | Path,
    data: Data,
    seeds: int = 3,
    trials: int | None = None,
    html: str | Path | None = None,
    name: str | None = None,
    workers: int | None = None,
    parallel: int | None = None,
    per_gpu: int = 1,
    recipe: str = "default",
    config: str | Path | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
    **keys: Any,
) -> StudyResult:
    """Train `entries`, which are detectors or config files, on `seeds` seeds under one protocol, and compare them.

    With `trials`, each entry first gets a hyperparameter search of that size. `config` and `settings` apply to all
    entries. `html` is as in `compare`, and the other parameters are those of `tune`.
    """
    check_counts(1, seeds=seeds, trials=trials, workers=workers, parallel=parallel, per_gpu=per_gpu)
    reserve_output_files("compare", html=html)
    resolve_configs = partial(
        resolve_entries, entries, recipe, read_shared_settings(config, {**(settings or {}), **keys}), storage=storage
    )
    requested = resolve_configs()
    labels = list(requested)
    study_params = {"study.entries": labels, "study.seeds": seeds, "study.trials": trials}

    def describe_run(inputs: RunInputs) -> RunInfo:
        info = build_run_info(name or DEFAULT_NAME_PREFIX, inputs.configs[0], inputs.stats.dataset, kind="study")
        entry_params = _flatten_entry_configs(dict(zip(labels, inputs.configs, strict=True)))
        return info.model_copy(update={"config": _get_protocol(inputs.configs[0]) | study_params | entry_params})

    request = RunRequest(
        name,
        DEFAULT_NAME_PREFIX,
        [*requested.values()],
        lambda get_recipes: [*resolve_configs(get_recipes).values()],
        describe_run,
    )
    with ExitStack() as stack:
        inputs = prepare_run(request, data, workers, storage, stack)
        stats, configs = inputs.stats, dict(zip(labels, inputs.configs, strict=True))
        protocol, objective = _get_protocol(inputs.configs[0]), PRIMARY_METRIC[inputs.configs[0].metric]
        check_scorable(stats.dataset)
        plans = {label: _plan_entry_search(spec, trials) for label, spec in zip(labels, inputs.specs, strict=True)}
        trials_per_entry = seeds + (trials or 0)
        max_trials = len(configs) * trials_per_entry
        allocation = plan_allocation(stack, max_trials, workers, parallel, per_gpu)
        from detlab.tuning.tuner import run_trials

        with open_trial_group(
            inputs.root, describe_run(inputs), bool(name), objective, protocol | study_params
        ) as group:
            summary = [f"{key}={value}" for key, value in protocol.items() if value is not None and key != "decay_at"]
            print_status(f"Protocol of {group.parent.name}: {', '.join(summary)}")
            sources = [_iter_entry_trials(group, label, configs[label], plans[label], seeds) for label in labels]
            run_trials(interleave_sources(sources), group, stats, allocation, max_trials, trials_per_entry)
            best = _select_best_trial(group, labels)
            group.finish(best)

    run_id = group.tracker.get_run_id(group.parent)
    results = [group.get_result(trial) for trial in group.trials]
    comparison = compare(str(group.parent.location), html=html)
    return StudyResult(group.parent.name, run_id, objective, protocol, group.get_result(best), results, comparison)


def _get_protocol(config: TrainConfig) -> dict[str, Any]:
    return {key: config.to_flat_dict()[key] for key in PROTOCOL_KEYS}


def _plan_entry_search(spec: ModelSpec, num_trials: int | None) -> SearchPlan | None:
    if not num_trials:
        return None
    space = ParameterSpace.from_widened_parameters(get_training_parameters(spec.config), get_fitted_defaults(spec))
    return SearchOptions(num_trials).plan_search(space)


def _flatten_entry_configs(configs: dict[str, TrainConfig]) -> dict[str, Any]:
    """Return the per-entry settings that must match on resume, keyed by `"{label}: {key}"`."""
    return {
        f"{label}: {key}": value
        for label, config in configs.items()
        for key, value in config.to_flat_dict().items()
        if key not in (*PROTOCOL_KEYS, *RESUME_MUTABLE_KEYS)
    }


def _iter_entry_trials(
    group: TrialGroup, label: str, config: TrainConfig, plan: SearchPlan | None, num_seeds: int
) -> TrialSource:
    """Yield the trials of the entry's search, if it has a `plan`, then those of its best config on new seeds."""
    flat_config, params = config.to_flat_dict(), {}
    if plan:
        search = Search(group, flat_config, plan, label)
        yield from search.iter_trials()
        if not any(trial.is_complete for trial in search.trials):
            return  # the other entries continue, and `_select_best_trial` then fails the study
        flat_config, params = search.get_best_trial().config, search.get_best_trial().params
        write_search_artifacts(search, flat_config, f"{label}-")
    yield from iter_seed_trials(group, label, flat_config, num_seeds, params)
    yield from wait_for_trials(group.get_entry_trials(label))


def _select_best_trial(group: TrialGroup, labels: list[str]) -> TrialRun:
    """Return the best trial of the entry with the highest mean score. Raise if an entry has no complete trial."""

    def get_score(trial: TrialRun) -> float:
        return trial.get_score(group.objective)

    complete_trials = {
        label: [trial for trial in group.get_entry_trials(label) if trial.is_complete] for label in labels
    }
    for label, trials in complete_trials.items():
        if not trials:
            name_prefix = group.get_trial_directory(label, "").name
            first = next(trial for trial in group.trials if trial.run.name.startswith(name_prefix))
            raise TrainingError(f"No run of {label} finished. {first.run.name} ({first.status}): {first.message}")
    best_entry_trials = max(complete_trials.values(), key=lambda trials: fmean(map(get_score, trials)))
    return max(best_entry_trials, key=get_score)
