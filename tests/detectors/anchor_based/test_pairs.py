import pytest
import torch

from detlab_detectors.anchor_based.pairs import Pairs, match_by_ratio
from detlab_detectors.anchor_based.yolo import STRIDES, YOLOV3_ANCHORS
from detlab_detectors.boxes import compute_size_ratio
from detlab_detectors.grid import Grid
from tests.detectors.cases import make_targets

SHAPES = torch.tensor(YOLOV3_ANCHORS).float()
GRID = Grid(((16, 20), (8, 10), (4, 5)), STRIDES, torch.device("cpu"))


def list_matches(x, y, width, height):
    """Return the sorted (stride, column, row, anchor of the level) of the pairs of one box centered at `x`, `y`."""
    targets = make_targets([[x - width / 2, y - height / 2, x + width / 2, y + height / 2]])
    pairs = match_by_ratio(GRID, SHAPES, targets, 4)
    strides = GRID.expand_per_level(STRIDES)[:, None]
    cells = torch.cat([strides, GRID.points() // strides], dim=1).int().tolist()
    return sorted((*cells[location // 3], location % 3) for location in pairs.locations[pairs.valid].tolist())


def test_match_by_ratio_matches_worked_example():
    expected_ratios = [4.615, 2.5, 2.609, 1.333, 1.55, 1.983, 2.9, 3.9, 9.325]
    assert compute_size_ratio(torch.tensor([40.0, 60]), SHAPES).tolist() == pytest.approx(expected_ratios, abs=1e-3)
    levels = (
        (8, [(12, 8), (11, 8), (12, 9)], (1, 2)),
        (16, [(6, 4), (5, 4), (6, 3)], (0, 1, 2)),
        (32, [(3, 2), (2, 2), (3, 1)], (0, 1)),
    )
    expected = [(stride, *cell, anchor) for stride, cells, anchors in levels for cell in cells for anchor in anchors]
    assert list_matches(99, 70, 40, 60) == sorted(expected)


@pytest.mark.parametrize(
    ("x", "y", "expected_cells"),
    [(20, 20, [(2, 2)]), (20, 16, [(2, 1), (2, 2)]), (2, 127, [(0, 15)]), (159, 5, [(19, 0), (19, 1)])],
)
def test_match_by_ratio_has_no_neighbor_at_cell_center_or_outside_map(x, y, expected_cells):
    assert list_matches(x, y, 4, 4) == [(8, *cell, 0) for cell in expected_cells]


def test_match_by_ratio_has_no_fallback_to_best_anchor():
    assert list_matches(50, 50, 2, 2) == []


def test_pairs_reductions_skip_padding():
    pairs = Pairs(torch.tensor([[2, 2, 0, 3]]), torch.tensor([[0, 1, -1, 0]]))
    assert pairs.reduce_max(torch.tensor([[5, 3, 9, 1]]), 4, fill=-1).tolist() == [[-1, -1, 5, 1]]
    assert pairs.assign_smallest_box(make_targets([[0, 0, 9, 9], [0, 0, 4, 4]]), 4).tolist() == [[-1, -1, 1, 0]]
