"""PASCAL VOC average precision."""

import numpy as np

from detlab.metrics.geometry import find_overlapping_pairs
from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import GroundTruth


def compute_voc_ap(
    ground_truth: GroundTruth, predictions: Predictions, eleven_point: bool, iou_threshold: float = 0.5
) -> dict[int, float]:
    """Return AP by label, for the classes with evaluated objects: 11-point (VOC 2007) or all-point (VOC 2012)."""
    ranked = predictions.take(np.lexsort((predictions.image_index, -predictions.scores, predictions.labels)))
    is_matched, is_ignored = match_voc_detections(ground_truth, ranked, iou_threshold)
    is_matched, labels = is_matched[~is_ignored], ranked.labels[~is_ignored]
    classes, counts = np.unique(ground_truth.labels[ground_truth.is_evaluated], return_counts=True)
    starts, ends = np.searchsorted(labels, classes), np.searchsorted(labels, classes, side="right")
    return {
        int(label): _compute_average_precision(is_matched[start:end], int(count), eleven_point)
        for label, count, start, end in zip(classes, counts, starts, ends, strict=True)
    }


def match_voc_detections(
    ground_truth: GroundTruth, ranked: Predictions, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (D,) masks of matched and of ignored detections. `ranked` is sorted by descending score per class.

    Each detection is assigned to the object with the highest IoU, and the first detection assigned to an object
    matches it. Unlike in COCO, the others do not fall back to another object.
    """
    detection_index, gt_index, overlap = find_overlapping_pairs(
        ground_truth, ranked, ~ground_truth.crowd, iou_threshold
    )
    by_overlap = np.argsort(-overlap, kind="stable")
    assigned, best_pair = np.unique(detection_index[by_overlap], return_index=True)
    assigned_gt_index = gt_index[by_overlap[best_pair]]

    is_matched, is_ignored = np.zeros((2, len(ranked)), bool)
    is_matched[assigned[np.unique(assigned_gt_index, return_index=True)[1]]] = True
    in_crowd = find_overlapping_pairs(ground_truth, ranked, ground_truth.crowd, iou_threshold)[0]
    is_ignored[in_crowd] = ~is_matched[in_crowd]
    is_ignored[assigned[ground_truth.difficult[assigned_gt_index]]] = True
    return is_matched, is_ignored


def _compute_average_precision(is_matched: np.ndarray, num_objects: int, eleven_point: bool) -> float:
    ranks = np.flatnonzero(is_matched) + 1
    cumulative_tp = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate((cumulative_tp / ranks)[::-1])[::-1]  # interpolated precision
    if not eleven_point:
        return float(envelope.sum() / num_objects)
    # Compared in floating point, as in published results: a recall of 3/5 is slightly less than 6 x 0.1.
    grid_index = np.searchsorted(cumulative_tp / num_objects, np.linspace(0, 1, 11))
    return float(np.append(envelope, 0)[grid_index].mean())
