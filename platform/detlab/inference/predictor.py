"""`detlab.load` and the predictor that it returns."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.inference.engine import InferenceEngine, extract_batch_size
from detlab.inference.image_rows import AnyImage, iter_window_readers, list_conversion_losses, list_read_errors
from detlab.inference.loading import TrainedModel, load_model
from detlab.inference.local import WindowPredictions, predict_locally
from detlab.inference.thresholds import (
    Threshold,
    count_limited_images,
    filter_by_score,
    resolve_score_thresholds,
)
from detlab.metrics.coco_results import assign_integer_ids
from detlab.metrics.detection_limits import LIMIT_HINT
from detlab.models.hardware import get_default_device
from detlab_pipelines.images import ImageError
from detlab_pipelines.name_matching import UNMATCHED, match_class_names


class DetectionValues[T](list[T]):
    """A list of one value per detection. Like an array, it compares to a value elementwise, and takes masks."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array(match_class_names(list(map(str, self)), [other]), int) != UNMATCHED
        if isinstance(other, int | np.integer):
            return np.array([value == other for value in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        is_equal = self == other
        return ~is_equal if isinstance(is_equal, np.ndarray) else not is_equal

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray) and index.ndim:
            return DetectionValues(np.array(self, object)[index].tolist())
        return DetectionValues(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)


@dataclass(frozen=True)
class ImageDetections:
    """The D detections of one image, sorted by descending confidence."""

    boxes: np.ndarray  # (D, 4) x1, y1, x2, y2 in pixels of the original image, after EXIF orientation
    scores: np.ndarray  # (D,)
    labels: np.ndarray  # (D,) indices into `Predictor.classes`
    names: DetectionValues[str]
    category_ids: DetectionValues[int]

    def __len__(self) -> int:
        return len(self.scores)


class Predictor:
    """A callable that maps one image to its `ImageDetections`, or an iterable of images to a list of them.

    An image is a path, the bytes of an image file, a PIL image, or a channels-last RGB or grayscale array.
    """

    def __init__(self, model: TrainedModel, threshold: Threshold | None = None, batch_size: int | None = None) -> None:
        self.model, self.score_thresholds = model, resolve_score_thresholds(threshold, model)
        self.engine = InferenceEngine(model.spec, model.detector, batch_size)
        self.classes = [category.name for category in model.spec.categories]
        self.category_ids = assign_integer_ids([category.with_split_id("val") for category in model.spec.categories])

    @overload
    def __call__(self, images: AnyImage) -> Any: ...  # an array may be one image or a batch
    @overload
    def __call__(self, images: Iterable[AnyImage]) -> list[ImageDetections]: ...
    def __call__(self, images: AnyImage | Iterable[AnyImage]) -> ImageDetections | list[ImageDetections]:
        is_single = images.ndim != 4 if isinstance(images, np.ndarray) else isinstance(images, AnyImage)
        inputs: Any = [images] if is_single or not isinstance(images, Iterable) else images
        results = [
            detections
            for window in predict_locally(self.engine, iter_window_readers(inputs))
            for detections in self._split_by_image(window)
        ]
        return results[0] if is_single else results

    def _split_by_image(self, window: WindowPredictions) -> list[ImageDetections]:
        if errors := list_read_errors(window.images):
            raise ImageError(errors[0])
        for loss in list_conversion_losses(window.images):
            warnings.warn(f"{loss}.", stacklevel=3)
        if count_limited_images(window.predictions, self.model):
            limit = self.model.detector.config.detection_limit
            warnings.warn(f"An image has {limit:,} confident detections, the limit. {LIMIT_HINT}", stacklevel=3)
        filtered = filter_by_score(window.predictions, self.score_thresholds)
        per_image = (filtered.take(filtered.image_index == index) for index in window.images["index"].to_pylist())
        return [
            ImageDetections(
                predictions.boxes,
                predictions.scores,
                predictions.labels,
                DetectionValues(self.classes[label] for label in predictions.labels),
                DetectionValues(self.category_ids[label] for label in predictions.labels),
            )
            for predictions in per_image
        ]


def load(
    run: RunReference,
    *,
    threshold: Threshold | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
    **keys: Any,
) -> Predictor:
    """Load the best checkpoint of `run` as a `Predictor`. `device` defaults to the GPU if there is one.

    `threshold` is a confidence threshold, "best" for the run's best-F1 thresholds, a mapping of class names to
    thresholds, or the thresholds file that `evaluate` saves. Without it, the predictor returns every detection that
    validation scores. `batch_size` affects only speed and memory. `settings` and `keys` override test-time
    augmentation, decoding and precision.
    """
    device = torch.device(device) if device else get_default_device()
    batch_size, settings = extract_batch_size(batch_size, {**(settings or {}), **keys})
    return Predictor(load_model(run, device, settings, storage), threshold, batch_size)
