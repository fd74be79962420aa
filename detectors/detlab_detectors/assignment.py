"""Assign ground-truth boxes to locations in bounded memory, and sample from the result."""

from collections.abc import Callable

import torch
from torch import Tensor

from detlab_detectors.boxes import compute_areas, compute_margins
from detlab_detectors.tensors import Targets, pick

NEGATIVE = -1
IGNORED = -2
PAIR_CHUNK_SIZE = 2**24
RING_MATCH_QUALITY = -1e30  # below -area of any box, so that a positive region has priority over a ring


def split_box_chunks(targets: Targets, num_locations: int) -> list[tuple[int, Targets]]:
    """Split `targets` along M into (start index, chunk) pairs, to keep (B, m, `num_locations`) tensors small."""
    batch_size, max_boxes = targets.valid.shape
    if torch.compiler.is_compiling():  # compiled reductions do not materialize the pairs
        return [(0, targets)]
    chunk_size = max(1, PAIR_CHUNK_SIZE // (batch_size * num_locations))
    return [(start, targets.slice_boxes(start, start + chunk_size)) for start in range(0, max_boxes, chunk_size)]


def best_box(match_quality: Callable[[Targets], Tensor], targets: Targets, num_locations: int) -> tuple[Tensor, Tensor]:
    """Return each location's highest match quality and the index of that box, both (B, N). The first box wins ties.

    `match_quality` maps a chunk of m boxes to (B, m, N), with -inf where a box cannot match. A location without a match
    gets -inf and `NEGATIVE`.
    """
    best_quality = targets.boxes.new_full((targets.boxes.shape[0], num_locations), -torch.inf)
    matched_gt_index = torch.full_like(best_quality, NEGATIVE, dtype=torch.int64)
    for start, chunk in split_box_chunks(targets, num_locations):
        chunk_quality, gt_index = torch.where(chunk.valid[..., None], match_quality(chunk), -torch.inf).max(dim=1)
        matched_gt_index = torch.where(chunk_quality > best_quality, gt_index + start, matched_gt_index)
        best_quality = torch.maximum(best_quality, chunk_quality)
    return best_quality, matched_gt_index


def find_ignored_points(points: Tensor, targets: Targets) -> Tensor:
    """Return a (B, N) mask of the `points` (N, 2) or (B, N, 2) that are inside `targets.ignore_regions`."""
    batch_size, num_points = len(targets.boxes), points.shape[-2]
    is_ignored = points.new_zeros(batch_size, num_points, dtype=torch.bool)
    chunk_size = max(1, PAIR_CHUNK_SIZE // (batch_size * num_points))
    for start in range(0, targets.ignore_regions.shape[1], chunk_size):
        regions = targets.ignore_regions[:, start : start + chunk_size, None]
        is_ignored = is_ignored | (compute_margins(points[..., None, :, :], regions) > 0).any(dim=1)
    return is_ignored


def apply_ignore_regions(matched_gt_index: Tensor, points: Tensor, targets: Targets) -> Tensor:
    """Return `matched_gt_index` (B, N) with `IGNORED` for the negatives whose `points` are in an ignore region."""
    return torch.where((matched_gt_index == NEGATIVE) & find_ignored_points(points, targets), IGNORED, matched_gt_index)


def assign_by_region(
    find_regions: Callable[[Targets], tuple[Tensor, Tensor]], points: Tensor, targets: Targets
) -> Tensor:
    """Return (B, N): the index of the smallest box whose positive region contains each of `points` (N, 2).

    `find_regions` maps a chunk of m boxes to two (B, m, N) masks: their positive regions and their rings. A point in no
    positive region is `IGNORED` in a ring or an ignore region, and `NEGATIVE` elsewhere.
    """

    def compute_match_quality(chunk: Targets) -> Tensor:
        is_positive, is_in_ring = find_regions(chunk)
        ring_quality = torch.where(is_in_ring, RING_MATCH_QUALITY, -torch.inf)
        return torch.where(is_positive, -compute_areas(chunk.boxes)[..., None], ring_quality)

    best_quality, matched_gt_index = best_box(compute_match_quality, targets, len(points))
    matched_gt_index = torch.where(best_quality == RING_MATCH_QUALITY, IGNORED, matched_gt_index)
    return apply_ignore_regions(matched_gt_index, points, targets)


def assign_smallest_box(locations: Tensor, targets: Targets, num_locations: int) -> Tensor:
    """Return (B, N): the index of the smallest box whose `location_index` (B, M) is each location, or `NEGATIVE`."""
    batch_size, max_boxes = locations.shape
    by_area = compute_areas(targets.boxes).argsort(dim=1, stable=True)
    ranks = torch.where(targets.valid.gather(1, by_area), torch.arange(max_boxes, device=locations.device), max_boxes)
    min_rank = locations.new_full((batch_size, num_locations), max_boxes)
    min_rank = min_rank.scatter_reduce(1, locations.gather(1, by_area), ranks, "amin")
    return torch.where(min_rank < max_boxes, by_area.gather(1, min_rank.clamp(max=max_boxes - 1)), NEGATIVE)


def labels_of(matched_gt_index: Tensor, targets: Targets) -> Tensor:
    """Return (B, N): the class of the box at `matched_gt_index` (B, N), or -1 where the index is negative."""
    return torch.where(matched_gt_index >= 0, pick(targets.labels, matched_gt_index), -1)


def count_matches(matched_gt_index: Tensor, max_boxes: int) -> Tensor:
    """Return (B, N) float: how many locations of the same image have each location's `matched_gt_index`."""
    groups = matched_gt_index - IGNORED  # 0 is ignored, 1 is negative, and 2 + i is box i
    ones = torch.ones_like(matched_gt_index, dtype=torch.float32)
    return ones.new_zeros(len(matched_gt_index), max_boxes - IGNORED).scatter_add(1, groups, ones).gather(1, groups)


def compute_balancing_weights(matched_gt_index: Tensor, max_boxes: int, balance: Tensor) -> Tensor:
    """Return (B, N) loss weights: 1 for negatives, and 1 on average over an image's positives.

    At `balance` = 1, all boxes of an image have the same total weight. Fitted anchors give a box of the most common
    size dozens of positives, which would dominate the two or three of a small box.
    """
    positive = matched_gt_index >= 0
    weights = positive * count_matches(matched_gt_index, max_boxes) ** -balance
    scale = positive.sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True).clamp(min=1)
    return torch.where(positive, weights * scale, 1)


def select_topk(priority: Tensor, eligible: Tensor, max_count: Tensor | float, max_k: int | None = None) -> Tensor:
    """Return a (B, N) mask of each image's `max_count` `eligible` locations of highest `priority`, or all if fewer.

    A random `priority` samples; a loss mines hard examples. `max_count` is a number or (B, 1). `max_k`, an upper bound
    on `max_count`, avoids sorting all N.
    """
    k = min(max_k or priority.shape[1], priority.shape[1])
    order = torch.where(eligible, priority, -torch.inf).topk(k, dim=1).indices
    is_within_count = (torch.arange(k, device=order.device) < max_count).expand_as(order)
    return torch.zeros_like(eligible).scatter(1, order, is_within_count) & eligible
