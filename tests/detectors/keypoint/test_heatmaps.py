import itertools
import math

import numpy as np
import pytest
import torch

from detlab_detectors.boxes import compute_iou
from detlab_detectors.keypoint.heatmaps import (
    HeatmapGrid,
    compute_exact_radius,
    compute_legacy_radius,
    find_peaks,
    heatmap_focal_loss,
    heatmap_quality_loss,
    render_heatmap,
)
from tests.detectors.cases import NUM_CLASSES, make_random_targets, make_targets
from tests.detectors.reference import Reference

GRID = HeatmapGrid((48, 64), (12, 16))


@pytest.mark.reference
def test_radii_match_reference():
    reference = Reference("blocks")
    sizes = reference["radius_hw"].flip(-1)
    reference.assert_close("radius_exact_03", compute_exact_radius(sizes, 0.3))
    reference.assert_close("radius_exact_07", compute_exact_radius(sizes, 0.7))
    reference.assert_close("radius_legacy_07", compute_legacy_radius(sizes, 0.7))


def test_radii_known_sizes_give_expected_values():
    square = torch.tensor([10.0, 10])
    radii = [
        compute_exact_radius(torch.tensor([20.0, 30]), 0.3),
        compute_exact_radius(square, 0.3),
        compute_exact_radius(square, 0.7),
    ]
    assert [*radii, compute_legacy_radius(square, 0.7)] == pytest.approx([5.3411, 2.2614, 0.8167, 2.7332], abs=1e-4)


def compute_reference_roots(w, h, o):
    """Return the correct and the legacy roots for parallel, inward and outward shifts of the corners."""
    s, p = w + h, w * h
    parallel, inward, outward = (math.sqrt(s * s + 4 * p * (1 - o) * k) for k in (-1 / (1 + o), -1, 1 / o))
    return [(s - parallel) / 2, (s - inward) / 4, (outward - s) / 4], [
        (s + parallel) / 2,
        s + inward,
        o * (outward - s),
    ]


def test_radius_formulas_equal_smallest_of_three_roots():
    assert compute_reference_roots(20, 30, 0.3)[0] == pytest.approx([7.6241, 5.3411, 10], abs=1e-4)
    for w, h, o in np.random.default_rng(0).uniform([0.1, 0.1, 0.01], [200, 200, 0.99], (500, 3)):
        exact, legacy = compute_reference_roots(w, h, o)
        assert compute_exact_radius(torch.tensor([w, h]), o).item() == pytest.approx(min(exact))
        assert compute_legacy_radius(torch.tensor([w, h]), o).item() == pytest.approx(min(legacy))


def compute_min_iou(sizes, radii):
    boxes = torch.cat([torch.zeros_like(sizes), sizes], dim=-1)[:, None]
    shifts = torch.tensor(list(itertools.product([-1, -0.5, 0, 0.5, 1], repeat=4)))
    return compute_iou(boxes + shifts * radii[:, None, None], boxes).amin(dim=1)


@pytest.mark.parametrize("overlap", [0.1, 0.3, 0.7])
def test_exact_radius_is_largest_that_keeps_overlap(overlap):
    sizes = torch.tensor(np.random.default_rng(1).uniform(0.5, 128, (200, 2)))
    assert compute_min_iou(sizes, compute_exact_radius(sizes, overlap)).tolist() == pytest.approx([overlap] * 200)


def test_legacy_radius_violates_overlap():
    sizes = torch.tensor([[10.0, 10]])
    assert compute_min_iou(sizes, compute_legacy_radius(sizes, 0.7)).item() == pytest.approx(0.21, abs=0.005)


def test_render_heatmap_radius_two_gives_expected_values():
    heatmap = render_heatmap(torch.tensor([[[5, 4]]]), torch.tensor([[2.0]]), make_targets([0, 0, 1, 1]), 1, GRID)[0, 0]
    assert [heatmap[4, 5], heatmap[4, 6], heatmap[3, 4]] == pytest.approx([1, 0.48675, 0.23693], abs=1e-5)
    assert heatmap.count_nonzero() == 25


