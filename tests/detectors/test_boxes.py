import math

import pytest
import torch
from torchvision import ops

from detlab_detectors import boxes
from detlab_detectors.boxes import compute_ciou, compute_distance_penalty
from tests.detectors.cases import make_random_targets

BOX = torch.tensor([10.0, 20, 50, 40])


@pytest.mark.parametrize(
    ("compute_actual", "compute_expected"),
    [(boxes.compute_iou, ops.box_iou), (boxes.compute_giou, ops.generalized_box_iou)],
)
def test_iou_and_giou_match_torchvision(compute_actual, compute_expected):
    first, second = make_random_targets([60, 60]).boxes
    torch.testing.assert_close(compute_actual(first[:, None], second), compute_expected(first, second))
    assert compute_actual(torch.zeros(4), torch.zeros(4)) == 0


def test_shape_iou_equals_iou_of_centered_boxes():
    first, second = boxes.get_box_sizes(make_random_targets([30, 30]).boxes)
    centered = [boxes.centers_to_boxes(torch.zeros(2), sizes) for sizes in (first, second)]
    torch.testing.assert_close(boxes.compute_shape_iou(first[:, None], second), ops.box_iou(*centered))


def test_box_geometry_known_box_gives_expected_values():
    assert (boxes.centers(BOX).tolist(), boxes.get_box_sizes(BOX).tolist(), boxes.compute_areas(BOX)) == (
        [30, 30],
        [40, 20],
        800,
    )
    assert boxes.scale_boxes(BOX, 0.5).tolist() == [20, 25, 40, 35]
    assert boxes.side_midpoints(BOX).tolist() == [[30, 20], [10, 30], [30, 40], [50, 30]]


def test_distances_inside_and_outside_points_round_trip():
    points = torch.tensor([[15.0, 27], [53, 30]])
    distances = boxes.boxes_to_distances(points, BOX)
    assert distances.tolist() == [[5, 7, 35, 13], [43, 10, -3, 10]]
    assert boxes.distances_to_boxes(points, distances).equal(BOX.expand(2, 4))
    assert boxes.compute_margins(points, BOX).tolist() == [5, -3]


def test_clip_boxes_uses_each_image_size():
    clipped = boxes.clip_boxes(torch.tensor([-5.0, 8, 70, 70]).expand(2, 1, 4), torch.tensor([[30, 60], [100, 20]]))
    assert clipped[:, 0].tolist() == [[0, 8, 60, 30], [0, 8, 20, 70]]


def test_compute_ciou_matches_worked_example():
    a, b = torch.tensor([0.0, 0, 10, 10]), torch.tensor([5.0, 0, 15, 20])
    assert (compute_distance_penalty(a, b).item(), compute_ciou(a, b).item()) == pytest.approx(
        (0.08, 0.11791), abs=1e-5
    )


def test_compute_ciou_gradient_treats_aspect_weight_as_constant():
    # Inside the other box and centered on it, only the IoU and the aspect penalty depend on the width.
    width = torch.tensor(10.0, requires_grad=True)
    box = torch.stack([-width / 2, torch.tensor(-5), width / 2, torch.tensor(5)])
    compute_ciou(box, torch.tensor([-10.0, -20, 10, 20])).backward()
    angle_difference = math.atan(1) - math.atan(0.5)
    penalty, penalty_slope = 4 / math.pi**2 * angle_difference**2, 8 / math.pi**2 * angle_difference / 20
    assert width.grad.item() == pytest.approx(10 / 800 - penalty / (1 - 1 / 8 + penalty) * penalty_slope, rel=1e-4)
