"""Timing a few steps and predictions, and estimating a whole run's time, memory and disk usage."""

import math
import resource
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from itertools import islice
from statistics import median
from typing import Self

import torch
from pydantic import BaseModel
from torch import Tensor

from detlab.distributed import DistributedContext
from detlab.run_store.directory import RunDirectory, RunInfo
from detlab.run_store.events import RunMetadata
from detlab.training.data_loader import iter_batches
from detlab.training.loop import Trainer
from detlab.training.optimizer import Schedule
from detlab.training.validation import Validator
from detlab.training.worker import TrainJob, build_trainer, translate_resource_errors
from detlab_pipelines.batching.eval_batcher import EvalBatch
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.stream.rows import ReadExecutor

WARMUP_STEPS = {"cpu": 2, "cuda": 30}  # on a GPU, enough to reach a second canvas shape and compile for it
NUM_ROUNDS, ROUND_SECONDS, MAX_ROUND_STEPS = 5, 1.0, 50
NUM_VALIDATION_BATCHES = 3
TIMING_FILE = "timing.json"


class DryRunTiming(BaseModel, frozen=True):
    """The measurements of rank 0."""

    metadata: RunMetadata
    steps: int  # of the whole run
    timed_steps: int
    step_seconds: float
    validation_seconds: float  # per validation
    measured_seconds: float  # the dry run's duration without startup
    gpu_bytes: int | None
    gpu_capacity_bytes: int | None
    memory_bytes: int
    checkpoint_bytes: int
    notes: list[str]


@contextmanager
def create_temporary_run(root: StoragePath, info: RunInfo) -> Iterator[RunDirectory]:
    """Yield a run directory in `root`, where workers can write, but outside `runs/`. Remove it on exit."""
    run = RunDirectory(root / f".dry-run-{uuid.uuid4().hex[:8]}")
    try:
        run.create(info)
        yield run
    finally:
        run.location.remove()


def measure_dry_run(job: TrainJob, dist_context: DistributedContext, executor: ReadExecutor) -> None:
    """Time steps and predictions on every rank. Rank 0 writes the result to `TIMING_FILE`."""
    with translate_resource_errors(job):
        trainer, start_event = build_trainer(job, dist_context)
        rounds = _time_steps(trainer, job, executor)
        start_time = time.perf_counter()
        seconds_per_image = _time_predictions(trainer, job, executor)
        prediction_seconds = time.perf_counter() - start_time
        warnings = trainer.warnings.gather_messages()
    if not dist_context.is_main_process:
        return
    on_gpu = dist_context.device.type == "cuda"
    step_seconds = median(seconds / steps for steps, seconds in rounds[-NUM_ROUNDS:])
    weight_bytes, state_bytes = (
        _count_bytes(trainer.train_step.ema_model.state_dict()),
        _count_bytes(trainer.train_step.state_dict()),
    )
    timing = DryRunTiming(
        metadata=start_event.facts | {"execution": trainer.train_step.executor.execution},
        steps=start_event.steps,
        timed_steps=sum(steps for steps, _ in rounds[-NUM_ROUNDS:]),
        step_seconds=step_seconds,
        validation_seconds=seconds_per_image
        * math.ceil(trainer.sampler.num_val_images / dist_context.rank_info.world_size),
        measured_seconds=prediction_seconds + sum(min(seconds, steps * step_seconds) for steps, seconds in rounds),
        gpu_bytes=torch.cuda.max_memory_reserved(dist_context.device) if on_gpu else None,
        gpu_capacity_bytes=torch.cuda.get_device_properties(dist_context.device).total_memory if on_gpu else None,
        memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        # The best checkpoint, the last one, and the last one's replacement while it is being written.
        checkpoint_bytes=weight_bytes + 2 * (weight_bytes + state_bytes),
        notes=start_event.notes + warnings,
    )
    (job.run / TIMING_FILE).write_bytes(timing.model_dump_json().encode())


