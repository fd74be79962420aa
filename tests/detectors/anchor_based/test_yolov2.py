import math

import pytest
import torch

from detlab_detectors.anchor_based.yolov2 import YoloV2
from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from tests.detectors.anchor_based.yolo_cases import assert_loss_matches_reference_loop, make_ideal_outputs, sigmoid
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_targets

PAPER = {
    key.removeprefix("detector."): setting
    for key, setting in YoloV2.recipes["paper"].items()
    if key.startswith("detector.")
}
CASES = [
    DetectorCase("yolov2", make_ideal_outputs),
    DetectorCase("yolov2", make_ideal_outputs, PAPER | {"width": 32}, "paper"),
]


def compute_reference_terms(raw, target):
    encoded, objectness = (sigmoid(raw[0]), sigmoid(raw[1]), raw[2], raw[3]), sigmoid(raw[4])
    if isinstance(target, dict):
        return {
            "box": 0.5 * target["box_weight"] * math.dist(encoded, target["encoded"]) ** 2,
            "object": 2.5 * (objectness - target["iou"]) ** 2,
            "class": math.log(sum(map(math.exp, raw[5:]))) - raw[5 + target["label"]],
        }
    return {
        "background": 0 if target == "ignored" else 0.5 * objectness**2,
        "anchor": 0.5 * 0.01 * math.dist(encoded, (0.5, 0.5, 0, 0)) ** 2,
    }


def test_losses_match_reference_loop():
    assert_loss_matches_reference_loop(
        build_small_detector("yolov2", anchors=((12, 14), (40, 30), (60, 70)), ignore_iou=0.4),
        (32,),
        compute_reference_terms,
    )


@torch.no_grad()
def test_anchor_loss_ends_at_saved_images_seen():
    detector, targets = build_small_detector("yolov2", anchor_images=100), make_targets([10, 10, 50, 50])
    outputs = detector(torch.rand(1, 3, 64, 64))

    def compute_anchor_loss(images_seen):
        detector.load_state_dict(detector.state_dict() | {"images_seen": torch.tensor(images_seen)})
        return detector.losses(outputs, targets, make_noise(targets))["anchor"].total

    assert compute_anchor_loss(0) == compute_anchor_loss(99) > 0
    assert compute_anchor_loss(100) == 0


def test_paper_variant_at_416_gives_845_boxes():
    setup = Setup(num_classes=20, canvas=(416, 416), backbone="darknet19", pretrained=False)
    config = YoloV2.fit(YoloV2.Config(**PAPER), setup, torch.zeros(0, 2))
    with torch.device("meta"):
        detector = YoloV2(config, setup)
        assert detector(torch.empty(2, 3, 416, 416)).raw.shape == (2, 845, 25)
    assert (detector.neck.join[0].in_channels, detector.head.out_channels) == (1024 + 4 * 64, 125)
    assert detector.config.anchors[0] == pytest.approx((1.3221 * 32, 1.73145 * 32), abs=1e-3)


def test_stride_small_input_is_16_unless_set():
    assert build_small_detector("yolov2", canvas=(320, 416)).config.stride == 32
    assert build_small_detector("yolov2", canvas=(192, 256)).config.stride == 16
    assert build_small_detector("yolov2", canvas=(192, 256), stride=32).config.stride == 32


def test_anchor_count_sets_number_of_anchors():
    shapes = [(10, 12), (30, 20), (50, 90)]
    fitted = build_small_detector("yolov2", anchor_count=3, box_sizes=torch.tensor(shapes * 20).float())
    assert list(fitted.config.anchors) == shapes
    assert fitted.head.out_channels == 3 * 8
    assert len(set(build_small_detector("yolov2", anchor_count=7).config.anchors)) == 7
    with pytest.raises(SettingError, match="has 3 shapes, but this detector requires 4"):
        build_small_detector("yolov2", anchor_count=4, anchors=shapes)
