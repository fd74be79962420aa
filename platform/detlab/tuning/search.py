"""The hyperparameter search of one config: the sampler suggests trials, and successive halving prunes them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from detlab.config.schema import TrainConfig
from detlab.console import print_status
from detlab.errors import TrainingError, UsageError
from detlab.metrics.scores import PRIMARY_METRIC
from detlab.run_store.directory import RunInfo
from detlab.run_store.info import build_run_info
from detlab.tuning.pruning import RUNGS, HalvingPruner, TimeBudget, should_abort
from detlab.tuning.sampling import Observation, Sampler, suggest_params
from detlab.tuning.space import ParameterSpace
from detlab.tuning.trial_group import TrialGroup, open_trial_group
from detlab.tuning.trial_reports import EpochMetrics
from detlab.tuning.trial_source import TrialRun, TrialSource, wait_for_trials
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.storage import StoragePath

MAX_TRIALS = 1000


@dataclass(frozen=True)
class SearchOptions:
    """The user's budget and search algorithm. The field names are stored, as `search.*` parameters."""

    trials: int | None = None
    minutes: float | None = None
    sampler: Sampler = "tpe"
    early_stop: bool = True

    def __post_init__(self) -> None:
        if self.sampler not in get_args(Sampler):
            raise UsageError(f"--sampler {self.sampler} must be one of {', '.join(get_args(Sampler))}.")
        if self.trials is not None and not 1 <= self.trials <= MAX_TRIALS:
            raise UsageError(f"--trials {self.trials} must be from 1 to {MAX_TRIALS:,}.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise UsageError(f"--minutes {self.minutes:g} must be finite and above 0.")

    def plan_search(self, space: ParameterSpace, default_num_trials: int | None = None) -> SearchPlan:
        """Return the plan for `space`. `default_num_trials` applies if neither the options nor a grid set a limit."""
        space = space.as_grid() if self.sampler == "grid" else space
        grid_shape = [len(options) for options in space.grids.values()]
        is_bounded = self.minutes or len(grid_shape) == len(space.parameters)
        if not (max_trials := self.trials or (MAX_TRIALS if is_bounded else default_num_trials)):
            raise UsageError("The search has no budget. Pass --trials N or --minutes M.")
        required_trials = math.prod(grid_shape) + (not space.contains(space.defaults))
        if grid_shape and required_trials > max_trials:
            raise UsageError(
                f"The grid has {' x '.join(map(str, grid_shape))} points and needs {required_trials:,} trials with "
                f"the baseline, but the limit is {max_trials:,}. Increase --trials, or use a smaller --space."
            )
        return SearchPlan(space, int(min(max_trials, space.size)), self)


@dataclass(frozen=True)
class SearchPlan:
    space: ParameterSpace
    max_trials: int  # below `options.trials` if the space has fewer points
    options: SearchOptions

    def to_flat_dict(self) -> dict[str, Any]:
        params = vars(self.options) | {"trials": self.max_trials, "keys": list(self.space.parameters)}
        params |= {f"space.{key}": text for key, text in self.space.describe_parameters().items()}
        return {f"search.{key}": value for key, value in params.items()}


class Search:
    """The state of one search. Trial 0 is the baseline: the flat `config` unchanged, and never pruned.

    `labels` precede `t{index}` in the trials' names, which separates the searches of a study.
    """

    def __init__(self, group: TrialGroup, config: dict[str, Any], plan: SearchPlan, *labels: str) -> None:
        self.group, self.config, self.plan, self.labels = group, config, plan, labels
        self.pruner = HalvingPruner()
        minutes = plan.options.minutes
        self.budget = TimeBudget(minutes, group.parent / "seconds.txt") if minutes else None
        self.trials: list[TrialRun] = []
        self.best_scores: dict[TrialRun, float] = {}  # so far, for pruning

    def iter_trials(self) -> TrialSource:
        """Yield the unfinished trials of an earlier command, then new trials, then None until all have ended."""
        while (run := self.group.get_trial_directory(*self.labels, f"t{len(self.trials)}")).exists():
            self._add_trial(run.read_info().varied)
        # Once a trial is complete, a retry could replace a best trial that is already confirmed.
        if not any(trial.is_complete for trial in self.trials):
            for trial in self.trials:
                self.group.retry_if_failed(trial)
        yield from [trial for trial in self.trials if trial.history is None]

        space, sampler, seed = self.plan.space, self.plan.options.sampler, self.config["seed"]
        if not self.trials:
            yield self._add_trial(space.defaults)
        while len(self.trials) < self.plan.max_trials and not self._is_timed_out() and not should_abort(self.trials):
            yield self._add_trial(suggest_params(space, sampler, seed, self.get_observations()))
        yield from wait_for_trials(self.trials)

    def get_observations(self) -> list[Observation]:
        """Rank the trials by rungs reached, then by score. A failed trial ranks last, so TPE avoids its region."""

        def get_rank_key(trial: TrialRun) -> tuple[float, ...]:
            # The `patience` setting gives the same status, but without a stop request.
            was_pruned = trial.status == "stopped early" and trial.run.read_stop_request()
            num_rungs = self.pruner.count_passed_rungs(trial.run.name) if was_pruned else len(RUNGS) + 1
            return (num_rungs, trial.get_score(self.group.objective)) if trial.is_complete else (-1,)

        return [Observation(trial.params, get_rank_key(trial) if trial.history else None) for trial in self.trials]

    def get_best_trial(self) -> TrialRun:
        """Return the complete trial with the highest score. Ties go to the earliest, and so to the baseline."""
        if complete_trials := [trial for trial in self.trials if trial.is_complete]:
            return max(complete_trials, key=lambda trial: trial.get_score(self.group.objective))
        baseline = self.trials[0]
        raise TrainingError(
            f"None of {len(self.trials)} trials finished. {baseline.run.name} ({baseline.status}): {baseline.message}"
        )

    def _add_trial(self, params: dict[str, Any]) -> TrialRun:
        run = self.group.get_trial_directory(*self.labels, f"t{len(self.trials)}")
        trial = self.group.add_trial(run, self.config | params if self.trials else self.config, params)
        self.trials.append(trial)
        trial.on_validated = partial(self._on_validated, trial)
        for event in (trial.history or run.read_history()).validations:
            self._record_validation(trial, event)
        return trial

    def _on_validated(self, trial: TrialRun, event: EpochMetrics) -> None:
        should_prune, is_timed_out = self._record_validation(trial, event), self._is_timed_out()
        if trial is not self.trials[0] and event.epoch < trial.config["epochs"]:
            if should_prune and self.plan.options.early_stop:
                trial.run.request_stop("stopped early", f"Pruned at epoch {event.epoch}: below the median score.")
            elif is_timed_out:
                trial.run.request_stop("stopped early", f"The search reached its time limit at epoch {event.epoch}.")

    def _record_validation(self, trial: TrialRun, event: EpochMetrics) -> bool:
        """Update the best score of `trial` and the pruner, and return whether the pruner would stop `trial`."""
        score = self.best_scores[trial] = max(self.best_scores.get(trial, 0.0), event.metrics[self.group.objective])
        return self.pruner.should_prune(trial.run.name, event.epoch / trial.config["epochs"], score)

    def _is_timed_out(self) -> bool:
        return self.budget is not None and self.budget.is_exhausted()


def describe_search(
    name: str, config: TrainConfig, dataset: Dataset, plan: SearchPlan, extra_params: dict[str, Any] | None = None
) -> RunInfo:
    """Return the `RunInfo` of a search's parent run."""
    params = plan.to_flat_dict() | (extra_params or {}) | config.to_flat_dict()
    return build_run_info(name, config, dataset, kind="search").model_copy(update={"config": params})


@contextmanager
def open_search(
    root: StoragePath,
    name: str | None,
    name_prefix: str,
    config: TrainConfig,
    dataset: Dataset,
    plan: SearchPlan,
    extra_params: dict[str, Any] | None = None,
) -> Iterator[Search]:
    """Create or resume the parent run `name`, by default `{name_prefix}-N`, and yield its search."""
    info = describe_search(name or name_prefix, config, dataset, plan, extra_params)
    with open_trial_group(root, info, bool(name), PRIMARY_METRIC[config.metric], info.config) as group:
        lines = "".join(f"\n  {key}: {text}" for key, text in plan.space.describe_parameters().items())
        print_status(f"Search space of {group.parent.name}:{lines}")
        yield Search(group, config.to_flat_dict(), plan)
