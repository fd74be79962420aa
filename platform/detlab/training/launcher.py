"""Running the worker function on Ray Train, and restarting it when a worker is lost."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from detlab.errors import TrainingError, WorkerLostError
from detlab.logs import get_log_path
from detlab.run_store.events import WarningEvent
from detlab.runtime.resources import Allocation, Node, describe_nodes, list_cluster_nodes
from detlab.runtime.worker_group import InsufficientResourcesError, run_on_workers
from detlab.runtime.worker_setup import setup_distributed
from detlab.training.worker import TrainJob, WorkerFunction, train_to_completion
from detlab_pipelines.stream.ray_data import read_on_ray

MAX_RESTARTS = 5  # per checkpoint, so a run that makes progress may lose any number of workers


def train_on_ray(job: TrainJob, requested: Allocation, task: WorkerFunction = train_to_completion) -> None:
    """Run `task` on the `requested` workers until the run ends. The results are in the run's event log."""
    allocation, was_waiting = requested, False
    lost_worker_counts = Counter[int]()  # keyed by the step that the workers resumed from
    while True:
        try:
            scaled_job = _scale_accumulation(job, requested, allocation)
            return run_on_workers(partial(_run_worker, task, scaled_job, allocation), allocation)
        except WorkerLostError as error:
            step = job.run.read_history().resumed_from_step
            lost_worker_counts[step] += 1
            if lost_worker_counts[step] == MAX_RESTARTS:
                raise TrainingError(
                    f"A worker was lost {MAX_RESTARTS} times before the run reached a new checkpoint. "
                    f"Ray's log is in {get_log_path()}. Run the same command to resume from the last checkpoint. "
                    f"The last error was: {error}"
                ) from error
            allocation, was_waiting = requested, False
            warning = "A worker was lost. Resuming from the last checkpoint."
        except InsufficientResourcesError:
            nodes, previous_allocation = list_cluster_nodes(), allocation
            capacity = _count_worker_slots(nodes, requested)
            allocation = replace(requested, workers=capacity) if 0 < capacity < requested.workers else requested
            if allocation.workers < previous_allocation.workers:
                warning = (
                    f"{describe_nodes(nodes)} now. Resuming with {allocation.workers} of {requested.workers} workers."
                )
            elif was_waiting:
                warning = ""
            else:
                warning = f"{describe_nodes(nodes)}. Waiting for resources for {requested.workers} workers."
                was_waiting = True
        if (stop_request := job.run.read_stop_request()) and stop_request.status == "interrupted":
            return job.run.record_end("interrupted")
        if warning:
            job.run.open_writer().append(WarningEvent(message=warning))


def _count_worker_slots(nodes: list[Node], allocation: Allocation) -> int:
    """Return how many workers of `allocation` fit on `nodes`, which are alive or available to the autoscaler."""
    return sum(int(node.gpus / allocation.gpus if allocation.gpus else node.cpus / allocation.cpus) for node in nodes)


def _scale_accumulation(job: TrainJob, requested: Allocation, allocation: Allocation) -> TrainJob:
    """Return `job` with `accumulate` raised for a smaller `allocation`, so that memory per worker does not grow."""
    num_microbatches = math.ceil(job.config.accumulate * requested.workers / allocation.workers)
    accumulate = min(num_microbatches, job.config.batch_size // allocation.workers)
    return replace(job, spec=job.spec.with_settings(accumulate=accumulate))


def _run_worker(task: WorkerFunction, job: TrainJob, allocation: Allocation) -> None:
    with setup_distributed(allocation) as dist_context:
        task(job, dist_context, read_on_ray)
