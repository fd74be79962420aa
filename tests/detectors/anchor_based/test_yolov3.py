import math

import pytest
import torch

from detlab_detectors.anchor_based import yolo
from detlab_detectors.anchor_based.yolo import YoloAssignment, YoloOutputs
from detlab_detectors.anchor_based.yolov3 import STRIDES, YoloV3
from detlab_detectors.assignment import NEGATIVE
from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.tensors import Targets, pick
from tests.detectors.anchor_based.yolo_cases import (
    assert_loss_matches_reference_loop,
    compute_reference_bce,
    make_ideal_outputs,
)
from tests.detectors.cases import NUM_CLASSES, DetectorCase, build_small_detector
from tests.detectors.reference import Reference

CASES = [
    DetectorCase("yolov3", make_ideal_outputs),
    DetectorCase("yolov3", make_ideal_outputs, {"anchor_count": 3, "norm": "batch"}, "three-anchors"),
]


def load_reference_outputs(reference):
    """Return the outputs, and each stored location's index in them: the file starts at the coarsest level."""
    maps = reference.get_levels("pred")[::-1]
    outputs = YoloOutputs(flatten_maps(maps, 5 + NUM_CLASSES), Grid.of(maps, STRIDES))
    levels = torch.arange(outputs.raw.shape[1]).split([3 * size for size in outputs.grid.level_sizes])
    return outputs, torch.cat(levels[::-1])


@pytest.mark.reference
def test_targets_and_losses_match_reference(monkeypatch):
    reference, detector = Reference("yolov3"), build_small_detector("yolov3", anchor_source="paper")
    outputs, stored_order = load_reference_outputs(reference)
    reference.assert_close("anchors", detector.generate_anchors(outputs.grid)[0][stored_order])

    # The stored match gives an object several positives, so each location gets a separate target box.
    matched_gt_index = reference["match"]
    targets = Targets(*(pick(tensor, matched_gt_index) for tensor in reference.targets[:-1]), torch.zeros(3, 0, 4))
    assignment = YoloAssignment(
        stored_order.expand(3, -1), matched_gt_index >= 0, (matched_gt_index == NEGATIVE)[:, stored_order.argsort()]
    )
    encoded = torch.cat(detector.encode_boxes(outputs.grid, assignment.locations, targets.boxes), dim=-1)
    reference.assert_close("reg_target", encoded * assignment.is_assigned[..., None])

    monkeypatch.setattr(detector, "compute_box_weights", lambda grid, boxes: 2)  # as in the reference
    sums = detector.sum_losses(outputs, targets, assignment)
    assert sums["box"].item() == pytest.approx((reference["loss_xy"] + reference["loss_wh"] / 2).item(), rel=1e-4)
    reference.assert_loss("loss_obj", sums["object"] + sums["background"])
    reference.assert_loss("loss_cls", sums["class"])


@pytest.mark.reference
def test_detections_match_reference(monkeypatch):
    reference, detector = (
        Reference("yolov3"),
        build_small_detector("yolov3", anchor_source="paper", score_threshold=0.0),
    )
    outputs = load_reference_outputs(reference)[0]
    # The stored detections are not clipped, and their candidates were chosen by class probability alone.
    monkeypatch.setattr(yolo, "within_image", lambda detections, sizes: detections)
    probabilities = outputs.raw[..., 5:].sigmoid() * (outputs.raw[..., 4:5].sigmoid() >= 0.005)
    is_candidate = (probabilities > 0.05) & (
        probabilities >= probabilities.flatten(1).topk(1000).values[:, -1, None, None]
    )
    outputs.raw[..., 5:][~is_candidate] = -torch.inf
    reference.assert_detections(detector.decode(outputs, reference.sizes))


def compute_reference_terms(raw, target):
    if not isinstance(target, dict):
        return {"background": 0 if target == "ignored" else compute_reference_bce(raw[4], 0)}
    x, y, *log_scales = target["encoded"]
    return {
        "box": target["box_weight"]
        * (
            compute_reference_bce(raw[0], x)
            + compute_reference_bce(raw[1], y)
            + 0.5 * math.dist(raw[2:4], log_scales) ** 2
        ),
        "object": compute_reference_bce(raw[4], 1),
        "class": sum(compute_reference_bce(logit, label == target["label"]) for label, logit in enumerate(raw[5:])),
    }


def test_losses_match_reference_loop():
    anchors = ((8, 8), (12, 18), (24, 16), (30, 40), (60, 45), (70, 90))
    assert_loss_matches_reference_loop(
        build_small_detector("yolov3", anchors=anchors), STRIDES, compute_reference_terms
    )


def test_paper_variant_at_416_gives_10647_boxes():
    setup = Setup(num_classes=20, canvas=(416, 416), backbone="darknet53", pretrained=False)
    config = YoloV3.fit(YoloV3.Config(), setup, torch.zeros(0, 2))
    with torch.device("meta"):
        detector = YoloV3(config, setup)
        assert detector(torch.empty(2, 3, 416, 416)).raw.shape == (2, 10647, 25)
    assert [head[-1].weight.shape[:2] for head in detector.heads] == [(75, 256), (75, 512), (75, 1024)]
    assert [trunk[0][0].in_channels for trunk in detector.trunks] == [256 + 128, 512 + 256, 1024]


@pytest.mark.parametrize(
    ("num_sizes", "settings", "expected_count"), [(3, {}, 3), (6, {}, 6), (20, {}, 9), (3, {"anchor_count": 6}, 6)]
)
def test_fit_anchor_count_follows_box_diversity(num_sizes, settings, expected_count):
    sizes = (2.0 ** torch.arange(num_sizes))[:, None].repeat(5, 2)
    config = YoloV3.fit(YoloV3.Config(**settings), Setup(num_classes=1), sizes)
    assert config.anchor_count == len(config.anchors) == expected_count


def test_fit_anchor_count_not_multiple_of_3_raises():
    with pytest.raises(SettingError, match="5 anchors"):
        build_small_detector("yolov3", anchor_count=5)
