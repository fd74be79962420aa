import math

import pytest
import torch

from detlab_detectors.anchor_based.anchors import (
    AnchorConfig,
    boxes_to_deltas,
    build_anchor_shapes,
    deltas_to_boxes,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.boxes import get_box_sizes
from detlab_detectors.grid import Grid
from detlab_detectors.settings import Values
from tests.detectors.cases import make_random_targets

ANCHOR = torch.tensor([0.0, 0, 100, 100])


def test_build_anchor_shapes_orders_by_ratio_then_size():
    assert build_anchor_shapes([8, 16], [0.25, 1]) == [(16, 4), (32, 8), (8, 8), (16, 16)]


@pytest.mark.parametrize(
    ("scale", "stretch", "expected"), [(1, 1, [32, 8]), (0.5, 1, [16, 4]), (1, 0, [16, 16]), (2, 2, [128, 8])]
)
def test_anchor_scale_changes_size_and_stretch_changes_ratio(scale, stretch, expected):
    config = AnchorConfig(anchors=[(32, 8)], anchor_scale=scale, anchor_stretch=stretch)
    assert get_anchor_shapes(Values(config)).tolist() == [pytest.approx(expected)]


def test_generate_anchors_matches_reference_loop():
    grid = Grid(((2, 3), (1, 2)), (8, 16), torch.device("cpu"))
    levels = [[(4.0, 6.0), (10.0, 2.0)], [(20.0, 30.0)]]
    expected = []
    for (rows, columns), stride, shapes in zip(grid.shapes, grid.strides, levels, strict=True):
        for row in range(rows):
            for column in range(columns):
                x, y = (column + 0.5) * stride, (row + 0.5) * stride
                expected += [[x - w / 2, y - h / 2, x + w / 2, y + h / 2] for w, h in shapes]
    assert generate_anchors(grid, torch.tensor(levels[0] + levels[1]), [2, 1]).tolist() == expected


def test_boxes_to_deltas_known_box_gives_expected_values():
    box = torch.tensor([10.0, 20, 130, 100])
    assert boxes_to_deltas(ANCHOR, box).tolist() == pytest.approx([0.2, 0.1, 0.18232, -0.22314], abs=1e-5)
    assert boxes_to_deltas(ANCHOR, box, (0.1, 0.2)).tolist() == pytest.approx([2, 1, 0.9116, -1.1157], abs=1e-4)


@pytest.mark.parametrize("std", [(1.0, 1.0), (0.1, 0.2)])
def test_deltas_to_boxes_inverts_encoding(std):
    anchors, boxes = make_random_targets([200, 200]).boxes
    decoded = deltas_to_boxes(anchors, boxes_to_deltas(anchors, boxes, std), std)
    torch.testing.assert_close(decoded, boxes, rtol=0, atol=1e-3)


def test_deltas_to_boxes_extreme_scale_is_clamped():
    box = deltas_to_boxes(ANCHOR, torch.tensor([0.0, 0, 1e4, -1e4]))
    assert get_box_sizes(box).tolist() == pytest.approx([100 * 1000 / 16, 100 * 16 / 1000], rel=1e-5)


def test_boxes_to_deltas_padding_is_finite():
    empty = torch.zeros(4)
    assert all(map(math.isfinite, [*boxes_to_deltas(ANCHOR, empty), *boxes_to_deltas(empty, ANCHOR)]))
