"""Random sampling of a fixed number of matched anchors or RoIs."""

from torch import Tensor

from detlab_detectors.assignment import NEGATIVE, count_matches, select_topk


def sample_matches(
    matched_gt_index: Tensor, num_samples: int, positive_fraction: Tensor | float, random_priority: Tensor
) -> Tensor:
    """Return a (B, N) mask of `num_samples` locations: positives up to `positive_fraction`, then negatives."""
    positive = select_topk(random_priority, matched_gt_index >= 0, num_samples * positive_fraction, num_samples)
    return positive | select_topk(
        random_priority, matched_gt_index == NEGATIVE, num_samples - positive.sum(dim=1, keepdim=True), num_samples
    )


def balance_priority(random_priority: Tensor, matched_gt_index: Tensor, max_boxes: int) -> Tensor:
    """Return priorities (B, N) for weighted sampling without replacement, with equal total weight for each box."""
    return (-random_priority).log1p() * count_matches(matched_gt_index, max_boxes)
