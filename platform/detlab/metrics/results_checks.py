"""Checks that a results file uses the data's ids and COCO's box format.

Low accuracy alone is never an error. A file is rejected only if another interpretation fits the data far better.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from detlab.metrics.coco_results import ResultId
from detlab.metrics.geometry import find_overlapping_pairs, xyxy_to_xywh
from detlab.metrics.predictions import Predictions
from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Category, GroundTruth, SourceId

MAX_SAMPLE_SIZE = 2000  # detections with the highest scores
MIN_LOCALIZED_FRACTION = 0.2  # of the sample, for another interpretation of the boxes or image ids
MIN_CLASSIFIED_FRACTION = 0.6  # of the localized detections, for another interpretation of the category ids
MAX_NORMALIZED_VALUE = 1.5  # unclipped boxes exceed 1
_EXPECTED_FORMAT = "COCO results need [x, y, width, height] in pixels of the original image."


def check_box_format(ground_truth: GroundTruth, predictions: Predictions) -> None:
    """Raise DataError if the boxes are normalized, are corners or centers, or are not in the images."""
    sample = _select_sample(ground_truth, predictions)
    if not len(sample):
        return
    all_values, values = xyxy_to_xywh(predictions.boxes), xyxy_to_xywh(sample.boxes)
    sizes_wh = ground_truth.sizes[sample.image_index, ::-1]
    object_sides = ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2]
    if 0 < np.abs(all_values).max() <= MAX_NORMALIZED_VALUE < np.median(object_sides):
        raise DataError(f"its boxes are normalized to the range 0 to 1. {_EXPECTED_FORMAT}")

    are_corners_valid = (all_values[:, 2:] >= all_values[:, :2]).all()
    alternatives = {"corners, [x1, y1, x2, y2]": values} if are_corners_valid else {}
    alternatives["centers and sizes, [cx, cy, width, height]"] = sample.boxes - np.tile(values[:, 2:] / 2, 2)
    for name, boxes in alternatives.items():
        if evidence := _compare_localization(ground_truth, sample, replace(sample, boxes=boxes)):
            raise DataError(f"its boxes are {name}: {evidence}. {_EXPECTED_FORMAT}")

    centers = (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2
    is_outside = ((centers > sizes_wh) & (sizes_wh > 0)).any(axis=1)
    fits_as_corners = are_corners_valid and (values[:, 2:] <= sizes_wh + 1).all()
    exceeds_image = (sample.boxes[:, 2:] > 1.1 * sizes_wh).any(axis=1)
    if fits_as_corners and exceeds_image.mean() > 0.5:
        raise DataError(f"its boxes exceed their images, and fit as corners, [x1, y1, x2, y2]. {_EXPECTED_FORMAT}")
    if is_outside.sum() > max(1, len(sample) / 2):
        raise DataError(
            f"{is_outside.sum():,} of its {len(sample):,} most confident boxes are outside their images. "
            f"{_EXPECTED_FORMAT}"
        )


def check_image_ids(ground_truth: GroundTruth, predictions: Predictions, predictions_by_stem: Predictions) -> None:
    """Raise DataError if the image ids, though valid, are the stems of other images' file names."""
    samples = (_select_sample(ground_truth, candidate) for candidate in (predictions, predictions_by_stem))
    if evidence := _compare_localization(ground_truth, *samples):
        raise DataError(
            f"its image ids are file stems, not the data's image ids: {evidence}. Add each entry's file_name."
        )


