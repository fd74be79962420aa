"""Box geometry for evaluation, in float64 and without torch."""

import numpy as np

from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import GroundTruth

_PAIR_CHUNK_SIZE = 2**18


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    converted = boxes.astype(np.float64)
    converted[:, 2:] -= converted[:, :2]
    return converted


def find_overlapping_pairs(
    ground_truth: GroundTruth, predictions: Predictions, gt_mask: np.ndarray, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection index, ground-truth index and overlap of each pair with overlap >= `iou_threshold`.

    A pair has one image and one class, and `gt_mask` (G,) selects the objects. Overlap is IoU, or for a crowd region
    the fraction of the detection inside it. Pairs are sorted by detection, then by object.
    """
    gt_keys, detection_keys = (
        instances.labels.astype(np.int64) * len(ground_truth) + instances.image_index
        for instances in (ground_truth, predictions)
    )
    gt_order = np.flatnonzero(gt_mask)
    gt_order = gt_order[np.argsort(gt_keys[gt_order], kind="stable")]
    group_starts = np.searchsorted(gt_keys[gt_order], detection_keys)
    group_sizes = np.searchsorted(gt_keys[gt_order], detection_keys, side="right") - group_starts
    chunk_starts = np.searchsorted(
        np.cumsum(group_sizes), np.arange(_PAIR_CHUNK_SIZE, group_sizes.sum(), _PAIR_CHUNK_SIZE)
    )

    chunks = []
    for rows in np.split(np.arange(len(predictions)), chunk_starts):
        repeats = group_sizes[rows]
        detection_index = np.repeat(rows, repeats)
        index_in_group = np.arange(len(detection_index)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        gt_index = gt_order[group_starts[detection_index] + index_in_group]
        boxes = predictions.boxes[detection_index].astype(np.float64)
        overlap = _compute_overlap(boxes, ground_truth.boxes[gt_index], ground_truth.crowd[gt_index])
        keep = overlap >= iou_threshold
        chunks.append((detection_index[keep], gt_index[keep], overlap[keep]))
    detection_index, gt_index, overlap = map(np.concatenate, zip(*chunks, strict=True))
    return detection_index, gt_index, overlap


def _compute_overlap(boxes: np.ndarray, gt_boxes: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    top_left, bottom_right = np.maximum(boxes[:, :2], gt_boxes[:, :2]), np.minimum(boxes[:, 2:], gt_boxes[:, 2:])
    intersection = _compute_area(top_left, bottom_right)
    gt_area = _compute_area(gt_boxes[:, :2], gt_boxes[:, 2:])
    union = _compute_area(boxes[:, :2], boxes[:, 2:]) + np.where(is_crowd, 0, gt_area - intersection)
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


def _compute_area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    width, height = np.maximum(bottom_right - top_left, 0).T
    return width * height
