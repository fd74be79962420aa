import math

import pytest
import torch

from detlab_detectors.assignment import IGNORED, NEGATIVE, labels_of
from detlab_detectors.boxes import scale_boxes
from detlab_detectors.dense.foveabox import LEVEL_SIZES, FoveaBoxOutputs, encode_log_distances
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import one_hot
from detlab_detectors.networks.dense_head import STRIDES
from detlab_detectors.tensors import pick
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
    make_targets,
)
from tests.detectors.reference import Reference

PAPER, RELEASED = (get_recipe_settings("foveabox", recipe, width=32) for recipe in ("paper", "released"))
GRID = Grid(((16, 20), (8, 10), (4, 5), (2, 3), (1, 2)), STRIDES, torch.device("cpu"))


def make_ideal_outputs(detector, outputs, targets):
    matched_gt_index = detector.assign_targets(outputs.grid, targets)
    return outputs._replace(
        logits=torch.where(one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES), 10.0, -10.0),
        log_distances=encode_log_distances(pick(targets.boxes, matched_gt_index), outputs.grid),
    )


CASES = [
    DetectorCase("foveabox", make_ideal_outputs),
    DetectorCase("foveabox", make_ideal_outputs, PAPER, "paper"),
    DetectorCase(
        "foveabox", make_ideal_outputs, get_recipe_settings("foveabox", "align", width=32, tower_depth=1), "align"
    ),
]


def count_positives_by_level(detector, box):
    return [
        int((level == 0).sum()) for level in detector.assign_targets(GRID, make_targets(box))[0].split(GRID.level_sizes)
    ]


@pytest.mark.reference
def test_foveabox_matches_reference():
    reference = Reference("foveabox")
    detector, targets = build_small_detector("foveabox", **RELEASED), reference.targets
    logits, raw = reference.get_levels("cls"), reference.get_levels("reg")
    outputs = FoveaBoxOutputs(flatten_maps(logits, NUM_CLASSES), flatten_maps(raw, 4), Grid.of(logits, STRIDES))

    matched_gt_index = detector.assign_targets(outputs.grid, targets)
    log_distances = encode_log_distances(pick(targets.boxes, matched_gt_index), outputs.grid)
    reference.assert_close("label", labels_of(matched_gt_index, targets))
    reference.assert_close("reg_target", log_distances * (matched_gt_index >= 0)[..., None])

    terms = detector.losses(outputs, targets, make_noise(targets))
    reference.assert_loss("loss_cls", terms["class"].mean())
    reference.assert_loss("loss_box", terms["box"].mean())
    reference.assert_detections(detector.decode(outputs, reference.sizes - 1))  # the reference clips to size - 1


def test_assignment_selects_two_nearest_levels():
    detector = build_small_detector("foveabox", **RELEASED)
    assert LEVEL_SIZES[0] ** 2 == 1024
    assert [count > 0 for count in count_positives_by_level(detector, [16, 16, 64, 64])] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert [count > 0 for count in count_positives_by_level(detector, [0, 0, 100, 100])] == [
        False,
        True,
        True,
        False,
        False,
    ]


def test_assignment_64_pixel_box_gives_expected_fovea_and_targets():
    detector, box, cell = build_small_detector("foveabox", **RELEASED), torch.tensor([0.0, 0, 64, 64]), 3 * 20 + 4
    assert scale_boxes(box, detector.config.fovea).tolist() == pytest.approx([19.2, 19.2, 44.8, 44.8])
    assert count_positives_by_level(detector, box.tolist())[0] == 16
    assert GRID.points()[cell].tolist() == [36, 28]
    log_distances = encode_log_distances(box.expand(1, sum(GRID.level_sizes), 4), GRID)[0, cell]
    assert log_distances.tolist() == pytest.approx([0.81093, 0.55962, 0.55962, 0.81093], abs=1e-5)


def test_assignment_fovea_between_cells_needs_min_fovea():
    box = [9, 9, 24, 24]
    assert count_positives_by_level(build_small_detector("foveabox", **RELEASED), box) == [0, 0, 0, 0, 0]
    assert count_positives_by_level(build_small_detector("foveabox"), box) == [1, 0, 0, 0, 0]


def compute_reference_match(config, x, y, stride, boxes):
    foveas, in_ring = [], False
    for gt_index, (x1, y1, x2, y2) in enumerate(boxes):
        width, height = x2 - x1, y2 - y1
        ratio = math.sqrt(width * height) / (4 * stride * config.range_scale)
        if (ratio < 1 / config.eta and stride > 8) or (ratio > config.eta and stride < 128):
            continue
        fraction = max(abs(2 * x - x1 - x2) / width, abs(2 * y - y1 - y2) / height)
        if fraction <= config.fovea:
            foveas.append((width * height, gt_index))
        in_ring |= fraction <= config.fovea + config.ring
    return min(foveas)[1] if foveas else IGNORED if in_ring else NEGATIVE


def test_ring_matches_reference_loop_and_has_no_loss():
    detector, targets = build_small_detector("foveabox", **{**PAPER, "range_scale": 0.5}), make_random_targets([40])
    cells, boxes = (
        zip(GRID.points().tolist(), GRID.expand_per_level(STRIDES).tolist(), strict=True),
        targets.boxes[0].tolist(),
    )
    matched_gt_index = detector.assign_targets(GRID, targets)
    assert matched_gt_index[0].tolist() == [
        compute_reference_match(detector.config, x, y, stride, boxes) for (x, y), stride in cells
    ]

    outputs = make_ideal_outputs(detector, FoveaBoxOutputs(None, None, GRID), targets)
    assert (matched_gt_index == IGNORED).any()
    outputs.logits[matched_gt_index == IGNORED] = 10
    assert detector.losses(outputs, targets, make_noise(targets))["class"].total < 1e-5


def test_min_fovea_scales_with_level_stride():
    box = [6, 1, 96, 31]  # in range at strides 8 and 16; the latter's rows at 8 and 24 miss a fovea of height 12
    assert count_positives_by_level(build_small_detector("foveabox", min_fovea=0.0), box)[1] == 0
    assert count_positives_by_level(build_small_detector("foveabox"), box)[1] == 4