def _time_steps(trainer: Trainer, job: TrainJob, executor: ReadExecutor) -> list[tuple[int, float]]:
    """Return (steps, seconds) for each round, data loading included. All but the last `NUM_ROUNDS` are warmup."""
    spec, dist_context = trainer.validator.spec, trainer.train_step.dist_context
    execution = trainer.train_step.executor.execution
    warmup_steps = WARMUP_STEPS[dist_context.device.type]
    # Extend a short run, so that no validation falls between the timed steps.
    epochs = math.ceil((warmup_steps + NUM_ROUNDS * MAX_ROUND_STEPS) / trainer.sampler.steps_per_epoch)
    extended_spec = spec.with_settings(epochs=epochs, validate_every=epochs)
    schedule = Schedule(spec.config, trainer.sampler.num_steps)
    rounds: list[tuple[int, float]] = []
    completed_steps = 0
    with closing(
        iter_batches(extended_spec, job.data, dist_context, 0, executor, execution, trainer.warnings.add_message)
    ) as batches:
        for _ in range(warmup_steps + NUM_ROUNDS):
            steps = 1
            if completed_steps >= warmup_steps:
                last_steps, last_seconds = rounds[-1]
                steps = dist_context.broadcast_object(
                    max(1, min(MAX_ROUND_STEPS, int(ROUND_SECONDS * last_steps / last_seconds)))
                )
            start_time = time.perf_counter()
            for batch in islice(batches, steps):
                step_index = min(completed_steps, trainer.sampler.num_steps - 1)
                report = trainer.train_step(batch, schedule.get_lr(step_index), schedule.get_ema_rate(step_index))
                completed_steps += 1
            report.cpu()  # synchronizes with the device
            rounds.append((steps, time.perf_counter() - start_time))
    return rounds


def _time_predictions(trainer: Trainer, job: TrainJob, executor: ReadExecutor) -> float:
    """Return the inference time per image in seconds, measured on the final validation's batches."""
    spec, dist_context = trainer.validator.spec, trainer.train_step.dist_context
    with closing(iter_batches(spec, job.data, dist_context, trainer.sampler.num_steps - 1, executor, "eager")) as items:
        batches = list(islice((item for item in items if isinstance(item, EvalBatch)), NUM_VALIDATION_BATCHES))
    validator = Validator(
        spec, trainer.train_step.ema_model, dist_context, ground_truth=None, precision=trainer.train_step.precision
    )
    validator.predict(batches)  # warmup
    start_time = time.perf_counter()
    validator.predict(batches)
    return (time.perf_counter() - start_time) / max(1, sum(len(batch.indices) for batch in batches))


def _count_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class DryRunEstimate(BaseModel, frozen=True):
    """The estimated cost of a run. Memory is the peak of rank 0. The times exclude computing validation metrics."""

    hardware: str
    workers: int
    precision: str
    execution: str
    steps: int
    timed_steps: int
    images_per_second: float
    start_seconds: float  # time to the first step, plus compilation
    train_seconds: float
    validation_seconds: float
    seconds: float
    finish: datetime  # if the run started now
    gpu_bytes: int | None
    gpu_capacity_bytes: int | None
    memory_bytes: int
    checkpoint_bytes: int  # peak
    data_bytes: int  # of the shards, which already exist
    free_bytes: int | None  # on the storage's disk, if the storage is local
    notes: list[str]

    @classmethod
    def from_job(cls, job: TrainJob, elapsed_seconds: float) -> Self:
        """Extrapolate from the timing file of `job`, whose dry run took `elapsed_seconds` in total."""
        config, location = job.config, job.run.location
        timing = DryRunTiming.model_validate_json((job.run / TIMING_FILE).read_bytes())
        durations = {
            "start_seconds": elapsed_seconds - timing.measured_seconds,
            "train_seconds": timing.steps * timing.step_seconds,
            "validation_seconds": math.ceil(config.epochs / config.validate_every) * timing.validation_seconds,
        }
        seconds = sum(durations.values())
        free_bytes = shutil.disk_usage(location.path).free if location.is_local else None
        notes = list(timing.notes)
        if free_bytes is not None and free_bytes < timing.checkpoint_bytes:
            notes.append(
                f"The checkpoints need {timing.checkpoint_bytes:,} bytes, "
                f"but {location.root} has only {free_bytes:,} free."
            )
        derived = {
            "images_per_second": config.batch_size / timing.step_seconds,
            "seconds": seconds,
            "finish": datetime.now().astimezone() + timedelta(seconds=seconds),
            "data_bytes": _count_shard_bytes(job.data.dataset),
            "free_bytes": free_bytes,
            "notes": notes,
        }
        return cls.model_validate(dict(timing.metadata) | timing.model_dump() | durations | derived)


def _count_shard_bytes(dataset: Dataset) -> int:
    return sum((dataset.folder / shard.file).get_size() for shard in dataset.manifest.list_shards())
