"""Choosing a command's configs, which depend on the run that it resumes and on its `init` checkpoint."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from detlab.config.migration import RecipeLookup, Recipes, adopt_architecture, get_legacy_recipes, is_legacy_config
from detlab.config.resolver import get_detector_recipes, parse_flat_config
from detlab.config.schema import TrainConfig
from detlab.errors import UsageError
from detlab.inference.loading import find_checkpoint
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.damage import skip_damaged_run
from detlab.run_store.directory import LAST_CHECKPOINT_FILE, RunDirectory, RunInfo
from detlab.run_store.lease import iter_candidate_runs, list_differences
from detlab.run_store.storage import read_run_infos
from detlab_pipelines.storage import StoragePath


@dataclass(frozen=True)
class RunInputs:
    """The storage, the data and the configs of a command. `specs[i]` is `configs[i]` fitted to the data."""

    root: StoragePath
    stats: DatasetStats
    configs: list[TrainConfig]
    specs: list[ModelSpec]

    @classmethod
    def from_configs(cls, root: StoragePath, stats: DatasetStats, configs: list[TrainConfig]) -> RunInputs:
        return cls(root, stats, configs, [ModelSpec.from_dataset(config, stats) for config in configs])


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `train`, `tune` or `study`."""

    name: str | None
    name_prefix: str  # of the run's name if `name` is None
    configs: list[TrainConfig]  # under the current recipes
    resolve_configs: Callable[[RecipeLookup], list[TrainConfig]]  # the same under other recipes
    describe_run: Callable[[RunInputs], RunInfo]


def select_inputs(request: RunRequest, root: StoragePath, stats: DatasetStats) -> RunInputs:
    """Apply the recipes of 0.1.0 if `request` names or resumes a run of that release, otherwise the current ones."""
    if legacy_runs := _find_legacy_runs(request, root):
        inputs = RunInputs.from_configs(root, stats, request.resolve_configs(get_legacy_recipes))
        requested = request.describe_run(inputs)
        if request.name or any(not list_differences(run.read_info(), requested) for run in legacy_runs):
            return inputs
    configs = [_match_init_architecture(request, index, root) for index in range(len(request.configs))]
    return RunInputs.from_configs(root, stats, configs)


def find_fine_tuned_config(root: StoragePath, init: str) -> dict[str, Any] | None:
    """Return the flat config of a run that started from `init` and has a checkpoint, or None if there is none."""
    for run, info in read_run_infos(root):
        if info.config.get("init") == init and (run / LAST_CHECKPOINT_FILE).exists():
            return info.config
    return None


def _find_legacy_runs(request: RunRequest, root: StoragePath) -> list[RunDirectory]:
    candidates = iter_candidate_runs(root, request.name or request.name_prefix, bool(request.name))
    legacy_runs = []
    for run in takewhile(RunDirectory.exists, candidates):
        with nullcontext() if request.name else skip_damaged_run():
            if is_legacy_config(run.read_info().config) and (request.name or not run.read_history().is_complete):
                legacy_runs.append(run)
    return legacy_runs


def _match_init_architecture(request: RunRequest, index: int, root: StoragePath) -> TrainConfig:
    """Return `request.configs[index]` with its `init` checkpoint's architecture wherever the recipe decides it."""
    config = request.configs[index]
    source = _read_init_config(root, config.init) if config.init else None
    if source is None or source["detector.name"] != config.detector_name:
        return config  # `check_init` reports a missing checkpoint or a detector mismatch

    def get_recipes(detector: str) -> Recipes:
        recipes = get_detector_recipes(detector)
        return (
            adopt_architecture(recipes, parse_flat_config(source).to_flat_dict())
            if detector == config.detector_name
            else recipes
        )

    return request.resolve_configs(get_recipes)[index]


def _read_init_config(root: StoragePath, init: str) -> dict[str, Any] | None:
    try:
        return find_checkpoint(init, str(root)).checkpoint.spec.config.to_flat_dict()
    except UsageError:  # it may be deleted once a run has its own checkpoint, which has the same architecture
        return find_fine_tuned_config(root, init)
