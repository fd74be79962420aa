"""Confidence thresholds, global or per class."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from detlab.errors import UsageError
from detlab.inference.loading import TrainedModel
from detlab.metrics.predictions import Predictions
from detlab_pipelines.findings import format_names
from detlab_pipelines.formats.files import read_text
from detlab_pipelines.name_matching import UNMATCHED, match_class_names

# A string is a number, `BEST_THRESHOLD`, or the path of a JSON object that maps class names to thresholds.
Threshold = float | Mapping[str, float] | str | Path
BEST_THRESHOLD = "best"  # the best-F1 thresholds that the checkpoint stores
DEFAULT_CLASS_THRESHOLD = 0.5  # for a class that a mapping omits
DEFAULT_DISPLAY_THRESHOLD = 0.3  # for a checkpoint that stores none


def resolve_score_thresholds(threshold: Threshold | None, model: TrainedModel) -> np.ndarray:
    """Return the (C,) confidence thresholds, indexed by label. They are 0 if `threshold` is None."""
    names = [category.name for category in model.spec.categories]
    if threshold is None:
        return np.zeros(len(names))
    if threshold == BEST_THRESHOLD:
        if not (stored_thresholds := get_stored_thresholds(model)):
            raise UsageError(
                f"{model.name} stores no thresholds: it is from release 0.1.0, or its validation had no true positive. "
                "Give a score, or a file from `detlab evaluate RUN --save-thresholds FILE`."
            )
        return np.array(list(stored_thresholds.values()))
    parsed = _parse_threshold(str(threshold)) if isinstance(threshold, str | Path) else threshold
    threshold_by_name = parsed if isinstance(parsed, Mapping) else dict.fromkeys(names, parsed)
    labels = match_class_names(list(map(str, threshold_by_name)), names)
    if unknown_names := [name for name, label in zip(threshold_by_name, labels, strict=True) if label == UNMATCHED]:
        raise UsageError(
            f"Got thresholds for unknown classes: {format_names(unknown_names)}. "
            f"The model's classes are {format_names(names)}."
        )
    for value in threshold_by_name.values():
        if isinstance(value, bool) or not isinstance(value, int | float | np.floating) or not 0 <= value <= 1:
            raise UsageError(f"A confidence threshold must be a number from 0 to 1, not {value!r:.60}.")
    score_thresholds = np.full(len(names), DEFAULT_CLASS_THRESHOLD)
    score_thresholds[labels] = list(threshold_by_name.values())
    return score_thresholds


def get_stored_thresholds(model: TrainedModel) -> dict[str, float]:
    """Return the best-F1 threshold of every class, or {}. A class without a true positive has the overall one."""
    if (overall_threshold := model.record.overall_threshold) is None:
        return {}
    return {
        category.name: model.record.thresholds.get(category.name, overall_threshold)
        for category in model.spec.categories
    }


def resolve_display_thresholds(threshold: Threshold | None, model: TrainedModel) -> np.ndarray:
    """Return the (C,) scores from which detections are drawn. By default, those at which they are confident."""
    if threshold is None:
        threshold = get_stored_thresholds(model) or DEFAULT_DISPLAY_THRESHOLD
    return resolve_score_thresholds(threshold, model)


def filter_by_score(predictions: Predictions, score_thresholds: np.ndarray) -> Predictions:
    """Return the finite `predictions` whose score reaches their label's entry in `score_thresholds` (C,)."""
    return predictions.take(predictions.is_finite() & (predictions.scores >= score_thresholds[predictions.labels]))


def count_limited_images(predictions: Predictions, model: TrainedModel) -> int:
    """Return the number of images whose confident detections alone reach the `max_detections` of `model`."""
    image_indices = filter_by_score(predictions, resolve_display_thresholds(None, model)).image_index
    return int((np.unique(image_indices, return_counts=True)[1] >= model.detector.config.detection_limit).sum())


def _parse_threshold(text: str) -> float | dict[str, float]:
    try:
        return float(text)
    except ValueError:
        file = Path(text).expanduser()
    if not file.is_file():
        raise UsageError(
            f"--threshold {text} is neither a score, such as 0.5, nor `{BEST_THRESHOLD}`, nor an existing file."
        )
    content = read_text(str(file))
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{text} is not a JSON object that maps class names to thresholds ({error}).") from error
