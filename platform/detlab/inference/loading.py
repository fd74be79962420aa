"""Loading a trained model by run name, MLflow run id, checkpoint path or model registry URI."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from detlab.arguments import RunReference
from detlab.config.resolver import Settings, apply_overrides
from detlab.config.schema import TrainConfig, flatten_settings
from detlab.errors import UsageError
from detlab.models.checkpoint import Checkpoint, CorruptCheckpointError
from detlab.models.spec import ModelSpec
from detlab.models.training_record import TrainingRecord
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, RunDirectory
from detlab.tracking.queries import fetch_artifact
from detlab.tracking.registry import fetch_registered_checkpoint
from detlab.tracking.run_resolver import resolve_run
from detlab_detectors.catalogue import CATALOGUE
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.storage import StoragePath


@dataclass(frozen=True)
class TrainedModel:
    name: str
    run_id: str | None
    spec: ModelSpec
    detector: AnyDetector
    data: str | None = None  # URI of the training shards, if known
    record: TrainingRecord = field(default_factory=TrainingRecord)


@dataclass(frozen=True)
class ResolvedCheckpoint:
    name: str
    run_id: str | None
    checkpoint: Checkpoint
    data: str | None = None  # URI of the training shards, if known
    is_from_run_store: bool = False  # trained in the user's storage, and therefore trusted


def load_model(
    run: RunReference, device: torch.device, settings: Settings | None = None, storage: str | Path | None = None
) -> TrainedModel:
    """Load the best checkpoint of `run` onto `device`. `settings` may override inference settings only."""
    resolved = find_checkpoint(run, storage)
    spec, settings = resolved.checkpoint.spec, flatten_settings(settings or {})
    detector_name = spec.config.detector_name
    # Importing a module executes it, so an untrusted checkpoint must not choose the module.
    is_approved = settings.pop("detector.name", None) == detector_name or detector_name.partition(":")[0] in sys.modules
    if not (resolved.is_from_run_store or is_approved or detector_name in CATALOGUE):
        raise UsageError(
            f"Loading {resolved.name} imports the custom detector '{detector_name}'. "
            f"If you trust that code, add detector.name={detector_name}."
        )

    config = apply_overrides(spec.config, settings)
    inference_keys = _list_inference_keys(config)
    for key in settings:
        if key not in inference_keys:
            raise UsageError(f"'{key}' cannot change after training. Allowed keys: {', '.join(inference_keys)}.")
    spec = spec.model_copy(update={"config": config})
    detector = restore_detector(spec, resolved.checkpoint.weights, device)
    return TrainedModel(resolved.name, resolved.run_id, spec, detector, resolved.data, resolved.checkpoint.record)


def _list_inference_keys(config: TrainConfig) -> list[str]:
    config_class = config.detector_class.Config
    decoding_keys = [
        f"detector.{name}" for name in config_class.model_fields if config_class.get_kind(name) == "decoding"
    ]
    return ["test.flip", "test.scales", "metric", "precision", *decoding_keys]


def restore_detector(spec: ModelSpec, weights: Mapping[str, Tensor], device: torch.device) -> AnyDetector:
    """Build the detector of `spec`, load `weights`, and return it on `device` in eval mode."""
    with torch.random.fork_rng(devices=[]):  # loading a model must not advance the caller's RNG state
        detector = spec.build_detector(for_training=False)
    try:
        detector.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[5:])[:300]  # after "Error(s) in loading state_dict for X:"
        raise UsageError(
            f"The checkpoint does not match the current implementation of {spec.config.detector_name}: {cause}"
        ) from error
    return detector.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def find_checkpoint(run: RunReference, storage: str | Path | None) -> ResolvedCheckpoint:
    """Read the checkpoint of `run` from a path, `storage` or MLflow, without importing any detector module."""
    resolved = resolve_run(run, storage)
    name, run_id, directory = resolved.name, resolved.run_id, resolved.directory
    if directory:
        checkpoint = _read_best_checkpoint(name, directory)
        shards = directory.locate_shards(directory.read_info().data) if resolved.is_in_storage else None
        return ResolvedCheckpoint(name, run_id, checkpoint, shards, resolved.is_in_storage)
    if resolved.file:
        if not resolved.file.exists():
            raise UsageError(f"There is no checkpoint at {name}.")
        return ResolvedCheckpoint(name, run_id, Checkpoint.read(resolved.file))
    with tempfile.TemporaryDirectory() as temporary_directory:
        if resolved.tracked:
            _check_run_kind(name, resolved.tracked.kind)
            local_file = fetch_artifact(resolved.tracked, BEST_CHECKPOINT_FILE, Path(temporary_directory))
        else:
            local_file = fetch_registered_checkpoint(name, Path(temporary_directory))
        try:
            return ResolvedCheckpoint(name, run_id, Checkpoint.read(StoragePath.from_uri(local_file)))
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(
                f"{BEST_CHECKPOINT_FILE} of '{name}' in MLflow is corrupt ({error.__cause__})."
            ) from error


def _read_best_checkpoint(name: str, directory: RunDirectory) -> Checkpoint:
    if not (directory / BEST_CHECKPOINT_FILE).exists():
        _check_run_kind(name, directory.read_info().kind)
        raise UsageError(f"The run '{name}' has no checkpoint, because it has not completed a validation.")
    return Checkpoint.read(directory / BEST_CHECKPOINT_FILE)


def _check_run_kind(name: str, kind: str) -> None:
    if kind in ("search", "study"):
        raise UsageError(f"'{name}' is a {kind} and has no checkpoint. Pass one of its runs: see `detlab runs`.")
