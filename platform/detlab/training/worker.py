"""The worker function of every launcher: data loading, the training loop, checkpointing and resuming."""

import errno
import math
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from detlab.config.resolver import resolve_config
from detlab.config.schema import TrainConfig
from detlab.distributed import DistributedContext
from detlab.errors import DiskFullError, OutOfMemoryError, UsageError
from detlab.metrics.scores import PRIMARY_METRIC
from detlab.models.dataset_stats import DatasetStats
from detlab.models.fine_tuning import load_initial_weights
from detlab.models.hardware import get_device_name, resolve_precision
from detlab.models.spec import ModelSpec
from detlab.models.training_record import TrainingRecord
from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import EndEvent, Event, RunMetadata, StartEvent, ValidationEvent
from detlab.run_store.info import build_data_record
from detlab.run_store.lease import RESUME_MUTABLE_KEYS
from detlab.training.checkpointer import Checkpointer
from detlab.training.data_loader import build_batch_sampler, iter_batches
from detlab.training.execution import choose_execution
from detlab.training.feature_statistics import calibrate_feature_norms
from detlab.training.initial_weights import InitialWeights
from detlab.training.loop import LoopState, Trainer
from detlab.training.optimizer import Schedule
from detlab.training.resume import read_resume_state
from detlab.training.step import TrainStep
from detlab.training.validation import Validator
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.stream.rows import ReadExecutor


@dataclass(frozen=True)
class TrainJob:
    spec: ModelSpec  # built by the driver; a resumed run uses its checkpoint's
    data: DatasetStats
    run: RunDirectory
    repeats: int = 1  # expected number of runs of this shape in the process, which amortize compilation
    initial_weights: InitialWeights = InitialWeights()  # noqa: RUF009
    concurrent_runs: int = 1  # the maximum number of runs on this run's device

    @property
    def config(self) -> TrainConfig:
        return self.spec.config


WorkerFunction = Callable[[TrainJob, DistributedContext, ReadExecutor], None]


def train_to_completion(job: TrainJob, dist_context: DistributedContext, executor: ReadExecutor) -> None:
    deque(run_training(job, dist_context, executor), maxlen=0)


def run_training(job: TrainJob, dist_context: DistributedContext, executor: ReadExecutor) -> Generator[Event]:
    """Train from the start or resume from the last checkpoint, yielding events. Rank 0 also logs each event."""
    with ExitStack() as stack:
        stack.enter_context(translate_resource_errors(job))
        trainer, start_event = build_trainer(job, dist_context)
        spec, state = trainer.validator.spec, trainer.state
        checkpointer = (
            stack.enter_context(closing(Checkpointer(job.run, spec, job.data.dataset, trainer.record)))
            if dist_context.is_main_process
            else None
        )
        execution = trainer.train_step.executor.execution
        batches = iter_batches(
            spec, job.data, dist_context, state.step, executor, execution, trainer.warnings.add_message
        )
        stack.enter_context(closing(batches))

        if checkpointer:
            checkpointer.record_event(start_event)
        yield start_event
        stop_request = None
        for event in trainer.run(
            _draw_first_batch(batches, checkpointer) if checkpointer and not state.step else batches
        ):
            if checkpointer:
                if isinstance(event, ValidationEvent) and event.best:
                    checkpointer.save_best(trainer, event)
                checkpointer.record_event(event)
            yield event
            if trainer.can_checkpoint:
                is_validation = isinstance(event, ValidationEvent)
                stop_request = dist_context.broadcast_object(
                    checkpointer.read_stop_request(is_validation) if checkpointer and not state.finished else None
                )
                state.finished |= stop_request is not None and stop_request.status == "stopped early"
                if checkpointer and (is_validation or stop_request or checkpointer.is_checkpoint_due):
                    checkpointer.save_last(trainer)
                if stop_request:
                    break

        end_event = _build_end_event(trainer, stop_request)
        if checkpointer:
            checkpointer.write_validation_artifacts()
            if state.finished:
                checkpointer.predict_test_split(dist_context.device)
            checkpointer.record_event(end_event)
    yield end_event


def _draw_first_batch(batches: Iterator[Any], checkpointer: Checkpointer) -> Iterator[Any]:
    for index, batch in enumerate(batches):
        if index == 0:
            checkpointer.save_first_batch(batch)
        yield batch


def check_storage_access(run: RunDirectory) -> None:
    """Check that this node can access `run`. One that joined after the storage check could write to its local disk."""
    if not run.exists():
        raise UsageError(
            f"Node {socket.gethostname()} cannot access {run.location}. Pass a --storage that all nodes share."
        )