def test_render_heatmap_matches_reference_loop():
    targets, rng = make_random_targets([0, 9, 30], GRID.canvas), np.random.default_rng(2)
    cells, radii = rng.integers(0, (16, 12), (3, 30, 2)), rng.integers(0, 6, (3, 30))
    expected = np.zeros((3, NUM_CLASSES, 12, 16), np.float32)
    for image, gt_index in targets.valid.nonzero().tolist():
        (column, row), r, class_map = (
            cells[image, gt_index],
            radii[image, gt_index],
            expected[image, targets.labels[image, gt_index]],
        )
        for y, x in itertools.product(range(12), range(16)):
            if abs(x - column) <= r and abs(y - row) <= r:
                gaussian = math.exp(-((x - column) ** 2 + (y - row) ** 2) / (2 * ((2 * r + 1) / 6) ** 2))
                class_map[y, x] = max(class_map[y, x], gaussian)
    heatmap = render_heatmap(torch.tensor(cells), torch.tensor(radii).float(), targets, NUM_CLASSES, GRID)
    torch.testing.assert_close(heatmap, torch.tensor(expected))


def test_heatmap_loss_zero_logits_gives_expected_values():
    losses = heatmap_focal_loss(torch.zeros(3), torch.tensor([1, 0, 0.5]))
    assert (losses / math.log(2)).tolist() == pytest.approx([1 / 4, 1 / 4, 1 / 64])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_heatmap_loss_saturated_logits_give_correct_gradient(dtype):
    logits = torch.tensor([30, -30, 30, -30], dtype=dtype, requires_grad=True)
    losses = heatmap_focal_loss(logits, torch.tensor([1.0, 1, 0, 0]))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0, 30, 30, 0], abs=1e-6)
    assert logits.grad.tolist() == pytest.approx([0, -1, 1, 0], abs=1e-6)


def find_peak_cells(responses):
    heatmap = torch.zeros(1, 2, *GRID.shape)
    for index, response in responses.items():
        heatmap[0][index] = response
    scores, labels, cells, _ = (tensor[0] for tensor in find_peaks(heatmap, torch.zeros_like(heatmap), 10, GRID))
    return {(label, y, x) for label, (x, y) in zip(labels[scores > 0].tolist(), cells.tolist(), strict=False)}


@pytest.mark.parametrize("neighbor", [(4, 6), (5, 4), (5, 5), (5, 6)])
def test_find_peaks_adjacent_cells_of_one_class_give_one_peak(neighbor):
    assert find_peak_cells({(0, 4, 5): 0.9, (0, *neighbor): 0.8}) == {(0, 4, 5)}
    assert find_peak_cells({(0, 4, 5): 0.8, (0, *neighbor): 0.9}) == {(0, *neighbor)}
    assert find_peak_cells({(0, 4, 5): 0.9, (0, *neighbor): 0.9}) == {(0, 4, 5)}
    assert find_peak_cells({(0, 4, 5): 0.9, (1, *neighbor): 0.8}) == {(0, 4, 5), (1, *neighbor)}


def test_locate_points_far_edge_maps_to_last_cell():
    cells, offsets = GRID.locate_points(torch.tensor([64.0, 48]))
    assert (cells.tolist(), offsets.tolist()) == ([15, 11], [1, 1])


def test_quality_loss_is_zero_at_soft_target_and_matches_formula():
    heatmap = torch.tensor([0.0, 0.25, 1.0])
    assert heatmap_quality_loss(heatmap[1].logit(), heatmap[1]).item() == pytest.approx(0, abs=1e-9)
    expected = [0.3 * error**2 * math.log(2) for error in (0.5, 0.25, 0.5)]
    assert heatmap_quality_loss(torch.zeros(3), heatmap).tolist() == pytest.approx(expected)
