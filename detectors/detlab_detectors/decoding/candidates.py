"""Selection of the (location, class) pairs to decode."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detlab_detectors.boxes import clip_boxes, get_box_sizes
from detlab_detectors.settings import MIN_CANDIDATES
from detlab_detectors.tensors import Detections


class TopPairs(NamedTuple):
    locations: Tensor  # (B, K) index into N
    labels: Tensor  # (B, K)
    scores: Tensor  # (B, K), 0 at or below the threshold


def best_pairs(
    scores: Tensor, level_sizes: Sequence[int], threshold: float, max_per_level: int = MIN_CANDIDATES
) -> TopPairs:
    """Return the `max_per_level` highest pairs on each level of `scores` (B, N, C), zeroed up to `threshold`.

    Pass `config.max_candidates` as `max_per_level`, so that it follows the data.
    """
    num_classes, start = scores.shape[-1], 0
    level_scores, level_indices = [], []
    for level in scores.split(list(level_sizes), dim=1):
        pairs = level.flatten(1)
        topk_scores, index = pairs.topk(min(max_per_level, pairs.shape[1]), dim=1, sorted=False)
        level_scores.append(topk_scores)
        level_indices.append(index + start)
        start += pairs.shape[1]
    topk_scores, index = torch.cat(level_scores, dim=1), torch.cat(level_indices, dim=1)
    return TopPairs(index // num_classes, index % num_classes, torch.where(topk_scores > threshold, topk_scores, 0))


def within_image(detections: Detections, sizes: Tensor) -> Detections:
    """Clip `detections` to `sizes` (B, 2: height, width), and zero the scores of boxes that become empty."""
    boxes = clip_boxes(detections.boxes, sizes)
    return Detections(
        boxes, torch.where((get_box_sizes(boxes) > 0).all(dim=-1), detections.scores, 0), detections.labels
    )
