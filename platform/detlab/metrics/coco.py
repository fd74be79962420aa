"""COCO average precision (AP) and average recall (AR), computed by hotcoco."""

import hotcoco
import numpy as np

from detlab.metrics.geometry import find_overlapping_pairs, xyxy_to_xywh
from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import GroundTruth

COCO_MAX_DETECTIONS = 100  # per image and class
_AREA_RANGES = ("small", "medium", "large")
_MIN_IOU = 0.5


def compute_coco_metrics(
    ground_truth: GroundTruth, predictions: Predictions, num_classes: int, max_detections: int
) -> tuple[dict[str, float], dict[int, float]]:
    """Return the summary metrics and the AP by label. Area ranges and classes without objects are omitted.

    With a higher `max_detections` than COCO's, `ap_at_100` is the AP at COCO's limit.
    """
    limits = sorted({min(limit, max_detections) for limit in (1, 10, COCO_MAX_DETECTIONS, max_detections)})
    evaluation = hotcoco.COCOeval(*build_coco_datasets(ground_truth, predictions, num_classes), "bbox")
    evaluation.params.max_dets = limits
    evaluation.evaluate()
    evaluation.accumulate()
    tables = evaluation.eval
    assert tables is not None
    precision_by_limit = np.asarray(tables["precision"])  # IoU threshold, recall, class, area range, detection limit
    precision = precision_by_limit[..., -1]
    recall = np.asarray(tables["recall"])  # IoU threshold, class, area range, detection limit

    summary_tables = {
        "ap": precision[..., 0],
        "ap50": precision[0, ..., 0],
        "ap75": precision[5, ..., 0],
        **{f"ap_{size}": precision[..., index] for index, size in enumerate(_AREA_RANGES, 1)},
        **({"ap_at_100": precision_by_limit[..., 0, -2]} if max_detections > COCO_MAX_DETECTIONS else {}),
        **{f"ar{limit}": recall[..., 0, index] for index, limit in enumerate(limits)},
        **{f"ar_{size}": recall[..., index, -1] for index, size in enumerate(_AREA_RANGES, 1)},
    }
    class_tables = {label: precision[:, :, label, 0] for label in range(num_classes)}
    return _average_tables(summary_tables), _average_tables(class_tables)


def _average_tables(tables: dict) -> dict:
    """Return the mean of each table, skipping -1, which marks the cells without objects."""
    return {key: float(table[table >= 0].mean()) for key, table in tables.items() if (table >= 0).any()}


def rank_image_ids(ground_truth: GroundTruth) -> np.ndarray:
    """Return (N,): each image's index among the sorted ids, the order in which COCO breaks ties between scores."""
    keys = [(isinstance(id, str), id) for id in ground_truth.image_ids]  # integers before strings
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def build_coco_datasets(
    ground_truth: GroundTruth, predictions: Predictions, num_classes: int
) -> tuple[hotcoco.COCO, hotcoco.COCO]:
    """Return `ground_truth` and `predictions` as hotcoco datasets, with the labels as category ids."""
    ids = rank_image_ids(ground_truth)
    images = [
        {"id": id, "height": height, "width": width}
        for id, (height, width) in zip(ids.tolist(), ground_truth.sizes.tolist(), strict=True)
    ]
    categories = [{"id": label, "name": str(label)} for label in range(num_classes)]

    # COCO has no difficult flag, and `iscrowd` would ignore any detection inside the object. An object whose area is
    # in no range ignores only one matching detection, so it is repeated for each detection that could match it.
    num_objects, is_difficult = len(ground_truth.labels), ground_truth.difficult & ~ground_truth.crowd
    gt_index = find_overlapping_pairs(ground_truth, predictions, is_difficult, _MIN_IOU)[1]
    rows = np.repeat(np.arange(num_objects), np.bincount(gt_index, minlength=num_objects).clip(min=1))
    gt_dataset = hotcoco.COCO.from_arrays(
        images,
        categories,
        ids[ground_truth.image_index[rows]],
        ground_truth.labels[rows],
        xyxy_to_xywh(ground_truth.boxes[rows]),
        area=np.where(ground_truth.difficult, -1.0, ground_truth.area)[rows],
        iscrowd=ground_truth.crowd[rows],
    )
    columns = [ids[predictions.image_index], xyxy_to_xywh(predictions.boxes), predictions.scores, predictions.labels]
    return gt_dataset, gt_dataset.load_res(np.column_stack(columns))