def check_category_ids(ground_truth: GroundTruth, predictions: Predictions, categories: Sequence[Category]) -> None:
    """Raise DataError if the detections consistently lie on objects of other classes."""
    sample = _select_sample(ground_truth, predictions)
    detection_index, gt_index = _find_localized_pairs(ground_truth, sample)
    labels, gt_labels = sample.labels[detection_index], ground_truth.labels[gt_index]
    localized_count = len(np.unique(detection_index))
    correct_count = len(np.unique(detection_index[labels == gt_labels]))
    if 2 * correct_count >= localized_count:
        return
    pairs, counts = np.unique(np.column_stack([labels, gt_labels]), axis=0, return_counts=True)
    gt_label_by_label: dict[int, int] = {}  # one-to-one, by descending count
    for label, gt_label in pairs[np.argsort(-counts, kind="stable")].tolist():
        if label not in gt_label_by_label and gt_label not in gt_label_by_label.values():
            gt_label_by_label[label] = gt_label
    is_remapped = np.array([gt_label_by_label.get(label, -1) for label in labels.tolist()]) == gt_labels
    remapped_count = len(np.unique(detection_index[is_remapped]))
    ids, known_ids = [categories[label].id for label in np.unique(predictions.labels)], [c.id for c in categories]
    offset_hint = next(
        (
            hint
            for hint, label_by_id in _iter_id_offsets(ids, known_ids)
            if all(label_by_id[known_ids[label]] == gt_label for label, gt_label in gt_label_by_label.items())
        ),
        None,
    )
    # A detector that confuses one class with another is only inaccurate, unless an offset explains it.
    if (offset_hint or len(gt_label_by_label) > 1) and _is_decisive(
        remapped_count, correct_count, localized_count, MIN_CLASSIFIED_FRACTION
    ):
        examples = (
            f"{categories[label].id!r} ({categories[label].name}) is on {categories[gt_label].name}"
            for label, gt_label in gt_label_by_label.items()
            if label != gt_label
        )
        raise DataError(
            f"its category ids contradict the data: only {correct_count:,} of {localized_count:,} detections on an "
            f"object have its class, and category_id {format_names(examples, 3)}. "
            f"{offset_hint or 'Use the ids of the data, or add the category_name of each entry.'}"
        )


def describe_id_offset(ids: Sequence[ResultId], known_ids: Sequence[SourceId]) -> str | None:
    """Return the likely cause if all of `ids` would be valid under another numbering of the classes."""
    return next((hint for hint, _ in _iter_id_offsets(ids, known_ids)), None)


def _iter_id_offsets(
    ids: Sequence[ResultId], known_ids: Sequence[SourceId]
) -> Iterator[tuple[str, dict[ResultId, int]]]:
    """Yield a hint and the label of each id, for each common renumbering of `known_ids` that contains `ids`."""
    integer_ids = [id for id in known_ids if isinstance(id, int)]
    if len(integer_ids) < len(known_ids):
        return
    values, ranks = np.array(integer_ids), np.argsort(np.argsort(integer_ids))
    numberings = {
        "offset by 1 (1-based, as Ultralytics writes them). Subtract 1 from each category_id": values + 1,
        "offset by -1 (0-based). Add 1 to each category_id": values - 1,
        "0-based class indices. Replace them with the data's ids": ranks,
        "1-based class indices. Replace them with the data's ids": ranks + 1,
    }
    for description, numbering in numberings.items():
        label_by_id: dict[ResultId, int] = {id: label for label, id in enumerate(numbering.tolist())}
        if label_by_id.keys() >= set(ids):
            yield f"The ids appear to be {description}, or add each entry's category_name.", label_by_id


def _select_sample(ground_truth: GroundTruth, predictions: Predictions) -> Predictions:
    """Return the most confident detections, at most as many as there are objects."""
    size = min(MAX_SAMPLE_SIZE, len(predictions), int(ground_truth.is_evaluated.sum()))
    return predictions.take(np.argpartition(-predictions.scores, size - 1)[:size] if size else np.arange(0))


def _find_localized_pairs(ground_truth: GroundTruth, sample: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the detection and object indices of the pairs with an IoU of at least 0.5, whatever their classes."""
    detection_index, gt_index, _ = find_overlapping_pairs(
        replace(ground_truth, labels=np.zeros_like(ground_truth.labels)),
        replace(sample, labels=np.zeros_like(sample.labels)),
        ground_truth.is_evaluated,
        0.5,
    )
    return detection_index, gt_index


def _compare_localization(ground_truth: GroundTruth, sample: Predictions, alternative: Predictions) -> str | None:
    """Return the evidence if `alternative`, another interpretation of `sample`, localizes far more objects."""
    count, alternative_count = (
        len(np.unique(_find_localized_pairs(ground_truth, candidate)[0])) for candidate in (sample, alternative)
    )
    if not _is_decisive(alternative_count, count, len(sample), MIN_LOCALIZED_FRACTION):
        return None
    return (
        f"read that way, {alternative_count:,} of its {len(sample):,} most confident detections match an object, "
        f"instead of {count:,}"
    )


def _is_decisive(alternative_count: int, count: int, total_count: int, min_fraction: float) -> bool:
    """Return whether `alternative_count` is unanimous, or over twice `count` and 3 standard deviations above it."""
    if count == 0 and alternative_count == total_count >= 2:
        return True
    is_significant = alternative_count - count >= 3 * math.sqrt(alternative_count + count)
    return is_significant and alternative_count > max(2 * count, min_fraction * total_count)
