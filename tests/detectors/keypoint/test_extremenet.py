import itertools
import math

import pytest
import torch

from detlab_detectors.keypoint.extremenet import SIDES, aggregate_edges, suppress_ghosts
from detlab_detectors.tensors import Detections, Targets
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_targets
from tests.detectors.keypoint.cases import (
    assert_same_boxes,
    find_reference_peaks,
    make_ideal_outputs,
    make_keypoint_outputs,
    make_varied_outputs,
)
from tests.detectors.reference import Reference

ROW_OF_THREE = make_targets([[x, 8, x + 16, 24] for x in (8, 40, 72)])


def make_outputs_with_ghost(detector, outputs):
    """Return outputs with noise in the first image, and three collinear objects in the second."""
    outputs, row = make_varied_outputs(detector, outputs), make_ideal_outputs(detector, outputs, ROW_OF_THREE)
    for kind, heads in outputs.maps.items():
        for head in heads:
            heads[head] = torch.cat([heads[head][:, :1], row.maps[kind][head]], dim=1)
    return outputs


CASES = [
    DetectorCase(
        "extremenet", make_ideal_outputs, {"width": 16, "peaks": 20}, make_varied_outputs=make_outputs_with_ghost
    )
]


def build_extremenet(**settings):
    return build_small_detector("extremenet", width=16, **settings).eval()


@pytest.mark.reference
def test_decoding_matches_reference():
    reference, detector = Reference("extremenet_decode"), build_extremenet(peaks=12)
    heatmap, offsets = reference["heat"], reference["offset"]
    sides = {side: {"heat": heatmap[i], "offset": offsets[i]} for i, side in enumerate(SIDES)}
    outputs = make_keypoint_outputs((32, 40), center={"heat": heatmap[4]}, **sides)  # stride 1, like the reference
    sizes = torch.tensor([[32, 40]] * 3)

    aggregated = [aggregate_edges(heatmap[i, 0, 0].sigmoid(), side, 0.1) for i, side in enumerate(SIDES)]
    reference.assert_close("aggregated", torch.stack(aggregated))
    reference.assert_detections(detector.group_keypoints(outputs, sizes), "group")
    scores, members = detector.find_quadruples(outputs, sizes)
    points = torch.stack([peaks.points for peaks in members], dim=2)[scores > 0]
    matches = (points[:, None] - reference["group_points"]).abs().amax(dim=(2, 3)) <= 1e-3
    assert matches.any(dim=0).all()


def test_aggregate_edges_sums_until_score_increases():
    row = torch.tensor([[0.1, 0.2, 0.3, 0.2, 0.25]])
    assert aggregate_edges(row, "top", 0.1)[0].tolist() == pytest.approx([0.1, 0.21, 0.35, 0.2, 0.27])
    assert aggregate_edges(row.T, "left", 0.1)[2].item() == pytest.approx(0.35)


@pytest.mark.parametrize(("inner_labels", "score"), [([0, 0, 0], 0.4), ([0], 0.8), ([0, 1, 1], 0.8)])
def test_suppress_ghosts_halves_box_around_three_of_its_class(inner_labels, score):
    boxes = torch.tensor([[[0.0, 0, 50, 10]] + [[20 * i, 0, 20 * i + 10, 10] for i in range(len(inner_labels))]])
    detections = suppress_ghosts(
        Detections(boxes, torch.full(boxes.shape[:2], 0.8), torch.tensor([[0, *inner_labels]])), 3
    )
    outer = (detections.boxes == boxes[0, 0]).all(dim=-1)
    assert detections.scores[outer].item() == pytest.approx(score)
    assert detections.scores[~outer].tolist() == pytest.approx([0.8] * len(inner_labels))


