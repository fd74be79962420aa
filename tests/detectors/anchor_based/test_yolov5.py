import math

import pytest
import torch

from detlab_detectors.anchor_based import yolo
from detlab_detectors.boxes import clip_boxes
from detlab_detectors.errors import SettingError
from tests.detectors.anchor_based.ratio_yolo_cases import (
    assert_losses_match_reference,
    load_reference,
    make_ideal_outputs,
)
from tests.detectors.anchor_based.yolo_cases import build_paper_detector, count_parameters
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_targets

CASES = [DetectorCase("yolov5", make_ideal_outputs, {"width": 64})]


@pytest.mark.reference
def test_pairs_and_losses_match_reference():
    reference, detector, outputs = load_reference("yolov5")
    pairs = detector.assign_targets(outputs, reference.targets)
    first_gt_index = torch.searchsorted(reference["gt_image"], torch.arange(3))[:, None]
    rows = torch.stack([pairs.gt_index + first_gt_index, pairs.locations], dim=-1)[pairs.valid]
    assert sorted(rows.tolist()) == reference["positive_pairs"].tolist()
    assert_losses_match_reference(reference, detector, outputs)


@pytest.mark.reference
def test_detections_match_reference(monkeypatch):
    reference, detector, outputs = load_reference("yolov5", score_threshold=0.25, max_detections=300)
    # The stored detections were clipped after NMS, not before it.
    monkeypatch.setattr(yolo, "within_image", lambda detections, sizes: detections)
    detections = detector.decode(outputs, reference.sizes)
    reference.assert_detections(detections._replace(boxes=clip_boxes(detections.boxes, reference.sizes)))


def test_total_loss_has_published_factors():
    reference, detector, outputs = load_reference("yolov5", canvas=(320, 320))
    terms = detector.losses(outputs, reference.targets, make_noise(reference.targets))
    box, objectness, classes = (reference[f"loss_{name}"].item() for name in ("box", "objectness", "class"))
    expected = 64 * (0.05 * box + (320 / 640) ** 2 * objectness + 0.5 * 3 / 80 * classes)
    assert detector.total_loss(terms).item() == pytest.approx(expected, rel=1e-4)


def test_decode_boxes_zero_outputs_give_anchors():
    _, detector, outputs = load_reference("yolov5")
    boxes = detector.decode_boxes(outputs._replace(raw=torch.zeros_like(outputs.raw)))
    assert boxes[0, 0].tolist() == pytest.approx([1.5, 0.75, 6.5, 7.25], abs=1e-5)  # 5 x 6.5, centered at (4, 4)
    torch.testing.assert_close(boxes[0], detector.generate_anchors(outputs.grid)[0])


def test_output_layers_have_published_initial_biases():
    detector = build_small_detector("yolov5", canvas=(640, 640), width=64)
    for head, objectness in zip(detector.heads, (-6.685, -5.298, -3.912), strict=True):
        assert head.bias.tolist() == pytest.approx(([0] * 4 + [objectness] + [math.log(0.3)] * 3) * 3, abs=1e-3)


def test_single_class_has_no_class_loss_and_scores_objectness():
    detector, targets = build_small_detector("yolov5", num_classes=1, width=64), make_targets([[10, 10, 50, 60]])
    outputs = detector(torch.rand(1, 3, 64, 64))
    terms = detector.losses(outputs, targets, make_noise(targets))
    assert list(terms) == ["box_stride8", "box_stride16", "box_stride32", "object"]
    assert detector.compute_scores(torch.tensor([0.0, 0, 0, 0, math.log(4), -9])).item() == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("paper-n", 1_872_157), ("paper", 7_235_389), ("paper-m", 21_190_557), ("paper-l", 46_563_709)],
)
def test_paper_recipes_have_published_parameter_counts(recipe, expected):
    assert count_parameters(build_paper_detector("yolov5", recipe)) == expected


def test_variant_follows_own_backbone():
    detector = build_paper_detector("yolov5", "paper-m", variant=None)
    assert detector.get_resolved_settings() == {"variant": "m", "width": 768, "neck_depth": 2}
    assert detector(torch.empty(1, 3, 640, 640, device="meta")).raw.shape == (1, 25200, 85)


def test_fit_anchor_count_not_multiple_of_3_raises():
    with pytest.raises(SettingError, match="yolov5 cannot split 4 anchors among 3 levels"):
        build_small_detector("yolov5", anchor_count=4)