def build_trainer(job: TrainJob, dist_context: DistributedContext) -> tuple[Trainer, StartEvent]:
    """Return this rank's trainer, restored from the last checkpoint if there is one, and the run's start event."""
    check_storage_access(job.run)
    stats, dataset = job.data, job.data.dataset
    checkpoint, best_validation, resume_warnings = read_resume_state(job.run, job.config.detector_name, dist_context)
    spec = checkpoint.spec if checkpoint else job.spec
    spec = spec.with_settings(**{key: getattr(job.config, key) for key in RESUME_MUTABLE_KEYS})
    config = spec.config
    sampler = build_batch_sampler(spec, stats)
    execution, reason = choose_execution(config.execution, dist_context.device, sampler.num_steps * job.repeats)

    torch.backends.cudnn.benchmark = True
    torch.manual_seed(config.seed)
    detector = spec.with_settings(
        pretrained=job.initial_weights.resolve_pretrained(job.config, job.run.root)
    ).build_detector()
    source = checkpoint
    if config.init and not checkpoint:
        source = job.initial_weights.load_init_checkpoint(config.init, job.run.root)
        init_note = load_initial_weights(source, spec, detector)
        spec = spec.model_copy(update={"notes": [*spec.notes, init_note]})
    elif not checkpoint:
        calibrate_feature_norms(detector, spec, dataset, dist_context)
    train_step, state = TrainStep(detector, config, dist_context, execution), LoopState()
    if checkpoint:
        state = LoopState(**checkpoint.progress["loop"])
        if not state.finished:
            train_step.restore(checkpoint.weights, checkpoint.training, checkpoint.progress["terms"])
    train_step.sync_weights()

    def get_step_files(step: int) -> list[str]:
        return dataset.read("train", sampler.get_batches(step)[0])["file"].to_pylist()

    ground_truth = (
        GroundTruth.from_table(dataset.read_ground_truth_table("val")) if dist_context.is_main_process else None
    )
    metadata: RunMetadata = {
        "family": train_step.detector.family,
        "parameters": sum(parameter.numel() for parameter in train_step.detector.parameters()),
        "hardware": get_device_name(dist_context.device),
        "workers": dist_context.rank_info.world_size,
        "concurrent_runs": job.concurrent_runs,
        "precision": train_step.precision,
        "execution": execution,
        "execution_reason": reason,
        "canvases": ", ".join(f"{height}x{width}" for height, width in spec.layout.canvases),
        "test_scales": ", ".join(f"{scale:.3g}" for scale in spec.get_test_scales()),
    }
    start_event = StartEvent(
        step=state.step,
        steps=sampler.num_steps,
        config=config.to_flat_dict(),
        resolved=_get_resolved_settings(spec, detector, sampler.num_steps),
        default_recipe=resolve_config(config.detector_name).model_dump(include={"optimizer", "feature_norm"}),
        facts=metadata,
        classes=[category.name for category in spec.categories],
        notes=dataset.manifest.notes + spec.notes,
        note_kinds=spec.note_kinds,
    )
    trainer = Trainer(
        train_step,
        sampler,
        Validator(spec, train_step.ema_model, dist_context, ground_truth, train_step.precision),
        state,
        get_step_files,
        _build_training_record(job, source.record if source else None)
        if dist_context.is_main_process
        else TrainingRecord(),
        best_validation.metrics.get(PRIMARY_METRIC[config.metric], 0.0) if best_validation else -math.inf,
    )
    for message in resume_warnings:
        trainer.warnings.add_message(message)
    if (local_precision := resolve_precision(config.precision, dist_context.device)) != train_step.precision:
        trainer.warnings.add_message(
            f"Using {train_step.precision}, because another rank's device lacks {local_precision}."
        )
    return trainer, start_event


def _get_resolved_settings(spec: ModelSpec, detector: AnyDetector, num_steps: int) -> dict[str, Any]:
    """Return the values in use, by dotted key, of the settings that are None because they follow other values."""
    used = {
        "lr": spec.config.peak_lr,
        "warmup_steps": Schedule(spec.config, num_steps).warmup_steps,
        "test.scales": list(spec.get_test_scales()),
    } | {f"detector.{name}": value for name, value in detector.get_resolved_settings().items()}
    return {key: used[key] for key, value in spec.config.to_flat_dict().items() if value is None and key in used}


def _build_training_record(job: TrainJob, source: TrainingRecord | None) -> TrainingRecord:
    """`source` is the record of the checkpoint that the weights start from, whose training images they have seen."""
    info, dataset = job.run.read_info(), job.data.dataset
    image_hashes = np.union1d(dataset.read_image_hashes("train"), (source or TrainingRecord()).image_hashes)
    return TrainingRecord(info.dataset or build_data_record(dataset), info.command, image_hashes=image_hashes)


def _build_end_event(trainer: Trainer, stop_request: EndEvent | None) -> EndEvent:
    state = trainer.state
    if not state.finished:
        return EndEvent(status="interrupted", message=f"Saved at step {state.step:,}. Run the same command to resume.")
    is_early_stop = state.step < trainer.sampler.num_steps
    reason = stop_request.message if stop_request else f"No new best in {state.validations_since_best} validations."
    return EndEvent(
        status="stopped early" if is_early_stop else "finished",
        message=reason if is_early_stop else "",
        train_seconds=state.train_seconds,
        images_per_second=state.timed_steps * trainer.sampler.batch_size / state.train_seconds,
    )


@contextmanager
def translate_resource_errors(job: TrainJob) -> Iterator[None]:
    config = job.config
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(
            f"The disk is full, and {job.run.location} cannot be written. The last checkpoint is intact. "
            "Free disk space, then run the same command to resume."
        ) from error
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not (on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):  # an untyped error
            raise
        raise OutOfMemoryError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Set accumulate={2 * config.accumulate}, which "
            f"computes the same steps in smaller microbatches, or lower batch_size ({config.batch_size}) or "
            f"image_size ({config.image_size})."
        ) from error
