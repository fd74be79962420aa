"""Notes on the images whose result depends on the limit of detections per image."""

import numpy as np

from detlab.metrics.predictions import Predictions
from detlab.metrics.voc import match_voc_detections
from detlab_pipelines.ground_truth import GroundTruth

_TAIL_FRACTION = 0.1  # of an image's detections, with the lowest scores
LIMIT_HINT = "Increase detector.max_detections."


def count_detections_per_class(predictions: Predictions, image_count: int) -> np.ndarray:
    """Return the number of detections of each pair of an image and a class that has any."""
    return np.unique(predictions.labels.astype(np.int64) * image_count + predictions.image_index, return_counts=True)[1]


def describe_limited_images(ground_truth: GroundTruth, predictions: Predictions, max_detections: int) -> list[str]:
    """Return a note if `max_detections` limits the recall of any image.

    Low-confidence detections fill most images up to the limit, which costs nothing unless the last of them still
    find objects.
    """
    object_counts = np.bincount(ground_truth.image_index[ground_truth.is_evaluated], minlength=len(ground_truth))
    if (over_limit_count := (object_counts > max_detections).sum()) > 0:
        return [
            f"{over_limit_count:,} of {len(ground_truth):,} images have more objects (up to {object_counts.max():,}) "
            f"than max_detections={max_detections:,}, which limits recall. {LIMIT_HINT}"
        ]
    is_full = np.bincount(predictions.image_index, minlength=len(ground_truth)) == max_detections
    if not (is_dense := is_full & (object_counts > max_detections / 2)).any():
        return []
    dense = predictions.take(is_dense[predictions.image_index])
    ranked = dense.take(np.lexsort((-dense.scores, dense.image_index)))
    is_matched = match_voc_detections(ground_truth, ranked, 0.5)[0].reshape(-1, max_detections)
    is_limited = is_matched[:, int((1 - _TAIL_FRACTION) * max_detections) :].any(axis=1)
    is_limited &= is_matched.sum(axis=1) < object_counts[is_dense]
    if not is_limited.any():
        return []
    return [
        f"{is_limited.sum():,} of {len(ground_truth):,} images reach max_detections={max_detections:,} while their "
        f"last detections still find objects, which limits recall. {LIMIT_HINT}"
    ]
