import pytest
import torch

from detlab_detectors import assignment
from detlab_detectors.assignment import (
    IGNORED,
    NEGATIVE,
    assign_smallest_box,
    best_box,
    compute_balancing_weights,
    labels_of,
    select_topk,
    split_box_chunks,
)
from detlab_detectors.boxes import compute_areas, compute_margins
from tests.detectors.cases import make_random_targets, make_targets


@pytest.mark.parametrize("pair_chunk_size", [1, 500, 2**24])
def test_best_box_any_chunk_size_matches_reference_loop(pair_chunk_size, monkeypatch):
    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", pair_chunk_size)
    targets, points = (
        make_random_targets([0, 4, 12]),
        torch.rand(40, 2, generator=torch.Generator().manual_seed(0)) * 128,
    )

    def compute_match_quality(chunk):  # rounded, so that there are ties; padding would be a candidate too
        margins = compute_margins(points, chunk.boxes[:, :, None])
        return torch.where(margins > -30, (margins / 10).round(), -torch.inf)

    best_quality, matched_gt_index = best_box(compute_match_quality, targets, len(points))
    quality_table = compute_match_quality(targets)
    for image, num_boxes in enumerate([0, 4, 12]):
        for point in range(len(points)):
            qualities = quality_table[image, :num_boxes, point].tolist()
            max_quality = max(qualities, default=-torch.inf)
            assert best_quality[image, point] == max_quality
            assert matched_gt_index[image, point] == (
                qualities.index(max_quality) if max_quality > -torch.inf else NEGATIVE
            )


def test_split_box_chunks_covers_all_boxes_within_chunk_size(monkeypatch):
    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", 2 * 4 * 100)
    chunks = split_box_chunks(make_random_targets([3, 10]), 100)
    assert [(start, chunk.valid.shape[1]) for start, chunk in chunks] == [(0, 4), (4, 4), (8, 2)]


def test_assign_smallest_box_shared_location_selects_smallest():
    targets = make_random_targets([0, 3, 30], max_boxes=32)
    location_index = torch.randint(10, (3, 32), generator=torch.Generator().manual_seed(0))
    matched_gt_index = assign_smallest_box(location_index, targets, 12)
    for image, num_boxes in enumerate([0, 3, 30]):
        for location in range(12):
            gt_indices = [gt_index for gt_index in range(num_boxes) if location_index[image, gt_index] == location]
            assert matched_gt_index[image, location] == min(
                gt_indices, key=compute_areas(targets.boxes[image]).__getitem__, default=NEGATIVE
            )


def test_labels_of_unmatched_location_is_minus_one():
    targets = make_targets([[0, 0, 5, 5], [0, 0, 9, 9]], [2, 0])
    assert labels_of(torch.tensor([[1, -1, 0, -2]]), targets).tolist() == [[0, -1, 2, -1]]


@pytest.mark.parametrize("max_k", [None, 4, 99])
def test_select_topk_per_image_count_keeps_only_eligible(max_k):
    priority = torch.tensor([0.5, 0.9, 0.1, 0.7, 0.3]).expand(3, 5)
    eligible = torch.tensor([[1, 0, 1, 1, 1], [0, 0, 1, 0, 1], [1, 1, 1, 1, 1]]).bool()
    kept = select_topk(priority, eligible, torch.tensor([[2], [4], [0]]), max_k)
    assert kept.int().tolist() == [[1, 0, 0, 1, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]]
    assert select_topk(priority, eligible, 1, max_k).int().argmax(dim=1).tolist() == [3, 4, 1]


@pytest.mark.parametrize(
    ("balance", "weight_of_four", "weight_of_one"), [(0.0, 1, 1), (0.5, 5 / 6, 5 / 3), (1.0, 0.625, 2.5)]
)
def test_balancing_weights_favor_box_with_fewer_positives(balance, weight_of_four, weight_of_one):
    matched_gt_index = torch.tensor([[0, 0, 0, 0, 1, NEGATIVE, IGNORED], [NEGATIVE] * 7])
    expected = torch.tensor([[weight_of_four] * 4 + [weight_of_one, 1, 1], [1.0] * 7])
    torch.testing.assert_close(compute_balancing_weights(matched_gt_index, 2, torch.tensor(balance)), expected)
