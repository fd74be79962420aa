"""Matching of detections to the ground truth: each is a true positive (TP), a false positive (FP) or ignored."""

from dataclasses import dataclass

import numpy as np

from detlab.metrics.coco import rank_image_ids
from detlab.metrics.geometry import find_overlapping_pairs
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import Metric
from detlab.metrics.voc import match_voc_detections
from detlab_pipelines.ground_truth import GroundTruth

COCO_IOUS = np.linspace(0.5, 0.95, 10)


@dataclass(frozen=True)
class MatchResult:
    """The matches of D detections at the metric's T IoU thresholds, of which the first is 0.5."""

    ranked: Predictions  # sorted by label, then by descending score
    is_true_positive: np.ndarray  # (T, D)
    is_ignored: np.ndarray  # (T, D)


@dataclass(frozen=True)
class OperatingPoint:
    """Metrics at IoU 0.5 and the score threshold, common to all classes, that maximizes F1."""

    threshold: float
    precision: float
    recall: float
    false_per_image: float  # FP per image


def match_detections(ground_truth: GroundTruth, predictions: Predictions, metric: Metric) -> MatchResult:
    """Match `predictions` by the rules of `metric`, including its tie-breaking. No detection limit is applied."""
    predictions = predictions.take(predictions.is_finite())
    image_index = predictions.image_index
    image_order = rank_image_ids(ground_truth)[image_index] if metric == "coco" else image_index
    ranked = predictions.take(np.lexsort((image_order, -predictions.scores, predictions.labels)))
    if metric == "coco":
        is_matched, is_ignored = _match_coco_detections(ground_truth, ranked)
    else:
        is_matched, is_ignored = match_voc_detections(ground_truth, ranked, 0.5)
    return MatchResult(ranked, np.atleast_2d(is_matched & ~is_ignored), np.atleast_2d(is_ignored))


def find_operating_point(ground_truth: GroundTruth, matches: MatchResult) -> OperatingPoint:
    """Return the best-F1 point. Detectors calibrate their scores differently, so a fixed threshold would be unfair."""
    keep = ~matches.is_ignored[0]
    order = np.argsort(-matches.ranked.scores[keep], kind="stable")
    scores = matches.ranked.scores[keep][order]
    cumulative_tp = matches.is_true_positive[0][keep][order].cumsum()
    if not cumulative_tp.any():
        return OperatingPoint(1.0, 0.0, 0.0, 0.0)
    num_objects = int(ground_truth.is_evaluated.sum())
    cutoffs = np.flatnonzero(np.diff(scores, append=-np.inf))  # never between equal scores
    f1 = 2 * cumulative_tp[cutoffs] / (cutoffs + 1 + num_objects)
    best_cutoff = cutoffs[f1.argmax()]
    num_tp, num_detections = int(cumulative_tp[best_cutoff]), int(best_cutoff + 1)
    return OperatingPoint(
        threshold=float(scores[best_cutoff]),
        precision=num_tp / num_detections,
        recall=num_tp / num_objects,
        false_per_image=(num_detections - num_tp) / len(ground_truth),
    )


def _match_coco_detections(ground_truth: GroundTruth, ranked: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the (T, D) masks of matched and of ignored detections.

    Matching is greedy: in order of score, each detection matches the unmatched object with the highest IoU. It is
    vectorized over images and classes.
    """
    detection_index, gt_index, overlap = find_overlapping_pairs(
        ground_truth, ranked, ground_truth.is_evaluated, COCO_IOUS[0]
    )
    group = ranked.labels[detection_index].astype(np.int64) * len(ground_truth) + ranked.image_index[detection_index]
    order = np.lexsort((-gt_index, -overlap, detection_index, group))
    index_in_group = np.arange(len(order)) - np.searchsorted(group[order], group[order])

    is_matched = np.zeros((len(COCO_IOUS), len(ranked)), bool)
    is_gt_matched = np.zeros((len(COCO_IOUS), len(ground_truth.labels)), bool)
    for pairs in np.split(order[np.argsort(index_in_group, kind="stable")], np.bincount(index_in_group).cumsum()[:-1]):
        is_available = ~is_matched[:, detection_index[pairs]] & ~is_gt_matched[:, gt_index[pairs]]
        is_new_match = (overlap[pairs] >= COCO_IOUS[:, None]) & is_available
        is_matched[:, detection_index[pairs]] |= is_new_match
        is_gt_matched[:, gt_index[pairs]] |= is_new_match

    ignored_index, _, overlap = find_overlapping_pairs(ground_truth, ranked, ~ground_truth.is_evaluated, COCO_IOUS[0])
    ignore_overlap = np.zeros(len(ranked))
    np.maximum.at(ignore_overlap, ignored_index, overlap)
    return is_matched, ~is_matched & (ignore_overlap >= COCO_IOUS[:, None])
