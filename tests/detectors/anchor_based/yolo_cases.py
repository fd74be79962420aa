"""Helpers for the YOLO tests, including a reference loop for assignment and loss."""

import math

import torch

from detlab_detectors.anchor_based.yolo import YoloOutputs
from detlab_detectors.catalogue import get_detector_class
from detlab_detectors.contract import Setup
from detlab_detectors.grid import Grid
from detlab_detectors.losses import one_hot
from tests.detectors.cases import NUM_CLASSES, get_recipe_settings, make_noise, make_random_targets
from tests.detectors.reference_boxes import compute_reference_iou


def make_ideal_outputs(detector, outputs, targets):
    locations = detector.find_responsible_anchors(outputs.grid, targets.boxes)
    offsets, log_scales = detector.encode_boxes(outputs.grid, locations, targets.boxes)
    class_logits = torch.where(one_hot(targets.labels, NUM_CLASSES), 10.0, -10.0)
    raw = torch.full_like(outputs.raw, -10)
    raw[0, locations[0]] = torch.cat(
        [offsets.logit(1e-6), log_scales, torch.full_like(class_logits[..., :1], 10), class_logits], -1
    )[0]
    return outputs._replace(raw=raw)


def assert_loss_matches_reference_loop(detector, strides, compute_reference_terms):
    """Compare `detector.losses` with a loop over predictions.

    `compute_reference_terms(raw, target)` returns one prediction's terms. `target` is a dict, None for a negative, or
    "ignored".
    """
    height, width = 96, 128
    targets = make_random_targets([0, 5, 40], (height, width), min_size=8)
    anchors_per_cell = len(detector.config.anchors) // len(strides)
    locations = [
        (level * anchors_per_cell + anchor, stride, row, column)
        for level, stride in enumerate(strides)
        for row in range(height // stride)
        for column in range(width // stride)
        for anchor in range(anchors_per_cell)
    ]
    raw = torch.randn(3, len(locations), 5 + NUM_CLASSES, generator=torch.Generator().manual_seed(0)) / 2
    expected, num_ignored, num_assigned = {}, 0, 0
    for image in range(3):
        objects = list(zip(*(tensor[image][targets.valid[image]].tolist() for tensor in targets[:2]), strict=True))
        assigned = {}
        for box, label in sorted(objects, key=lambda pair: (pair[0][2] - pair[0][0]) * (pair[0][3] - pair[0][1])):
            x, y, w, h = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]
            shape_ious = [compute_reference_iou((0, 0, w, h), (0, 0, *shape)) for shape in detector.config.anchors]
            best_anchor = shape_ious.index(max(shape_ious))
            stride, (wa, ha) = strides[best_anchor // anchors_per_cell], detector.config.anchors[best_anchor]
            encoded = (x / stride % 1, y / stride % 1, math.log(w / wa), math.log(h / ha))
            box_target = {"box": box, "label": label, "encoded": encoded, "box_weight": 2 - w * h / (width * height)}
            assigned.setdefault((best_anchor, stride, y // stride, x // stride), box_target)
        num_assigned += len(assigned)
        for location, prediction in zip(locations, raw[image].tolist(), strict=True):
            anchor, stride, row, column = location
            x, y = (column + sigmoid(prediction[0])) * stride, (row + sigmoid(prediction[1])) * stride
            w, h = (
                side * math.exp(t) for side, t in zip(detector.config.anchors[anchor], prediction[2:4], strict=True)
            )
            box, target = (x - w / 2, y - h / 2, x + w / 2, y + h / 2), assigned.get(location)
            if target:
                target["iou"] = compute_reference_iou(box, target["box"])
            elif any(compute_reference_iou(box, gt_box) > detector.config.ignore_iou for gt_box, _ in objects):
                target, num_ignored = "ignored", num_ignored + 1
            for name, loss in compute_reference_terms(prediction, target).items():
                expected[name] = expected.get(name, 0) + loss / 3
    assert num_ignored > 0
    assert num_assigned < targets.valid.sum()  # some boxes compete for one prediction

    grid = Grid(tuple((height // stride, width // stride) for stride in strides), strides, torch.device("cpu"))
    terms = detector.losses(YoloOutputs(raw, grid), targets, make_noise(targets))
    weighted = {name: (detector.get_loss_weight(name) * term.mean()).item() for name, term in terms.items()}
    torch.testing.assert_close(weighted, expected, rtol=1e-4, atol=0)


def build_paper_detector(name, recipe="paper", **overrides):
    """Return the detector of `recipe` for 80 classes. Its layers are on the meta device."""
    detector_class = get_detector_class(name)
    setup = Setup(num_classes=80, backbone=detector_class.recipes[recipe]["backbone"], pretrained=False)
    config = detector_class.Config(**get_recipe_settings(name, recipe, **overrides))
    config = detector_class.fit(config, setup, torch.zeros(0, 2))
    with torch.device("meta"):
        return detector_class(config, setup).to("meta")


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def compute_reference_bce(logit, target):
    return -target * math.log(sigmoid(logit)) - (1 - target) * math.log(1 - sigmoid(logit))


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))
