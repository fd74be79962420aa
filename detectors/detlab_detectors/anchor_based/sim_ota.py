"""SimOTA (Ge et al., 2021): each box takes the predictions of least cost, and more of them the better they fit."""

import torch
from torch import Tensor

from detlab_detectors.assignment import NEGATIVE, best_box, select_topk, split_box_chunks
from detlab_detectors.boxes import compute_iou
from detlab_detectors.tensors import Targets, pick

MAX_POSITIVES = 10  # per box
MIN_PROBABILITY, MIN_IOU = 1e-7, 1e-8


def compute_class_costs(scores: Tensor) -> Tensor:
    """Return (B, C, P): the binary cross-entropy of the square roots of `scores` (B, P, C) against each one-hot."""
    probabilities = scores.sqrt().clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    negative_costs = -(-probabilities).log1p()
    return (negative_costs.sum(dim=-1, keepdim=True) - negative_costs - probabilities.log()).mT


def compute_costs(
    pred_boxes: Tensor, class_costs: Tensor, targets: Targets, iou_weight: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return (B, M, P) each: the cost and the IoU of every box of `targets` with `pred_boxes` (B, P, 4)."""
    iou = compute_iou(targets.boxes[:, :, None], pred_boxes[:, None])
    return pick(class_costs, targets.labels) - iou_weight * (iou + MIN_IOU).log(), iou


def select_predictions(costs: Tensor, iou: Tensor, eligible: Tensor) -> Tensor:
    """Return a (B, M, P) mask of each box's k `eligible` predictions of least cost. k is the sum of its top IoUs."""
    top_iou = torch.where(eligible, iou, 0).topk(min(MAX_POSITIVES, iou.shape[-1]), dim=-1).values
    num_positives = top_iou.sum(dim=-1, keepdim=True).floor().clamp(min=1)
    selected = select_topk(-costs.flatten(0, 1), eligible.flatten(0, 1), num_positives.flatten(0, 1), MAX_POSITIVES)
    return selected.reshape(eligible.shape)


def assign_sim_ota(
    pred_boxes: Tensor, scores: Tensor, is_candidate: Tensor, targets: Targets, iou_weight: Tensor | float
) -> Tensor:
    """Return (B, P): the box index or `NEGATIVE` for the predictions `pred_boxes` (B, P, 4) with `scores` (B, P, C).

    Boxes select among `is_candidate` (B, P). A prediction that several select goes to the box of least cost, even if
    that box did not select it.
    """
    class_costs, num_predictions = compute_class_costs(scores), scores.shape[1]
    num_selections = torch.zeros_like(is_candidate, dtype=torch.int64)
    selecting_gt_index = torch.full_like(num_selections, NEGATIVE)
    for start, chunk in split_box_chunks(targets, num_predictions):
        costs, iou = compute_costs(pred_boxes, class_costs, chunk, iou_weight)
        selected = select_predictions(costs, iou, chunk.valid[..., None] & is_candidate[:, None])
        gt_index = start + torch.arange(selected.shape[1], device=selected.device)[:, None]
        num_selections = num_selections + selected.sum(dim=1)
        selecting_gt_index = selecting_gt_index.maximum(torch.where(selected, gt_index, NEGATIVE).amax(dim=1))
    _, cheapest_gt_index = best_box(
        lambda chunk: -compute_costs(pred_boxes, class_costs, chunk, iou_weight)[0], targets, num_predictions
    )
    return torch.where(num_selections > 1, cheapest_gt_index, selecting_gt_index)
