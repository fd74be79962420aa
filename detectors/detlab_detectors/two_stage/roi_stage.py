"""One stage of an R-CNN, for proposals from any source: matching, sampling, losses, box refinement and decoding.

P is the number of proposals per image, and R the number of RoIs. A proposal whose score is 0 is padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from detlab_detectors.anchor_based.anchors import boxes_to_deltas, deltas_to_boxes
from detlab_detectors.anchor_based.matching import IouThresholds, match_boxes
from detlab_detectors.assignment import IGNORED, labels_of
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.losses import background_last_cross_entropy, masked_sum, smooth_l1_loss
from detlab_detectors.settings import DetectorConfig, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Targets, Term, pick
from detlab_detectors.two_stage.roi_head import RoiOutputs
from detlab_detectors.two_stage.sampling import balance_priority, sample_matches

ROI_STD = (0.1, 0.2)


class RoiConfig(DetectorConfig):
    head_norm: bool = shape(True, "normalize hidden layers that are not pretrained, for faster convergence")
    class_agnostic: bool = shape(False, "the RoI head regresses one box for all classes, not one for each")
    rois: int | None = shape(None, "RoIs sampled per image for the RoI head; follows the backbone", ge=1)
    balanced_rois: bool = shape(True, "sample an image's positive RoIs evenly from its boxes")
    box_beta: float = shape(0.0, "beta of the RoI head's smooth L1 loss; 0 is L1", ge=0)
    positive_iou: float = value(0.5, "IoU from which a RoI is positive, and below which negative", gt=0, le=1)
    positive_fraction: float = value(0.5, "maximum fraction of positives among the sampled RoIs", gt=0, le=1)
    class_weight: float = weight()
    box_weight: float = weight()


class SampledRois(NamedTuple):
    boxes: Tensor  # (B, R, 4)
    matched_gt_index: Tensor  # (B, R), `IGNORED` for padding
    proposal_index: Tensor  # (B, R), P or more for a ground-truth box


class RoiStage(NamedTuple):
    """The computations before and after one RoI head. It has no weights, so a detector builds it in each step."""

    config: RoiConfig
    num_rois: int
    positive_iou: Tensor | float
    positive_fraction: Tensor | float
    std: tuple[float, float] = ROI_STD  # units of the center and size deltas
    noise_stream: int = 1

    def match_rois(self, rois: Tensor, targets: Targets) -> Tensor:
        """Return (B, R): the index of the ground-truth box of each of `rois` (B, R, 4), `NEGATIVE` or `IGNORED`."""
        return match_boxes(rois, targets, IouThresholds(self.positive_iou, self.positive_iou))

    def sample_rois(self, proposals: Detections, targets: Targets, noise: Noise) -> SampledRois:
        """Sample up to `num_rois` RoIs per image from `proposals` and the boxes of `targets`."""
        # The ground truth comes last, so that its padding does not shift the other boxes' random numbers.
        boxes = torch.cat([proposals.boxes, targets.boxes], dim=1)
        is_usable = torch.cat([proposals.scores > 0, targets.valid], dim=1)
        matched_gt_index = torch.where(is_usable, self.match_rois(boxes, targets), IGNORED)
        random_priority = noise.uniform(boxes.shape[1], self.noise_stream)
        if self.config.balanced_rois:
            random_priority = balance_priority(random_priority, matched_gt_index, targets.valid.shape[1])
        sampled = sample_matches(matched_gt_index, self.num_rois, self.positive_fraction, random_priority)
        indices = sampled.float().topk(min(self.num_rois, boxes.shape[1]), dim=1).indices
        return SampledRois(
            pick(boxes, indices), pick(torch.where(sampled, matched_gt_index, IGNORED), indices), indices
        )

    def compute_losses(
        self, outputs: RoiOutputs, rois: Tensor, matched_gt_index: Tensor, targets: Targets
    ) -> dict[str, Term]:
        """Return the terms `class` and `box`, both normalized by the number of `rois` that are not `IGNORED`."""
        positive, sampled = matched_gt_index >= 0, matched_gt_index != IGNORED
        labels = labels_of(matched_gt_index, targets)
        deltas = _select_class_deltas(outputs.deltas, labels.clamp(min=0))
        residuals = deltas - boxes_to_deltas(rois, pick(targets.boxes, matched_gt_index), self.std)
        return {
            "class": Term(masked_sum(background_last_cross_entropy(outputs.logits, labels), sampled), sampled.sum()),
            "box": Term(
                masked_sum(smooth_l1_loss(residuals, self.config.box_beta), positive[..., None]), sampled.sum()
            ),
        }

    def refine_proposals(self, outputs: RoiOutputs, proposals: Detections, sizes: Tensor) -> Detections:
        """Return `proposals` regressed by their `outputs`, detached and clipped to `sizes`."""
        return _replace_boxes(proposals, self._regress_boxes(outputs, proposals.boxes), sizes)

    def refine_sampled_proposals(
        self, outputs: RoiOutputs, rois: SampledRois, proposals: Detections, sizes: Tensor
    ) -> Detections:
        """Compute `refine_proposals` from the `outputs` of `rois`. Proposals that were not sampled become padding.

        Each proposal keeps its index, and so its random numbers in the next stage. The order of `rois` could not be
        used for that, since it depends on the padding of the ground truth.
        """
        batch_size, num_proposals = proposals.scores.shape
        boxes = torch.where(rois.matched_gt_index[..., None] != IGNORED, self._regress_boxes(outputs, rois.boxes), 0)
        # Ground-truth boxes are written to an extra last row, which is discarded: the next stage adds them again.
        index = rois.proposal_index.clamp(max=num_proposals)[..., None].expand_as(boxes)
        boxes = boxes.new_zeros(batch_size, num_proposals + 1, 4).scatter(1, index, boxes)
        return _replace_boxes(proposals, boxes[:, :-1], sizes)

    def _regress_boxes(self, outputs: RoiOutputs, rois: Tensor) -> Tensor:
        """Return (B, R, 4), detached: `rois` with the deltas of their most probable foreground class applied."""
        deltas = _select_class_deltas(outputs.deltas.detach(), outputs.logits[..., :-1].argmax(dim=-1))
        return deltas_to_boxes(rois, deltas, self.std)

    def decode_candidates(self, outputs: RoiOutputs, proposals: Detections, sizes: Tensor) -> Detections:
        """Return boxes before NMS, each scored by its class probability times the score of its proposal."""
        scores = outputs.logits.softmax(dim=-1)[..., :-1] * proposals.scores[..., None]
        _, num_proposals, num_classes = scores.shape
        indices, labels, scores = best_pairs(
            scores, [num_proposals], self.config.score_threshold, self.config.max_candidates
        )
        deltas = pick(outputs.deltas.flatten(1, 2), indices * num_classes + labels)
        boxes = deltas_to_boxes(pick(proposals.boxes, indices), deltas, self.std)
        return within_image(Detections(boxes, scores, labels), sizes)


def _select_class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    """Return (B, R, 4): `deltas` (B, R, C, 4) at `labels` (B, R)."""
    return deltas.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]


def _replace_boxes(proposals: Detections, boxes: Tensor, sizes: Tensor) -> Detections:
    """Return `proposals` with `boxes` clipped to `sizes`. An empty or NaN box becomes padding."""
    boxes, scores, labels = within_image(proposals._replace(boxes=boxes), sizes)
    return Detections(torch.where(scores[..., None] > 0, boxes, 0), scores, labels)  # pooling must not index with NaN
