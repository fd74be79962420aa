"""`detlab.register`: adding a checkpoint to the MLflow Model Registry."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.inference.loading import load_model
from detlab.inference.predictor import Predictor
from detlab.inference.thresholds import Threshold
from detlab.models.checkpoint import Checkpoint, copy_to_cpu
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab.tracking.registry import DETLAB_PACKAGES, MODEL_URI_PREFIX, add_model_version, check_model_names
from detlab_pipelines.storage import StoragePath


@dataclass(frozen=True)
class RegisterResult:
    name: str
    version: int
    alias: str | None
    uri: str
    run_id: str | None


def register(
    run: RunReference,
    name: str,
    *,
    alias: str | None = None,
    threshold: Threshold | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
) -> RegisterResult:
    """Register a run's best checkpoint as the next version of an MLflow model.

    Args:
        run: A run's name, MLflow id, checkpoint path or result, or a `models:/` URI.
        name: Name of the registered model.
        alias: Alias to assign to the new version.
        threshold: Confidence threshold, stored in the model: one score, scores by class name, or a file saved by
            `evaluate`.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides of test-time augmentation and decoding settings, by dotted key, stored in the model.

    Returns:
        The model's name, version, alias and `models:/` URI, and the id of the source run.
    """
    check_model_names(name, alias)
    model = load_model(run, torch.device("cpu"), settings, storage)
    predictor, config = Predictor(model, threshold), model.spec.config
    options = {
        "threshold": dict(zip(predictor.classes, predictor.score_thresholds.tolist(), strict=True)),
        "settings": {"detector.name": config.detector_name},
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint_path = Path(temporary_directory, BEST_CHECKPOINT_FILE)
        checkpoint = Checkpoint(model.spec, copy_to_cpu(model.detector.state_dict()), record=model.record)
        checkpoint.write(StoragePath.from_uri(checkpoint_path))
        code_paths = _get_code_paths(config.detector_class.__module__)
        version = add_model_version(name, alias, model.run_id, checkpoint_path, options, code_paths)
    uri = f"{MODEL_URI_PREFIX}{name}@{alias}" if alias else f"{MODEL_URI_PREFIX}{name}/{version}"
    return RegisterResult(name, version, alias, uri, model.run_id)


def _get_code_paths(module_name: str) -> list[Path]:
    """Return the top-level module file or package directories of a custom detector, or [] for a built-in one."""
    if (package_name := module_name.partition(".")[0]) in DETLAB_PACKAGES:
        return []
    module = sys.modules[package_name]
    return [Path(path) for path in getattr(module, "__path__", [module.__file__])]
