"""SSD (Liu et al., 2016): a one-stage detector that classifies and regresses default boxes at several scales."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from detlab_detectors.anchor_based.anchors import (
    ANCHOR_SEARCH,
    AnchorConfig,
    Shape,
    boxes_to_deltas,
    build_anchor_shapes,
    deltas_to_boxes,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.anchor_based.clustering import fit_anchors
from detlab_detectors.anchor_based.matching import IouThresholds, match_anchors
from detlab_detectors.anchor_based.ssd_maps import SsdMaps, get_ssd_layout, is_vgg
from detlab_detectors.assignment import NEGATIVE, labels_of, select_topk
from detlab_detectors.contract import Detector, InputNeeds, Setup
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.errors import SettingError
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import background_last_cross_entropy, masked_sum, smooth_l1_loss
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

STD = (0.1, 0.2)
VOC_RECIPE: dict[str, Any] = {
    **PAPER_TRAINING,
    "backbone": "vgg16",
    "frozen_stages": -1,
    "image_size": 300,
    "epochs": 240,
    "batch_size": 64,
    "base_lr": 2.5e-4,
    "weight_decay": 5e-4,
    "warmup_steps": 500,
    "decay_at": (160 / 240, 200 / 240),
    "augment.crop": "min_iou",
    "augment.color": 0.5,
    "detector.anchor_source": "paper",
    "detector.max_detections": 200,
}


class SsdConfig(AnchorConfig):
    sizes: tuple[PositiveFloat, ...] | None = shape(
        None, "default box sizes, one per feature map plus one; follows the variant"
    )
    finest_scale: float = value(1.0, "multiplies the size of the finest feature map's default boxes", gt=0)
    positive_iou: float = value(0.5, "IoU from which a default box is positive, and below which negative", gt=0, le=1)
    negative_ratio: float = value(3.0, "hard negatives mined per positive of an image", gt=0)
    class_weight: float = weight()
    box_weight: float = weight()
    score_threshold: float = 0.02
    nms_iou: float = 0.45


class SsdOutputs(NamedTuple):
    logits: Tensor  # (B, N, C + 1) background last
    deltas: Tensor  # (B, N, 4) in units of STD
    grid: Grid


def build_default_shapes(sizes: Sequence[float], anchors_per_cell: Sequence[int]) -> list[list[Shape]]:
    """Return each map's shapes: two squares, a wide and a tall box at 2:1 and, with six per cell, at 3:1."""
    maps = []
    for size, next_size, num_anchors in zip(sizes[:-1], sizes[1:], anchors_per_cell, strict=True):
        squares = build_anchor_shapes([size, math.sqrt(size * next_size)], [1])
        maps.append((squares + build_anchor_shapes([size], [1 / 2, 2, 1 / 3, 3]))[:num_anchors])
    return maps


def compute_multibox_terms(
    class_losses: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    matched_gt_index: Tensor,
    targets: Targets,
    negative_ratio: Tensor,
) -> dict[str, Term]:
    """Return SSD's `class` and `box` terms, from `class_losses` (B, N) and the `deltas` (B, N, 4) of `anchors`.

    `anchors` is (N, 4) or (B, N, 4). Each image keeps its `negative_ratio` hardest negatives per positive.
    """
    positive = matched_gt_index >= 0
    max_count = positive.sum(dim=1, keepdim=True) * negative_ratio
    hard_negatives = select_topk(class_losses.detach(), matched_gt_index == NEGATIVE, max_count)
    residuals = deltas - boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index), STD)
    return {
        "class": Term(masked_sum(class_losses, positive | hard_negatives), positive.sum()),
        "box": Term(masked_sum(smooth_l1_loss(residuals, 1.0), positive[..., None]), positive.sum()),
    }


