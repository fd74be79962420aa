"""`detlab.train`: training one detector on Ray."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from detlab.config.resolver import Settings
from detlab.console import print_status
from detlab.data import Data
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, RunDirectory, RunInfo
from detlab.run_store.info import build_run_info, get_run_name_prefix
from detlab.run_store.lease import acquire_run
from detlab.runtime.session import open_ray_session
from detlab.tracking.tracker import Tracker
from detlab.training.dry_run import DryRunEstimate, create_temporary_run, measure_dry_run
from detlab.training.initial_weights import WeightUploader
from detlab.training.monitor import monitor_run
from detlab.training.preflight import check_batch, prepare_run, resolve_train_config
from detlab.training.run_request import RunInputs, RunRequest
from detlab.training.worker import TrainJob, WorkerFunction, train_to_completion


@dataclass(frozen=True)
class TrainResult:
    """The result of a training run. The metrics are from the best validation, whose weights are in `checkpoint`."""

    name: str
    run_id: str | None  # None if MLflow is unreachable
    status: str
    images: int  # number of validation images
    metrics: dict[str, float]
    per_class: dict[str, float]
    best_epoch: int
    resumed_from_step: int
    images_per_second: float | None
    checkpoint: str
    folder: str
    notes: list[str]

    @classmethod
    def from_run(cls, run: RunDirectory, run_id: str | None) -> TrainResult:
        summary = run.read_history().summary
        assert summary is not None
        started, best, ended = summary.started, summary.best, summary.ended
        return cls(
            name=run.name,
            run_id=run_id,
            status=ended.status,
            images=best.images,
            metrics=best.metrics,
            per_class=best.per_class,
            best_epoch=best.epoch,
            resumed_from_step=started.step,
            images_per_second=ended.images_per_second,
            checkpoint=str(run / BEST_CHECKPOINT_FILE),
            folder=str(run.location),
            notes=started.notes + best.notes,
        )


@overload
def train(detector: str | None, data: Data, *, dry_run: Literal[False] = False, **options: Any) -> TrainResult: ...
@overload
def train(detector: str | None, data: Data, *, dry_run: Literal[True], **options: Any) -> DryRunEstimate: ...
@overload
def train(detector: str | None, data: Data, *, dry_run: bool, **options: Any) -> TrainResult | DryRunEstimate: ...
def train(
    detector: str | None,
    data: Data,
    *,
    name: str | None = None,
    workers: int | None = None,
    recipe: str = "default",
    config: str | Path | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
    dry_run: bool = False,
    **keys: Any,
) -> TrainResult | DryRunEstimate:
    """Train a detector, and validate it on the `val` split.

    Repeating a call resumes its unfinished run. With the `name` of a finished run, it returns that run's result.

    Args:
        detector: A name from `detectors()` or `module:Class`. None takes `detector.name` from the settings.
        data: The dataset: one or more paths, a shard directory or a `Source`.
        name: Name of the run. By default, one is generated.
        workers: Number of data-parallel workers. Defaults to one per available GPU, or 1 without a GPU.
        recipe: The base settings, such as `default` or `paper`.
        config: YAML file of settings that override the recipe.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides by dotted key, such as `{"detector.box_weight": 2}`.
        dry_run: Whether to only time a few steps and estimate the full run. No run is stored.
        **keys: Overrides as keywords, such as `epochs=12`.

    Returns:
        The run's status, best validation metrics and checkpoint path, or a `DryRunEstimate` if `dry_run` is set.
    """
    resolve_config = partial(
        resolve_train_config, detector, recipe, config, {**(settings or {}), **keys}, storage=storage
    )
    requested = resolve_config()
    name_prefix = get_run_name_prefix(requested)

    def describe_run(inputs: RunInputs) -> RunInfo:
        return build_run_info(name or name_prefix, inputs.configs[0], inputs.stats.dataset)

    request = RunRequest(
        None if dry_run else name,
        name_prefix,
        [requested],
        lambda get_recipes: [resolve_config(get_recipes)],
        describe_run,
    )
    with ExitStack() as stack:
        inputs = prepare_run(request, data, workers, storage, stack)
        root, stats, spec, info = inputs.root, inputs.stats, inputs.specs[0], describe_run(inputs)
        if dry_run:
            temporary_run = stack.enter_context(create_temporary_run(root, info))
            return _estimate_run(TrainJob(spec, stats, temporary_run), workers, stack)
        run = stack.enter_context(acquire_run(root, info, bool(name)))
        with Tracker() as tracker:
            tracker.watch(run)
            if not run.read_history().is_complete:
                with run.record_failure():
                    _launch_job(TrainJob(spec, stats, run), workers, stack)
            elif (run / BEST_CHECKPOINT_FILE).exists():
                Checkpoint.read(run / BEST_CHECKPOINT_FILE)  # raises if the weights of the result are corrupt
        return TrainResult.from_run(run, tracker.get_run_id(run))


def _estimate_run(job: TrainJob, workers: int | None, stack: ExitStack) -> DryRunEstimate:
    print_status("Dry run: timing a few training steps.")
    start_time = time.monotonic()
    _launch_job(job, workers, stack, measure_dry_run)
    return DryRunEstimate.from_job(job, time.monotonic() - start_time)


def _launch_job(
    job: TrainJob, workers: int | None, stack: ExitStack, worker_function: WorkerFunction = train_to_completion
) -> None:
    stack.enter_context(open_ray_session())
    # Ray is slow to import, so it is imported only after the input is validated.
    from detlab.runtime.resources import allocate_resources, list_cluster_nodes
    from detlab.training.launcher import train_on_ray

    allocation = allocate_resources(list_cluster_nodes(), workers)
    check_batch(job.config, allocation.workers)
    job = replace(job, initial_weights=WeightUploader(job.run.root)(job.config.to_flat_dict()))
    monitor_run(job.run, lambda: train_on_ray(job, allocation, worker_function), job.config)
