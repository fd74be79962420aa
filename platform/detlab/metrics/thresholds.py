"""Per-class confidence thresholds that maximize F1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detlab.metrics.matching import MatchResult, find_operating_point, match_detections
from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import Category, GroundTruth


@dataclass(frozen=True)
class BestF1:
    """Metrics at IoU 0.5 of the detections with a score of at least `threshold`."""

    threshold: float
    f1: float
    precision: float
    recall: float


def find_best_thresholds(
    ground_truth: GroundTruth, predictions: Predictions, categories: Sequence[Category]
) -> dict[str, BestF1]:
    """Return the best-F1 threshold by class name. A class without a true positive has none, and is omitted."""
    matches, best_by_class = match_detections(ground_truth, predictions, "voc12"), {}
    for label in np.unique(matches.ranked.labels[matches.is_true_positive[0] & ~matches.is_ignored[0]]):
        rows = np.arange(*np.searchsorted(matches.ranked.labels, (label, label + 1)))
        class_matches = MatchResult(
            matches.ranked.take(rows), matches.is_true_positive[:, rows], matches.is_ignored[:, rows]
        )
        point = find_operating_point(ground_truth.take_boxes(ground_truth.labels == label), class_matches)
        f1 = 2 * point.precision * point.recall / (point.precision + point.recall)
        best_by_class[categories[label].name] = BestF1(point.threshold, f1, point.precision, point.recall)
    return best_by_class
