"""Batched non-maximum suppression (NMS), soft-NMS and distance-IoU (DIoU) NMS."""

from collections.abc import Callable

import torch
from torch import Tensor

from detlab_detectors.boxes import EPSILON, compute_areas, compute_distance_penalty
from detlab_detectors.settings import Suppression
from detlab_detectors.tensors import Detections, pick

SOFT_SIGMA = 0.5
SOFT_MIN_SCORE = 0.001
DIOU_EXPONENT = 0.6  # on the distance penalty, as in YOLOv4
PREFIX_GROWTH = 4
NmsStep = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]  # scores -> best score, its index, remaining scores


def suppress_duplicates(
    candidates: Detections, method: Suppression, iou_threshold: float, max_detections: int
) -> Detections:
    """Return each image's top `max_detections` boxes after per-class NMS, sorted by descending score.

    Each round of any `method` selects the best remaining box and scales the scores of the boxes that overlap it. Boxes
    are selected in their final order, so `max_detections` batched rounds are exact and need no IoU matrix.
    """
    if method == "none":
        return candidates.select_top(max_detections)
    is_exporting = torch.compiler.is_exporting()
    can_sync = candidates.scores.is_cpu and not is_exporting  # an exported graph cannot read the count on the host
    num_candidates = int((candidates.scores > 0).sum(dim=1).max()) if can_sync else candidates.scores.shape[1]
    boxes, scores, labels = candidates.select_top(max(1, num_candidates))
    if can_sync and method == "nms":
        return _apply_nms_per_image(Detections(boxes, scores, labels), iou_threshold, max_detections)
    # One (B, K) tensor per coordinate keeps each round's memory access contiguous.
    columns = torch.stack([*boxes.unbind(-1), compute_areas(boxes), labels.to(boxes.dtype)])
    is_soft = method in ("soft", "soft_linear")

    def select_best(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        score, index = scores.max(dim=1, keepdim=True)
        x1, y1, x2, y2, area, label = columns.unbind()
        best = columns.gather(2, index.expand(6, -1, -1))
        left, top, right, bottom, best_area, best_label = best.unbind()
        intersection = (x2.minimum(right) - x1.maximum(left)).relu() * (y2.minimum(bottom) - y1.maximum(top)).relu()
        iou = intersection / (area + best_area - intersection).clamp(min=EPSILON) * (label == best_label)
        if method == "diou":
            iou = iou - compute_distance_penalty(columns[:4].movedim(0, -1), best[:4].movedim(0, -1)) ** DIOU_EXPONENT
        if method == "soft":
            scores = scores * (iou.square() / -SOFT_SIGMA).exp()
        else:
            scores = torch.where(iou > iou_threshold, scores * (1 - iou) if is_soft else 0, scores)
        return score, index, scores.scatter(1, index, 0)

    run_rounds = _run_rounds_in_graph if is_exporting else _run_rounds
    scores, indices = run_rounds(select_best, scores, min(max_detections, scores.shape[1]))
    if is_soft:
        scores = torch.where(scores >= SOFT_MIN_SCORE, scores, 0)
    return Detections(pick(boxes, indices), scores, pick(labels, indices))


def _apply_nms_per_image(candidates: Detections, iou_threshold: float, max_detections: int) -> Detections:
    """Return the top `max_detections` of the sorted `candidates` after torchvision's NMS, whose time is quadratic.

    A box is suppressed only by earlier ones, so NMS runs on growing prefixes until one has enough boxes left.
    """
    from torchvision.ops import nms  # slow to import, and not needed to list or validate settings

    boxes, scores, labels = candidates
    # Shifting each class to its own area separates the classes. In float64 the shift does not round the IoU.
    class_offset = boxes[scores > 0].abs().max() * 2 + 1 if scores.any() else 0
    shifted_boxes = boxes.double() + labels[..., None].double() * class_offset
    kept_scores = torch.zeros_like(scores)
    for image_index, count in enumerate((scores > 0).sum(dim=1).tolist()):
        length = max_detections
        while True:
            length = min(count, PREFIX_GROWTH * length)
            kept = nms(shifted_boxes[image_index, :length], scores[image_index, :length].double(), iou_threshold)
            if length == count or len(kept) >= max_detections:
                break
        kept_scores[image_index, kept] = scores[image_index, kept]
    return Detections(boxes, kept_scores, labels).select_top(max_detections)


def _run_rounds(select_best: NmsStep, scores: Tensor, num_rounds: int) -> tuple[Tensor, Tensor]:
    kept_scores, kept_indices = [], []
    for _ in range(num_rounds):
        score, index, scores = select_best(scores)
        kept_scores.append(score)
        kept_indices.append(index)
    return torch.cat(kept_scores, dim=1), torch.cat(kept_indices, dim=1)


def _run_rounds_in_graph(select_best: NmsStep, scores: Tensor, num_rounds: int) -> tuple[Tensor, Tensor]:
    """Run the rounds as one loop node that exits when no box remains. Tracing would unroll every round."""

    def should_continue(round_index: Tensor, scores: Tensor, *kept: Tensor) -> Tensor:
        return (round_index < num_rounds) & (scores.max() > 0)

    def run_round(round_index: Tensor, scores: Tensor, kept_scores: Tensor, kept_indices: Tensor) -> tuple[Tensor, ...]:
        score, index, scores = select_best(scores)
        is_current = torch.arange(num_rounds, device=round_index.device) == round_index
        return (
            round_index + 1,
            scores,
            torch.where(is_current, score, kept_scores),
            torch.where(is_current, index, kept_indices),
        )

    empty = scores.new_zeros(scores.shape[0], num_rounds)
    *_, kept_scores, kept_indices = torch.while_loop(
        should_continue, run_round, (scores.new_zeros((), dtype=torch.int64), scores, empty, empty.long())
    )
    return kept_scores, kept_indices
