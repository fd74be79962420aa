"""The base of the R-CNNs with an RPN: anchors are regressed to proposals, and proposals to detections."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from detlab_detectors.anchor_based.anchors import (
    ANCHOR_SEARCH,
    AnchorConfig,
    boxes_to_deltas,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.anchor_based.matching import IouThresholds, match_anchors
from detlab_detectors.assignment import IGNORED, compute_balancing_weights
from detlab_detectors.contract import Detector
from detlab_detectors.grid import Grid
from detlab_detectors.losses import bce_loss, masked_sum, smooth_l1_loss
from detlab_detectors.settings import Range, SearchSpace, decoding, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick
from detlab_detectors.two_stage.roi_head import RoiHead
from detlab_detectors.two_stage.roi_stage import RoiConfig, RoiStage
from detlab_detectors.two_stage.rpn import PreNmsProposals, RpnHead, select_pre_nms_proposals, suppress_proposals
from detlab_detectors.two_stage.sampling import sample_matches

ANCHOR_RATIOS = (0.5, 1.0, 2.0)
RPN_SAMPLES, RPN_POSITIVE_FRACTION = 256, 0.5


class TwoStageConfig(RoiConfig, AnchorConfig):
    border_anchors: bool = shape(True, "also train anchors that cross the image border")
    smallest_proposal: float = shape(0.0, "a proposal's width and height must exceed this, in input pixels", ge=0)
    train_shortlist: int = shape(1000, "pre-NMS proposals per level in training", ge=1)
    train_proposals: int = shape(1000, "post-NMS proposals per image in training", ge=1)
    rpn_box_beta: float = shape(0.0, "beta of the RPN's smooth L1 loss; 0 is L1", ge=0)
    rpn_positive_iou: float = value(0.7, "minimum IoU of a positive anchor", gt=0, le=1)
    rpn_negative_iou: float = value(0.3, "IoU below which an anchor is negative", gt=0, le=1)
    rpn_rescue_iou: float = value(0.3, "minimum IoU at which a box also matches its best anchors", ge=0, le=1)
    rpn_balance: float = value(0.0, "0 weights an image's positive anchors equally; 1, its boxes", ge=0, le=1)
    rpn_class_weight: float = weight()
    rpn_box_weight: float = weight()
    test_shortlist: int = decoding(1000, "pre-NMS proposals per level at inference; grows with max_detections", ge=1)
    test_proposals: int = decoding(1000, "post-NMS proposals per image at inference; grows with max_detections", ge=1)
    objectness_power: float = decoding(
        0.0, "scores are multiplied by the proposal's objectness to this power", ge=0, le=1
    )

    def get_object_limits(self) -> dict[str, int]:
        return super().get_object_limits() | {
            "test_shortlist": self.scale_limit("test_shortlist", per_detection=5),
            "test_proposals": self.scale_limit("test_proposals", per_detection=2),
        }


class TwoStageOutputs(NamedTuple):
    logits: Tensor  # (B, N) objectness
    deltas: Tensor  # (B, N, 4)
    maps: list[Tensor]  # inputs of the second stage
    grid: Grid
    canvas: tuple[int, int]

    def get_canvas_sizes(self) -> Tensor:
        """Return `canvas` as (1, 2) on the device, without a copy from the host."""
        return torch.stack([self.deltas.new_full((1,), side) for side in self.canvas], dim=1)


class TwoStage[ConfigT: TwoStageConfig](Detector[ConfigT, TwoStageOutputs]):
    """`losses` runs the first stage, NMS and the second stage. NMS synchronizes with the host only on a CPU."""

    family = "two-stage"
    memory_follows_pixels = False
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "rpn_positive_iou": Range(0.5, 0.7),
        "positive_fraction": Range(0.25, 0.5),
        "rpn_box_weight": Range(0.5, 2.0, log=True),
        "box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.6), "objectness_power": Range(0.0, 1.0)}
    strides: tuple[int, ...]
    anchors_per_cell: ClassVar[int]
    rois_per_image: int
    rpn: RpnHead
    roi_head: RoiHead

    @abstractmethod
    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return one feature map for each of `strides`."""

    @abstractmethod
    def pool_roi_features(self, maps: list[Tensor], rois: Tensor) -> Tensor:
        """Return (B * R, size, size, channels) for `rois` (B, R, 4)."""

    def forward(self, images: Tensor) -> TwoStageOutputs:
        maps = self.extract_features(images)
        logits, deltas = self.rpn(maps)
        return TwoStageOutputs(logits, deltas, maps, Grid.of(maps, self.strides), (images.shape[2], images.shape[3]))

    def losses(self, outputs: TwoStageOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        terms, pre_nms = self.run_first_stage(outputs, targets, noise)
        proposals = self.generate_proposals(pre_nms)
        return {**terms, **self.run_second_stage(outputs, proposals, targets, noise)}

    def run_first_stage(
        self, outputs: TwoStageOutputs, targets: Targets, noise: Noise
    ) -> tuple[dict[str, Term], PreNmsProposals]:
        """Return the RPN's loss terms and its proposals before NMS."""
        anchors = self.generate_anchors(outputs.grid)
        matched_gt_index = self.assign_targets(anchors, outputs.grid, targets, outputs.canvas)
        sampled = sample_matches(matched_gt_index, RPN_SAMPLES, RPN_POSITIVE_FRACTION, noise.uniform(len(anchors)))
        return (
            self.compute_rpn_losses(outputs, anchors, torch.where(sampled, matched_gt_index, IGNORED), targets),
            self.select_pre_nms_proposals(outputs, anchors, outputs.get_canvas_sizes(), self.config.train_shortlist),
        )

    def generate_proposals(self, pre_nms: PreNmsProposals) -> Detections:
        return suppress_proposals(pre_nms, self.config.train_proposals)

    def build_roi_stage(self) -> RoiStage:
        return RoiStage(self.config, self.rois_per_image, self.values.positive_iou, self.values.positive_fraction)

    def run_second_stage(
        self, outputs: TwoStageOutputs, proposals: Detections, targets: Targets, noise: Noise
    ) -> dict[str, Term]:
        """Return the loss terms of the RoIs sampled from `proposals`."""
        stage = self.build_roi_stage()
        rois = stage.sample_rois(proposals, targets, noise)
        roi_outputs = self.roi_head(self.pool_roi_features(outputs.maps, rois.boxes), rois.boxes)
        return stage.compute_losses(roi_outputs, rois.boxes, rois.matched_gt_index, targets)

    def generate_anchors(self, grid: Grid) -> Tensor:
        return generate_anchors(grid, get_anchor_shapes(self.values), [self.anchors_per_cell] * len(self.strides))

    def assign_targets(self, anchors: Tensor, grid: Grid, targets: Targets, canvas: tuple[int, int]) -> Tensor:
        values, anchors_per_cell = self.values, [self.anchors_per_cell] * len(self.strides)
        thresholds = IouThresholds(values.rpn_positive_iou, values.rpn_negative_iou, values.rpn_rescue_iou)
        border = None if self.config.border_anchors else canvas
        return match_anchors(anchors, grid, anchors_per_cell, targets, thresholds, canvas=border)

    def compute_rpn_losses(
        self, outputs: TwoStageOutputs, anchors: Tensor, matched_gt_index: Tensor, targets: Targets
    ) -> dict[str, Term]:
        """Return the RPN's loss terms. Unsampled anchors must be `IGNORED` in `matched_gt_index`."""
        positive, sampled = matched_gt_index >= 0, matched_gt_index != IGNORED
        residuals = outputs.deltas - boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index))
        weights = compute_balancing_weights(matched_gt_index, targets.valid.shape[1], self.values.rpn_balance)
        box_losses = weights[..., None] * smooth_l1_loss(residuals, self.config.rpn_box_beta)
        return {
            "rpn_class": Term(masked_sum(weights * bce_loss(outputs.logits, positive), sampled), sampled.sum()),
            "rpn_box": Term(masked_sum(box_losses, positive[..., None]), sampled.sum()),
        }

    def select_pre_nms_proposals(
        self, outputs: TwoStageOutputs, anchors: Tensor, sizes: Tensor, max_proposals: int
    ) -> PreNmsProposals:
        level_sizes = [num_cells * self.anchors_per_cell for num_cells in outputs.grid.level_sizes]
        return select_pre_nms_proposals(
            outputs.logits, outputs.deltas, anchors, level_sizes, sizes, max_proposals, self.config.smallest_proposal
        )

    def candidates(self, outputs: TwoStageOutputs, sizes: Tensor) -> Detections:
        limits = self.config.get_object_limits()
        pre_nms = self.select_pre_nms_proposals(
            outputs, self.generate_anchors(outputs.grid), sizes, limits["test_shortlist"]
        )
        # A proposal that cannot reach the threshold would only suppress others that cannot.
        can_detect = self._compute_score_factors(pre_nms.scores) > self.config.score_threshold
        proposals = suppress_proposals(pre_nms._replace(scores=pre_nms.scores * can_detect), limits["test_proposals"])
        if proposals.scores.is_cpu and not torch.compiler.is_compiling():  # elsewhere, shapes must not depend on data
            proposals = proposals.select_top(max(1, int(proposals.scores.count_nonzero(dim=1).max())))
        proposals = proposals._replace(scores=self._compute_score_factors(proposals.scores))
        return self.decode_proposals(outputs.maps, proposals, sizes)

    def _compute_score_factors(self, objectness: Tensor) -> Tensor:
        # The second stage rarely trains on the unusual shapes that the RPN rejects, and can be overconfident on them.
        return (objectness > 0) * objectness**self.config.objectness_power

    def decode_proposals(self, maps: list[Tensor], proposals: Detections, sizes: Tensor) -> Detections:
        """Run the second stage on all `proposals`, whose scores multiply the class probabilities."""
        roi_outputs = self.roi_head(self.pool_roi_features(maps, proposals.boxes), proposals.boxes)
        return self.build_roi_stage().decode_candidates(roi_outputs, proposals, sizes)

    def positives(self, outputs: TwoStageOutputs, targets: Targets) -> Positives:
        anchors = self.generate_anchors(outputs.grid)
        return Positives(anchors, self.assign_targets(anchors, outputs.grid, targets, outputs.canvas))
