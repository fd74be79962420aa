"""Running a function on a group of Ray Train workers. The controller imports this module, so it avoids torch."""

import logging
import tempfile
import textwrap
from collections.abc import Callable
from typing import Any

from ray.exceptions import ObjectLostError, RayActorError, WorkerCrashedError
from ray.train import ControllerError, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig

from detlab.errors import TrainingError, WorkerLostError
from detlab.runtime import ray_compat
from detlab.runtime.resources import Allocation
from detlab_pipelines.stream.ray_data import start_reader_process

# Surviving workers also raise these when a peer or a data reader process dies.
WORKER_LOSS_ERRORS = (WorkerLostError, RayActorError, ObjectLostError, WorkerCrashedError)
MAX_CAUSE_COUNT, MAX_CAUSE_LENGTH = 3, 800


class InsufficientResourcesError(RuntimeError):
    """The cluster could not schedule all workers together within a minute."""


class _WorkerBackend(Backend):
    share_cuda_visible_devices = True  # NCCL's direct transfers need each worker to see its peers' GPUs

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(start_reader_process)  # it then starts while the worker imports torch


class _NoProcessGroupConfig(BackendConfig):
    """Ray's torch backend listens on every interface. The workers create the process group instead."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _WorkerBackend


def run_on_workers(function: Callable[[], None], allocation: Allocation) -> None:
    """Run `function` on each worker, once. `WorkerLostError` and `InsufficientResourcesError` are retryable.

    An error raised by `function` would recur, and is re-raised unchanged.
    """
    scaling = ScalingConfig(
        num_workers=allocation.workers, use_gpu=allocation.gpus > 0, resources_per_worker=allocation.per_worker
    )
    no_retries = FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0)
    # Workers report no checkpoints to Ray, so only its controller, on this node, uses this directory.
    with tempfile.TemporaryDirectory(prefix="detlab-", ignore_cleanup_errors=True) as temp_directory:
        config = RunConfig(name="train", storage_path=temp_directory, failure_config=no_retries)
        try:
            ray_compat.create_trainer(
                function, backend_config=_NoProcessGroupConfig(), scaling_config=scaling, run_config=config
            ).fit()
        except TrainingFailedError as error:
            logging.getLogger("ray.train").warning("The workers stopped: %s", error)
            raise _translate_error(error) from error


def _translate_error(error: TrainingFailedError) -> Exception:
    if isinstance(error, WorkerGroupError):
        if function_errors := [failure for failure in error.worker_failures.values() if not _is_worker_lost(failure)]:
            return function_errors[0]
    elif isinstance(error, ControllerError):
        failure = error.controller_failure
        if ray_compat.is_worker_startup_timeout(failure):
            return InsufficientResourcesError()
        if not (ray_compat.is_worker_startup_failure(failure) or _is_worker_lost(failure)):
            return TrainingError(f"Ray could not start the workers: {failure}")
    return WorkerLostError(_format_causes(error))


def _is_worker_lost(error: BaseException) -> bool:
    return isinstance(error, WORKER_LOSS_ERRORS) or ray_compat.is_health_check_error(error)


def _format_causes(error: TrainingFailedError) -> str:
    """Return one line with each distinct cause. NCCL puts the specific one on the last line of its message."""
    if not isinstance(error, WorkerGroupError):
        return _shorten_message(getattr(error, "controller_failure", error))
    rank_by_cause: dict[str, int] = {}
    for rank, failure in sorted(error.worker_failures.items()):
        rank_by_cause.setdefault(_shorten_message(failure), rank)
    return "; ".join(f"rank {rank}: {cause}" for cause, rank in list(rank_by_cause.items())[:MAX_CAUSE_COUNT])


def _shorten_message(error: BaseException) -> str:
    return textwrap.shorten(str(ray_compat.unwrap_health_check_error(error)), MAX_CAUSE_LENGTH)
