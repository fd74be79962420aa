import math
from itertools import product

import pytest
import torch

from detlab_detectors.anchor_based.yolo import STRIDES, YoloOutputs
from detlab_detectors.anchor_based.yolov4 import YoloV4
from detlab_detectors.grid import Grid
from tests.detectors.anchor_based import yolo_cases
from tests.detectors.anchor_based.yolo_cases import (
    build_paper_detector,
    compute_reference_bce,
    count_parameters,
    sigmoid,
)
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    make_noise,
    make_random_targets,
    make_targets,
)
from tests.detectors.reference_boxes import compute_reference_ciou, compute_reference_iou

CENTER_RANGES = {8: 1.2, 16: 1.1, 32: 1.05}


def make_ideal_outputs(detector, outputs, targets):
    raw = yolo_cases.make_ideal_outputs(detector, outputs, targets).raw
    ranges = torch.tensor(
        [CENTER_RANGES[stride] for stride in detector.generate_anchors(outputs.grid)[1][:, 0].tolist()]
    )
    raw[..., :2] = ((raw[..., :2].sigmoid() - 0.5) / ranges[:, None] + 0.5).logit()
    return outputs._replace(raw=raw)


CASES = [DetectorCase("yolov4", make_ideal_outputs, {"neck_depth": 0})]


def make_grid(height, width):
    return Grid(tuple((height // stride, width // stride) for stride in STRIDES), STRIDES, torch.device("cpu"))


def assign_reference_objects(objects, anchors):
    """Return the (box, label) of each positive (anchor, row, column), and the number of contested matches."""
    assigned, num_matches = {}, 0
    for box, label in sorted(objects, key=lambda pair: (pair[0][2] - pair[0][0]) * (pair[0][3] - pair[0][1])):
        x, y, w, h = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]
        shape_ious = [compute_reference_iou((0, 0, w, h), (0, 0, *shape)) for shape in anchors]
        for anchor, iou in enumerate(shape_ious):
            if iou == max(shape_ious) or iou > 0.213:
                stride, num_matches = STRIDES[anchor // 3], num_matches + 1
                assigned.setdefault((anchor, y // stride, x // stride), (box, label))
    return assigned, num_matches - len(assigned)


def decode_reference_box(raw, anchor_shape, stride, row, column):
    scale = CENTER_RANGES[stride]
    x, y = ((cell + scale * sigmoid(t) - (scale - 1) / 2) * stride for cell, t in ((column, raw[0]), (row, raw[1])))
    w, h = anchor_shape[0] * math.exp(raw[2]), anchor_shape[1] * math.exp(raw[3])
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2


def test_losses_match_reference_loop():
    detector, grid = build_small_detector("yolov4", neck_depth=0, ignore_iou=0.5), make_grid(96, 128)
    anchors, targets = detector.config.anchors, make_random_targets([0, 5, 40], (96, 128))
    locations = [
        (3 * level + anchor, row, column)
        for level, (height, width) in enumerate(grid.shapes)
        for row, column, anchor in product(range(height), range(width), range(3))
    ]
    raw = torch.randn(3, len(locations), 5 + NUM_CLASSES, generator=torch.Generator().manual_seed(0)) / 2
    raw[..., 5:] -= 1.3  # so that some predictions have a class above 0.25, and some have none
    expected = dict.fromkeys(("box", "object", "background", "class"), 0.0)
    num_contested, overlapping_has_class = 0, set()
    for image in range(3):
        objects = list(zip(*(tensor[image][targets.valid[image]].tolist() for tensor in targets[:2]), strict=True))
        assigned, num_image_contested = assign_reference_objects(objects, anchors)
        num_contested += num_image_contested
        for (anchor, row, column), logits in zip(locations, raw[image].tolist(), strict=True):
            box = decode_reference_box(logits, anchors[anchor], STRIDES[anchor // 3], row, column)
            if (anchor, row, column) in assigned:
                gt_box, label = assigned[anchor, row, column]
                expected["box"] += 1 - compute_reference_ciou(box, gt_box)
                expected["object"] += compute_reference_bce(logits[4], 1)
                expected["class"] += sum(compute_reference_bce(z, index == label) for index, z in enumerate(logits[5:]))
                continue
            has_class = sigmoid(max(logits[5:])) > 0.25
            if is_overlapping := any(compute_reference_iou(box, gt_box) > 0.5 for gt_box, _ in objects):
                overlapping_has_class.add(has_class)
            if not (is_overlapping and has_class):
                expected["background"] += compute_reference_bce(logits[4], 0)
    assert num_contested > 0
    assert overlapping_has_class == {False, True}

    terms = detector.losses(YoloOutputs(raw, grid), targets, make_noise(targets))
    weighted = {name: 3 * (detector.get_loss_weight(name) * term.mean()).item() for name, term in terms.items()}
    assert weighted == pytest.approx(expected, rel=1e-5)


def test_match_anchors_takes_shapes_above_threshold_or_the_best():
    detector, grid = build_small_detector("yolov4", neck_depth=0), make_grid(128, 160)
    targets = make_targets([[79, 40, 119, 100], [10, 10, 12, 12]])
    expected_iou = [0.08, 0.285, 0.4667, 0.7347, 0.5023, 0.2283, 0.1536, 0.0514, 0.013]
    assert detector.find_center_anchors(grid, targets.boxes)[1][0, 0].tolist() == pytest.approx(expected_iou, abs=1e-4)
    is_match = detector.match_anchors(grid, targets).valid.view(2, 9)
    assert is_match.nonzero().tolist() == [[0, 1], [0, 2], [0, 3], [0, 4], [0, 5], [1, 0]]


def test_paper_recipe_has_published_size_and_warps():
    detector = build_paper_detector("yolov4")
    assert (count_parameters(detector.backbone), count_parameters(detector)) == (26_617_184, 64_363_101)
    assert detector(torch.empty(1, 3, 608, 608, device="meta")).raw.shape == (1, 22743, 85)
    assert YoloV4.needs(detector.config, "yolov4").resize == "warp"
