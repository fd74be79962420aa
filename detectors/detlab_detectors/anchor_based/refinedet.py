"""RefineDet (Zhang et al., 2018): a one-stage detector that regresses its anchors twice.

The anchor refinement module (ARM) scores and regresses the anchors. The object detection module (ODM) classifies and
regresses the refined anchors. Both are trained with SSD's matching, mining and loss.
"""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.anchors import (
    ANCHOR_SEARCH,
    AnchorConfig,
    build_anchor_shapes,
    deltas_to_boxes,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.anchor_based.clustering import fit_anchors
from detlab_detectors.anchor_based.matching import IouThresholds, match_anchors, match_boxes
from detlab_detectors.anchor_based.refinedet_maps import STRIDES, SourceMaps, TransferConnections
from detlab_detectors.anchor_based.ssd import STD, VOC_RECIPE, compute_multibox_terms
from detlab_detectors.anchor_based.ssd_maps import is_vgg
from detlab_detectors.assignment import IGNORED, NEGATIVE, labels_of
from detlab_detectors.contract import Detector, InputNeeds, Setup
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import background_last_cross_entropy, bce_loss
from detlab_detectors.networks.dense_head import select_dense_candidates
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term

ANCHOR_SIZE = 4  # in strides
RATIOS = (0.5, 1.0, 2.0)
ANCHORS_PER_CELL = (len(RATIOS),) * len(STRIDES)

PAPER_RECIPE: dict[str, Any] = {
    **VOC_RECIPE,
    "image_size": 320,
    "epochs": 232,  # 120,000 steps on the 16,551 images of VOC2007 and VOC2012
    "batch_size": 32,
    "base_lr": 5e-4,
    "decay_at": (80 / 120, 100 / 120),
    "detector.width": 256,
    "detector.norm": "none",
    "detector.max_detections": 500,
}


class RefineDetConfig(AnchorConfig):
    """The `arm_` settings are those of the anchor refinement module. Their counterparts are the ODM's."""

    width: int | None = shape(None, "channels of the transfer connections; follows the backbone", ge=8, multiple_of=8)
    norm: Literal["group", "none"] = shape("group", "normalization in the transfer connections")
    arm_iou: float = value(0.5, "IoU from which an anchor is positive, and below which negative", gt=0, le=1)
    positive_iou: float = value(
        0.5, "IoU from which a refined anchor is positive, and below which negative", gt=0, le=1
    )
    objectness_threshold: float = value(
        0.01, "anchors of lower objectness are neither mined as negatives of the second stage nor decoded", ge=0, lt=1
    )
    negative_ratio: float = value(3.0, "hard negatives mined per positive of an image, in each stage", gt=0)
    arm_class_weight: float = weight()
    arm_box_weight: float = weight()
    class_weight: float = weight()
    box_weight: float = weight()
    score_threshold: float = 0.01
    nms_iou: float = 0.45


class RefineDetOutputs(NamedTuple):
    arm_logits: Tensor  # (B, N) objectness
    arm_deltas: Tensor  # (B, N, 4) from the anchors, in units of STD
    logits: Tensor  # (B, N, C + 1) background last
    deltas: Tensor  # (B, N, 4) from the refined anchors, in units of STD
    grid: Grid


class RefineDet(Detector[RefineDetConfig, RefineDetOutputs]):
    Config = RefineDetConfig
    family = "anchor-based"
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "objectness_threshold": Range(0.001, 0.1, log=True),
        "positive_iou": Range(0.5, 0.6),
        "arm_class_weight": Range(0.5, 2.0, log=True),
        "arm_box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.6)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # As in SSD, the ARM's heads are output layers on wide maps, and need a lower learning rate than the usual.
        "default": {**DEFAULT_TRAINING, "base_lr": 2e-3, "backbone_lr_factor": 0.06},
        "paper": PAPER_RECIPE,
        "paper512": {**PAPER_RECIPE, "image_size": 512},
    }

    @classmethod
    def needs(cls, config: RefineDetConfig, backbone: str) -> InputNeeds:
        return InputNeeds(resize="warp", multiple=STRIDES[-1]) if is_vgg(backbone) else InputNeeds()

    @classmethod
    def fit(cls, config: RefineDetConfig, setup: Setup, box_sizes: Tensor) -> RefineDetConfig:
        paper_shapes = [build_anchor_shapes([ANCHOR_SIZE * stride], RATIOS) for stride in STRIDES]
        return fit_anchors(config, paper_shapes, box_sizes)

    def __init__(self, config: RefineDetConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.maps = SourceMaps(setup)
        width = self.resolved_settings["width"] = config.width or self.maps.backbone.head_width
        self.transfer = TransferConnections(self.maps.channels, width, group_norm=config.norm == "group")
        # The objectness starts at 0.5. At the usual prior of 0.01, half of the anchors would start filtered.
        self.arm_heads = nn.ModuleList(head_conv(channels, len(RATIOS) * 5) for channels in self.maps.channels)
        self.odm_heads = nn.ModuleList(head_conv(width, len(RATIOS) * (setup.num_classes + 5)) for _ in STRIDES)

    def forward(self, images: Tensor) -> RefineDetOutputs:
        sources = self.maps(images)
        arm_maps = [head(level) for head, level in zip(self.arm_heads, sources, strict=True)]
        odm_maps = [head(level) for head, level in zip(self.odm_heads, self.transfer(sources), strict=True)]
        arm, odm = flatten_maps(arm_maps, 5), flatten_maps(odm_maps, self.setup.num_classes + 5)
        return RefineDetOutputs(arm[..., 4], arm[..., :4], odm[..., 4:], odm[..., :4], Grid.of(sources, STRIDES))

    def generate_anchors(self, grid: Grid) -> Tensor:
        return generate_anchors(grid, get_anchor_shapes(self.values), ANCHORS_PER_CELL)

    def refine_anchors(self, anchors: Tensor, outputs: RefineDetOutputs) -> tuple[Tensor, Tensor]:
        """Return the refined `anchors` (B, N, 4) without gradient, and a (B, N) mask of those that the ARM rejects."""
        is_filtered = outputs.arm_logits.sigmoid() < self.values.objectness_threshold
        return deltas_to_boxes(anchors, outputs.arm_deltas.detach(), STD), is_filtered

    def assign_arm_targets(self, anchors: Tensor, grid: Grid, targets: Targets) -> Tensor:
        thresholds = IouThresholds(self.values.arm_iou, self.values.arm_iou)
        return match_anchors(anchors, grid, ANCHORS_PER_CELL, targets, thresholds, single_low_quality_match=True)

    def assign_odm_targets(self, refined_anchors: Tensor, is_filtered: Tensor, targets: Targets) -> Tensor:
        """Return (B, N): the matches of `refined_anchors`, with `IGNORED` for the negatives where `is_filtered`."""
        thresholds = IouThresholds(self.values.positive_iou, self.values.positive_iou)
        matched_gt_index = match_boxes(refined_anchors, targets, thresholds, single_low_quality_match=True)
        return torch.where(is_filtered & (matched_gt_index == NEGATIVE), IGNORED, matched_gt_index)

    def losses(self, outputs: RefineDetOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        anchors, ratio = self.generate_anchors(outputs.grid), self.values.negative_ratio
        arm_gt_index = self.assign_arm_targets(anchors, outputs.grid, targets)
        arm_losses = bce_loss(outputs.arm_logits, arm_gt_index >= 0)
        arm_terms = compute_multibox_terms(arm_losses, outputs.arm_deltas, anchors, arm_gt_index, targets, ratio)

        refined_anchors, is_filtered = self.refine_anchors(anchors, outputs)
        odm_gt_index = self.assign_odm_targets(refined_anchors, is_filtered, targets)
        odm_losses = background_last_cross_entropy(outputs.logits, labels_of(odm_gt_index, targets))
        odm_terms = compute_multibox_terms(odm_losses, outputs.deltas, refined_anchors, odm_gt_index, targets, ratio)
        return {"arm_class": arm_terms["class"], "arm_box": arm_terms["box"], **odm_terms}

    def candidates(self, outputs: RefineDetOutputs, sizes: Tensor) -> Detections:
        refined_anchors, is_filtered = self.refine_anchors(self.generate_anchors(outputs.grid), outputs)
        scores = torch.where(is_filtered[..., None], 0, outputs.logits.softmax(dim=-1)[..., :-1])
        boxes = deltas_to_boxes(refined_anchors, outputs.deltas, STD)
        level_sizes = [num_cells * len(RATIOS) for num_cells in outputs.grid.level_sizes]
        return select_dense_candidates(scores, boxes, level_sizes, sizes, self.config)

    def positives(self, outputs: RefineDetOutputs, targets: Targets) -> Positives:
        """Return the ARM's assignment. The ODM's depends on the weights."""
        anchors = self.generate_anchors(outputs.grid)
        return Positives(anchors, self.assign_arm_targets(anchors, outputs.grid, targets))
