"""AP on bootstrap resamples of the images.

Resampling changes the weight of an image, never what its detections matched. So matching is done once, and a
resample is a vector of counts.
"""

import numpy as np
from scipy.sparse import csr_array

from detlab.metrics.matching import MatchResult
from detlab.metrics.scores import Metric
from detlab_pipelines.ground_truth import GroundTruth

NUM_RESAMPLES = 500  # estimates a standard error to within about 3%
RECALL_STEPS: dict[Metric, int | None] = {"coco": 100, "voc07": 10, "voc12": None}
_CELL_CHUNK_SIZE = 2**18  # resamples x matched detections, so that the arrays stay in the CPU cache


def draw_resample_counts(num_images: int, num_resamples: int = NUM_RESAMPLES, seed: int = 0) -> np.ndarray:
    """Return (N, R): how often each image is drawn in each resample."""
    rng = np.random.default_rng(seed)
    counts = np.empty((num_images, num_resamples), np.float32)
    for column in counts.T:
        column[:] = np.bincount(rng.integers(num_images, size=num_images), minlength=num_images)
    return counts


def compute_resampled_ap(
    ground_truth: GroundTruth, matches: MatchResult, counts: np.ndarray, metric: Metric
) -> np.ndarray:
    """Return (R,): the primary AP of `metric` for each resample in `counts` (N, R).

    The mean is over the classes that have objects in the resample. It is NaN if no class has any.
    """
    ap_sum, num_classes = np.zeros((2, counts.shape[1]))
    is_evaluated = ground_truth.is_evaluated
    for label in np.unique(ground_truth.labels[is_evaluated]):
        object_images = ground_truth.image_index[is_evaluated & (ground_truth.labels == label)]
        objects_per_image = np.bincount(object_images, minlength=len(ground_truth))
        num_objects = (csr_array(objects_per_image[None].astype(np.float32)) @ counts)[0]
        rows = slice(*np.searchsorted(matches.ranked.labels, [label, label + 1]))
        ap_sum += _compute_class_ap(
            matches.ranked.image_index[rows],
            matches.is_true_positive[:, rows],
            matches.is_ignored[:, rows],
            num_objects.clip(min=1),
            counts,
            RECALL_STEPS[metric],
        )
        num_classes += num_objects > 0
    return np.divide(ap_sum, num_classes, out=np.full_like(ap_sum, np.nan), where=num_classes > 0)


def _compute_class_ap(
    image_index: np.ndarray,
    is_true_positive: np.ndarray,
    is_ignored: np.ndarray,
    num_objects: np.ndarray,
    counts: np.ndarray,
    recall_steps: int | None,
) -> np.ndarray:
    """Return (R,): one class's AP, averaged over the IoU thresholds.

    Precision is needed only at true positives, so detections that are FP at every threshold are summed in advance.
    """
    ap = np.zeros(counts.shape[1])
    matched = np.flatnonzero((is_true_positive | is_ignored).any(axis=0))
    if not len(matched):
        return ap
    ends = matched + 1
    segments = csr_array(
        (np.ones(ends[-1], np.float32), image_index[: ends[-1]], np.r_[0, ends]), shape=(len(matched), len(counts))
    )
    image_index, is_true_positive = image_index[matched], is_true_positive[:, matched]
    is_ignored = is_ignored[:, matched]

    chunk_size = max(16, _CELL_CHUNK_SIZE // len(matched))
    for start in range(0, len(ap), chunk_size):
        chunk = slice(start, start + chunk_size)
        ranks, weights = (segments @ counts[:, chunk]).cumsum(axis=0), counts[image_index, chunk]
        for tp_mask, ignore_mask in zip(is_true_positive, is_ignored, strict=True):
            if not tp_mask.any():
                continue
            cumulative_tp, cumulative_detections = weights[tp_mask].cumsum(axis=0), ranks[tp_mask]
            if ignore_mask.any():
                cumulative_ignored = np.insert(weights[ignore_mask].cumsum(axis=0), 0, 0, axis=0)
                cumulative_detections -= cumulative_ignored[ignore_mask.cumsum()[tp_mask]]
            ap[chunk] += _integrate_precision(cumulative_tp, cumulative_detections, num_objects[chunk], recall_steps)
    return ap / len(is_true_positive)


def _integrate_precision(
    cumulative_tp: np.ndarray, cumulative_detections: np.ndarray, num_objects: np.ndarray, recall_steps: int | None
) -> np.ndarray:
    """Return (R,): the area under the interpolated PR curve, from the (H, R) cumulative counts at H true positives."""
    envelope = np.maximum.accumulate((cumulative_tp / np.maximum(cumulative_detections, 1))[::-1])[::-1]
    recall = np.floor(cumulative_tp * recall_steps / num_objects) if recall_steps else cumulative_tp / num_objects
    area = np.einsum("hr,hr->r", envelope[1:], recall[1:] - recall[:-1]) + envelope[0] * recall[0]
    return (area + envelope[0]) / (recall_steps + 1) if recall_steps else area  # a recall grid includes 0