@torch.no_grad()
def test_decode_collinear_objects_outrank_ghost():
    detector, targets = build_extremenet(), ROW_OF_THREE
    outputs = make_ideal_outputs(detector, detector(torch.zeros(1, 3, 64, 96)), targets)
    boxes, scores, _ = detector.decode(outputs, torch.tensor([[64, 96]]))
    assert sorted(boxes[0, :3].tolist()) == targets.boxes[0].tolist()
    assert boxes[0, 3].tolist() == [8, 8, 88, 24]
    assert scores[0, 3] <= 0.5 < scores[0, 2]


@torch.no_grad()
@pytest.mark.parametrize("votes", [1, 2])
def test_group_keypoints_matches_reference_loop(votes):
    detector = build_extremenet(num_classes=2, peaks=13, aggregation=0, peak_threshold=0.15, center_votes=votes)
    outputs = make_varied_outputs(detector, detector(torch.rand(2, 3, 64, 96)))
    detections = detector.group_keypoints(outputs, torch.tensor([[64, 96]] * 2))
    for image in range(2):
        heatmap = {kind: heads["heat"][0, image].sigmoid() for kind, heads in outputs.maps.items()}
        peaks = [find_reference_peaks(heatmap[side], outputs.maps[side]["offset"][0, image], 13) for side in SIDES]
        expected = []
        for top, left, bottom, right in itertools.product(*peaks):
            scores, labels, columns, rows, xs, ys = zip(top, left, bottom, right, strict=True)
            outermost = (min(rows), min(columns), max(rows), max(columns)) == (rows[0], columns[1], rows[2], columns[3])
            if outermost and len(set(labels)) == 1 and min(scores) >= 0.15:
                center = heatmap["center"][labels[0], (rows[0] + rows[2]) // 2, (columns[1] + columns[3]) // 2].item()
                if center >= 0.1:
                    expected.append(
                        [(sum(scores) + votes * center) / (4 + votes), labels[0], xs[1], ys[0], xs[3], ys[2]]
                    )
        assert_same_boxes(detections, image, expected)


@torch.no_grad()
def test_losses_explicit_extreme_points_match_reference_loop():
    detector, points = build_extremenet(), [[15.0, 10], [9, 41], [30, 47], [50, 18]]
    targets = Targets.pad([torch.tensor([[9.0, 10, 50, 47]])], [torch.tensor([1])], [torch.tensor([points])])
    outputs = make_varied_outputs(detector, detector(torch.rand(1, 3, 64, 64)))
    heatmap_loss = offset_loss = 0
    for kind, (x, y) in zip([*SIDES, "center"], [*points, [29.5, 28.5]], strict=True):
        column, row, heatmap = int(x / 4), int(y / 4), outputs.maps[kind]["heat"][0, 0].sigmoid().tolist()
        for label, i, j in itertools.product(range(3), range(16), range(16)):
            p, near = (
                heatmap[label][i][j],
                label == 1 and max(abs(i - row), abs(j - column)) <= 2,
            )  # 11 x 10 cells: r = 2
            target = math.exp(-((i - row) ** 2 + (j - column) ** 2) / (2 * (5 / 6) ** 2)) if near else 0
            heatmap_loss -= (1 - p) ** 2 * math.log(p) if target == 1 else (1 - target) ** 4 * p**2 * math.log(1 - p)
        if kind != "center":
            dx, dy = outputs.maps[kind]["offset"][0, 0, :, row, column].tolist()
            offset_loss += ((dx - x / 4 % 1) ** 2 + (dy - y / 4 % 1) ** 2) / 2
    terms = detector.losses(outputs, targets, make_noise(targets))
    assert [terms["heat"].mean(), terms["offset"].mean()] == pytest.approx([heatmap_loss, offset_loss], rel=1e-4)


def test_needs_extreme_points_with_any_backbone():
    detector = build_extremenet()
    needs = [detector.needs(detector.config, backbone) for backbone in ("resnet18", "hourglass52")]
    assert [(input_needs.extreme_points, input_needs.multiple) for input_needs in needs] == [(True, 32), (True, 128)]