class Ssd(Detector[SsdConfig, SsdOutputs]):
    Config = SsdConfig
    family = "anchor-based"
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "finest_scale": Range(0.4, 1.5, log=True),
        "positive_iou": Range(0.4, 0.6),
        "negative_ratio": Range(2.0, 5.0),
        "box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.6)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # Each head is one output layer on a wide map, and needs a lower learning rate. The backbone's is as usual.
        "default": {**DEFAULT_TRAINING, "base_lr": 1e-3, "backbone_lr_factor": 0.12},
        "paper": VOC_RECIPE,
        "paper512": {**VOC_RECIPE, "image_size": 512},
    }

    @classmethod
    def needs(cls, config: SsdConfig, backbone: str) -> InputNeeds:
        return InputNeeds(resize="warp", multiple=1, fixed_size=True) if is_vgg(backbone) else InputNeeds()

    @classmethod
    def fit(cls, config: SsdConfig, setup: Setup, box_sizes: Tensor) -> SsdConfig:
        layout = get_ssd_layout(setup)
        sizes = config.sizes or layout.sizes
        if len(sizes) != len(layout.sizes):
            raise SettingError(
                f"detector.sizes has {len(sizes)} sizes, but this SSD variant requires {len(layout.sizes)}."
            )
        return fit_anchors(config, build_default_shapes(sizes, layout.anchors_per_cell), box_sizes)

    def __init__(self, config: SsdConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.layout = get_ssd_layout(setup)
        self.resolved_settings["sizes"] = self.layout.sizes
        self.maps = SsdMaps(setup, self.layout)
        self.heads = nn.ModuleList(
            head_conv(channels, num_anchors * (setup.num_classes + 5))
            for channels, num_anchors in zip(self.maps.channels, self.layout.anchors_per_cell, strict=True)
        )

    def forward(self, images: Tensor) -> SsdOutputs:
        maps = [head(level) for head, level in zip(self.heads, self.maps(images), strict=True)]
        outputs = flatten_maps(maps, self.setup.num_classes + 5)
        return SsdOutputs(outputs[..., 4:], outputs[..., :4], Grid.of(maps, self.layout.strides))

    def get_anchor_shapes(self) -> Tensor:
        shapes = get_anchor_shapes(self.values)
        num_finest = self.layout.anchors_per_cell[0]
        return torch.cat([shapes[:num_finest] * self.values.finest_scale, shapes[num_finest:]])

    def generate_anchors(self, grid: Grid) -> Tensor:
        return generate_anchors(grid, self.get_anchor_shapes(), self.layout.anchors_per_cell)

    def assign_targets(self, anchors: Tensor, grid: Grid, targets: Targets) -> Tensor:
        thresholds = IouThresholds(self.values.positive_iou, self.values.positive_iou)
        return match_anchors(
            anchors, grid, self.layout.anchors_per_cell, targets, thresholds, single_low_quality_match=True
        )

    def losses(self, outputs: SsdOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        anchors = self.generate_anchors(outputs.grid)
        matched_gt_index = self.assign_targets(anchors, outputs.grid, targets)
        class_losses = background_last_cross_entropy(outputs.logits, labels_of(matched_gt_index, targets))
        return compute_multibox_terms(
            class_losses, outputs.deltas, anchors, matched_gt_index, targets, self.values.negative_ratio
        )

    def candidates(self, outputs: SsdOutputs, sizes: Tensor) -> Detections:
        level_sizes = [
            num_cells * num_anchors
            for num_cells, num_anchors in zip(outputs.grid.level_sizes, self.layout.anchors_per_cell, strict=True)
        ]
        scores = outputs.logits.softmax(dim=-1)[..., :-1]
        locations, labels, scores = best_pairs(
            scores, level_sizes, self.config.score_threshold, self.config.max_candidates
        )
        boxes = deltas_to_boxes(self.generate_anchors(outputs.grid)[locations], pick(outputs.deltas, locations), STD)
        return within_image(Detections(boxes, scores, labels), sizes)

    def positives(self, outputs: SsdOutputs, targets: Targets) -> Positives:
        anchors = self.generate_anchors(outputs.grid)
        return Positives(anchors, self.assign_targets(anchors, outputs.grid, targets))
