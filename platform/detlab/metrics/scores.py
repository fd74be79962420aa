"""AP and AR of a split under the COCO or VOC protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from detlab.metrics.coco import COCO_MAX_DETECTIONS, compute_coco_metrics
from detlab.metrics.detection_limits import count_detections_per_class, describe_limited_images
from detlab.metrics.predictions import Predictions
from detlab.metrics.voc import compute_voc_ap
from detlab_pipelines.ground_truth import Category, GroundTruth

Metric = Literal["coco", "voc07", "voc12"]
PRIMARY_METRIC: dict[Metric, str] = {"coco": "ap", "voc07": "ap50", "voc12": "ap50"}


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation. A metric or a class without ground-truth objects is omitted."""

    metrics: dict[str, float]
    per_class: dict[str, float]  # the primary AP, by class name
    notes: list[str]  # caveats about the metrics


def compute_scores(
    ground_truth: GroundTruth,
    predictions: Predictions,
    categories: Sequence[Category],
    metric: Metric,
    max_detections: int | None = None,
) -> Scores:
    """Evaluate `predictions` against `ground_truth` under `metric`.

    Crowd regions and difficult objects cause neither false negatives nor false positives. COCO evaluates the top
    `max_detections` per class and image, or all if it is None. VOC has no limit.
    """
    if not ground_truth.is_evaluated.any():
        return Scores({}, {}, ["The split has no ground-truth objects to evaluate, so no metrics are computed."])

    notes = []
    if not (is_finite := predictions.is_finite()).all():
        notes.append(
            f"{(~is_finite).sum():,} of {len(is_finite):,} detections contain NaN or infinity and were excluded."
        )
        predictions = predictions.take(is_finite)
    if max_detections is not None:
        notes += describe_limited_images(ground_truth, predictions, max_detections)

    if metric == "coco":
        counts = count_detections_per_class(predictions, len(ground_truth))
        limit = max_detections or int(counts.max(initial=COCO_MAX_DETECTIONS))
        if excluded_count := (counts - limit).clip(min=0).sum():
            notes.append(f"{excluded_count:,} detections exceed max_detections={limit:,} and were excluded.")
        metrics, ap_by_label = compute_coco_metrics(ground_truth, predictions, len(categories), limit)
    else:
        ap_by_label = compute_voc_ap(ground_truth, predictions, eleven_point=metric == "voc07")
        metrics = {"ap50": fmean(ap_by_label.values())}
    return Scores(metrics, {categories[label].name: ap for label, ap in ap_by_label.items()}, notes)
