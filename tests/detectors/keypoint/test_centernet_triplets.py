import itertools

import pytest
import torch

from detlab_detectors.keypoint.heatmaps import HeatmapGrid, Peaks
from detlab_detectors.tensors import Detections
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_random_targets, make_targets
from tests.detectors.keypoint.cases import (
    assert_same_boxes,
    find_reference_peaks,
    make_ideal_outputs,
    make_varied_outputs,
)

NAME = "centernet-triplets"
CASES = [
    DetectorCase(NAME, make_ideal_outputs, {"width": 16, "norm": "group"}, make_varied_outputs=make_varied_outputs),
    DetectorCase(
        NAME, make_ideal_outputs, {"width": 16, "cascade_pooling": False, "center_pooling": False}, "plain-pooling"
    ),
]


@pytest.fixture(scope="module")
def detector():
    return build_small_detector(NAME, width=16, peaks=30, size_boundary=30, embedding_limit=0.5).eval()


@pytest.fixture(scope="module")
def outputs(detector):
    with torch.no_grad():
        return make_varied_outputs(detector, detector(torch.rand(2, 3, 64, 96)))


def test_central_region_is_third_of_small_and_fifth_of_large_box():
    boxes = torch.tensor([[0.0, 0, 90, 90], [0, 0, 150, 150], [0, 0, 200, 200]])
    expected = torch.tensor([[30.0, 30, 60, 60], [50, 50, 100, 100], [80, 80, 120, 120]])
    torch.testing.assert_close(build_small_detector(NAME, width=16).get_central_regions(boxes), expected)


@pytest.mark.parametrize(("x", "label", "score"), [(45, 1, 0.8), (45, 2, 0), (36, 1, 0)])
def test_filter_by_center_requires_same_class_strictly_inside(detector, x, label, score):
    pair = Detections(torch.tensor([[[0.0, 0, 90, 90]]]), torch.tensor([[(0.9 + 0.8) / 2]]), torch.tensor([[1]]))
    center = Peaks(torch.tensor([[0.7]]), torch.tensor([[label]]), None, torch.tensor([[[x, 45.0]]]))
    assert detector.filter_by_center(pair, center).scores.item() == pytest.approx(score)


def test_center_target_has_corner_radius_and_wider_gaussian(detector):
    assigned = detector.assign_targets(HeatmapGrid((64, 64), (16, 16)), make_targets([12, 12, 52, 52]))
    corner, center = assigned["top_left"].heatmap[0, 0], assigned["center"].heatmap[0, 0]
    assert corner.count_nonzero() == center.count_nonzero() == 25
    assert [corner[3, 4], center[8, 9]] == pytest.approx([0.48675, 0.60653], abs=1e-5)


def test_offset_loss_covers_all_three_keypoints(detector, outputs):
    targets, expected = make_random_targets([3, 5], (64, 96)), 0
    for image, gt_index in targets.valid.nonzero().tolist():
        first, second = targets.boxes[image, gt_index].view(2, 2) / 4
        for kind, point in {"top_left": first, "bottom_right": second, "center": (first + second) / 2}.items():
            x, y = min(int(point[0]), 23), min(int(point[1]), 15)
            residuals = outputs.maps[kind]["offset"][0, image, :, y, x] - (point - torch.tensor([x, y]))
            expected += residuals.square().sum() / 2  # all are below 1
    torch.testing.assert_close(detector.losses(outputs, targets, make_noise(targets))["offset"].mean(), expected / 8)


def test_group_keypoints_matches_reference_loop(detector, outputs):
    detections = detector.group_keypoints(outputs, torch.tensor([[64, 96]] * 2))
    for image in range(2):
        maps = {
            kind: {head: head_maps[0, image] for head, head_maps in heads.items()}
            for kind, heads in outputs.maps.items()
        }
        top_lefts, bottom_rights, centers = (
            find_reference_peaks(head_maps["heat"].sigmoid(), head_maps["offset"], 30) for head_maps in maps.values()
        )
        expected = []
        for (a, label, i1, j1, x1, y1), (b, other, i2, j2, x2, y2) in itertools.product(top_lefts, bottom_rights):
            embedding_distance = maps["top_left"]["embedding"][0, j1, i1] - maps["bottom_right"]["embedding"][0, j2, i2]
            if label != other or x2 <= x1 or y2 <= y1 or abs(embedding_distance) > 0.5:
                continue
            n = 3 if (x2 - x1) * (y2 - y1) <= 30**2 else 5
            ends = [(x1, x2), (x2, x1), (y1, y2), (y2, y1)]
            left, right, top, bottom = (((n + 1) * near + (n - 1) * far) / (2 * n) for near, far in ends)
            center_scores = [
                c for c, c_label, _, _, x, y in centers if c_label == label and left < x < right and top < y < bottom
            ]
            if center_scores:
                expected.append([(a + b + max(center_scores)) / 3, label, x1, y1, x2, y2])
        assert_same_boxes(detections, image, expected)
