"""Error analysis at IoU 0.5: precision-recall curves, TIDE error types and the confusion matrix."""

from dataclasses import dataclass

import hotcoco
import numpy as np

from detlab.metrics.coco import build_coco_datasets
from detlab.metrics.geometry import find_overlapping_pairs
from detlab.metrics.matching import MatchResult
from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import GroundTruth

RECALL_GRID = np.linspace(0, 1, 101)
ERROR_TYPES = {
    "Cls": "classification",
    "Loc": "localization",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


@dataclass(frozen=True)
class ErrorAnalysis:
    precision: dict[int, np.ndarray]  # by label, interpolated at `RECALL_GRID`
    delta_ap: dict[str, float]  # TIDE's dAP by error type: the AP50 gained by fixing only that type
    # The remaining fields count only the detections at or above the score threshold.
    confusion: np.ndarray  # (C + 1, C + 1) ground-truth class by predicted class; the last index is background
    true_positives: Predictions
    false_positives: Predictions
    is_false_negative: np.ndarray  # (G,)


def analyze_errors(
    ground_truth: GroundTruth, matches: MatchResult, num_classes: int, score_threshold: float
) -> ErrorAnalysis:
    """Analyze `matches`, excluding crowd regions, difficult objects and the detections ignored because of them."""
    keep = ~matches.is_ignored[0]
    ranked, is_true_positive = matches.ranked.take(keep), matches.is_true_positive[0, keep]
    evaluated = ground_truth.take_boxes(ground_truth.is_evaluated)
    evaluation = hotcoco.COCOeval(*build_coco_datasets(evaluated, ranked, num_classes), "bbox")
    evaluation.params.max_dets = [int(np.bincount(ranked.image_index).max(initial=1))]
    evaluation.evaluate()
    delta_ap = evaluation.tide_errors()["delta_ap"]

    passes_threshold = ranked.scores >= score_threshold
    true_positives = ranked.take(passes_threshold & is_true_positive)
    return ErrorAnalysis(
        precision={
            int(label): _interpolate_precision(is_true_positive[ranked.labels == label], int(num_objects))
            for label, num_objects in zip(*np.unique(evaluated.labels, return_counts=True), strict=True)
        },
        delta_ap={name: delta_ap[key] for key, name in ERROR_TYPES.items()},
        confusion=np.asarray(evaluation.confusion_matrix(min_score=score_threshold)["matrix"], np.int64),
        true_positives=true_positives,
        false_positives=ranked.take(passes_threshold & ~is_true_positive),
        is_false_negative=ground_truth.is_evaluated & ~_mark_matched_objects(ground_truth, true_positives),
    )


def _interpolate_precision(is_true_positive: np.ndarray, num_objects: int) -> np.ndarray:
    cumulative_tp = is_true_positive.cumsum()
    envelope = np.maximum.accumulate((cumulative_tp / np.arange(1, len(is_true_positive) + 1))[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(cumulative_tp / num_objects, RECALL_GRID)]


def _mark_matched_objects(ground_truth: GroundTruth, true_positives: Predictions) -> np.ndarray:
    """Return a (G,) mask. Each of `true_positives` in turn matches the unmatched object with the highest IoU."""
    detection_index, gt_index, overlap = find_overlapping_pairs(
        ground_truth, true_positives, ground_truth.is_evaluated, 0.5
    )
    is_matched, last_detection = np.zeros(len(ground_truth.labels), bool), -1
    for pair in np.lexsort((-gt_index, -overlap, detection_index)).tolist():
        if detection_index[pair] != last_detection and not is_matched[gt_index[pair]]:
            is_matched[gt_index[pair]], last_detection = True, detection_index[pair]
    return is_matched
