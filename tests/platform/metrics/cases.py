"""Factories of ground truth and predictions for the metrics tests."""

import numpy as np

from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import Category, GroundTruth

CATEGORIES = [Category(name=name, id=id) for name, id in [("ant", 3), ("bee", 7), ("cat", 20), ("dog", 21)]]


def make_ground_truth(boxes, image=0, labels=0, crowd=False, difficult=False, area=None, image_ids=(1,)):
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    num_boxes = len(boxes)
    return GroundTruth(
        image_ids=list(image_ids),
        files=[f"{id}.jpg" for id in image_ids],
        sizes=np.full((len(image_ids), 2), 640),
        image_index=np.full(num_boxes, image),
        boxes=boxes,
        labels=np.full(num_boxes, labels, np.int32),
        crowd=np.full(num_boxes, crowd, bool),
        difficult=np.full(num_boxes, difficult, bool),
        area=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) if area is None else np.array(area),
        extremes=np.full((num_boxes, 4, 2), np.nan),
    )


def make_predictions(boxes, image=0, labels=0, scores=None):
    """Return predictions for `boxes`. By default, `scores` are descending."""
    num_boxes = len(boxes)
    scores = np.linspace(0.9, 0.1, num_boxes) if scores is None else np.array(scores)
    return Predictions(np.full(num_boxes, image), np.array(boxes, np.float64), scores, np.full(num_boxes, labels))


def make_random_case(seed, difficult_fraction=0.0, num_images=12, num_objects=90, num_detections=400):
    """Return ground truth and predictions with crowds, tied scores, shuffled ids, an empty image and an empty class."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 150, (num_objects, 2))
    sizes = (np.exp(rng.uniform(2, 5.5, (num_objects, 1))) * rng.uniform(0.7, 1.4, (num_objects, 2))).round()
    ground_truth = make_ground_truth(
        np.hstack([corners, corners + sizes]),
        image=np.sort(rng.integers(0, num_images - 1, num_objects)),
        labels=rng.integers(0, 3, num_objects),
        crowd=rng.random(num_objects) < 0.15,
        difficult=rng.random(num_objects) < difficult_fraction,
        area=sizes.prod(axis=1) * rng.uniform(0.4, 1, num_objects),
        image_ids=(rng.permutation(1000)[:num_images] + 1).tolist(),
    )
    gt_index, is_random = rng.integers(0, num_objects, num_detections), rng.random(num_detections) < 0.25
    offsets = rng.normal(0, 0.1, (num_detections, 4)) * np.tile(sizes[gt_index], 2)
    boxes = (ground_truth.boxes[gt_index] + offsets).round()
    return ground_truth, make_predictions(
        boxes,
        image=np.where(is_random, rng.integers(0, num_images, num_detections), ground_truth.image_index[gt_index]),
        labels=np.where(is_random, rng.integers(0, 4, num_detections), ground_truth.labels[gt_index]),
        scores=rng.random(num_detections).round(2),
    )
