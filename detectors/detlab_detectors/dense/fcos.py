"""FCOS (Tian et al., 2019): each cell inside a box regresses its distances to the four sides, and its centerness."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from detlab_detectors.assignment import IGNORED, apply_ignore_regions, best_box, labels_of
from detlab_detectors.boxes import (
    EPSILON,
    boxes_to_distances,
    centers,
    compute_areas,
    compute_margins,
    distances_to_boxes,
    get_box_sizes,
)
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import bce_loss, giou_loss, iou_loss, masked_sum, sum_focal_losses
from detlab_detectors.networks.dense_head import (
    STRIDES,
    TOWER_TRAINING,
    DenseHead,
    LevelRangeConfig,
    Towers,
    select_dense_candidates,
)
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.recipes import COCO_1X
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

REGRESSION_RANGES = (0, 64, 128, 256, 512, 1e8)  # bounds on a cell's largest distance, at input size 800
MAX_LOG_DISTANCE = 12.0


class FcosConfig(LevelRangeConfig):
    """The defaults are the authors' improved version. The `paper` recipe is the original one."""

    distances: Literal["relu", "exp"] = shape("relu", "distances are ReLU(output) strides, or exp(output) pixels")
    centerness: Literal["box_tower", "class_tower", "from_distances", "none"] = shape(
        "box_tower", "source of the centerness that weights detection scores"
    )
    center_sampling: bool = shape(True, "only cells near a box's center are positive")
    box_loss: Literal["giou", "iou"] = shape("giou", "1 - GIoU, or -log IoU")
    center_radius: float = value(1.5, "radius of center sampling, in strides", gt=0)
    centerness_weight: float = weight()
    nms_iou: float = 0.6


class FcosOutputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    distances: Tensor  # (B, N, 4) left, top, right, bottom in pixels
    centerness: Tensor | None  # (B, N) logits, where it is learned
    grid: Grid


def compute_centerness(distances: Tensor) -> Tensor:
    """Return the centerness of `distances` (..., 4): 1 at a box's center, decreasing to 0 at its sides."""
    left_top, right_bottom = distances[..., :2], distances[..., 2:]
    ratios = left_top.minimum(right_bottom).clamp(min=0) / left_top.maximum(right_bottom).clamp(min=EPSILON)
    return (ratios[..., 0] * ratios[..., 1]).sqrt()


class Fcos(Detector[FcosConfig, FcosOutputs]):
    Config = FcosConfig
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "range_scale": Range(0.4, 1.5, log=True),
        "center_radius": Range(1.0, 2.5),
        "box_weight": Range(0.5, 2.0, log=True),
        "centerness_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.4, 0.7)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {**TOWER_TRAINING, "detector.nms_iou": 0.5},
        "paper": {
            **COCO_1X,
            "clip_norm": 35.0,
            "detector.width": 256,
            "detector.distances": "exp",
            "detector.centerness": "class_tower",
            "detector.center_sampling": False,
            "detector.box_loss": "iou",
            "detector.range_scale": 1.0,
            "detector.nms_iou": 0.5,
        },
    }

    @classmethod
    def fit(cls, config: FcosConfig, setup: Setup, box_sizes: Tensor) -> FcosConfig:
        return config.fit_range_scale(setup.canvas)

    def __init__(self, config: FcosConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.towers = Towers(config, setup, extra_from="p5")
        self.resolved_settings["width"] = self.towers.width
        # A positive bias keeps the ReLU of every side active.
        self.head = DenseHead(self.towers.width, setup.num_classes, box_bias=2.0 if config.distances == "relu" else 0.0)
        self.centerness_head = head_conv(self.towers.width, 1) if config.centerness.endswith("tower") else None
        self.level_gains = nn.Parameter(torch.ones(len(STRIDES)))

    def forward(self, images: Tensor) -> FcosOutputs:
        features = self.towers(images)
        grid = features.grid
        logits, raw = self.head(features)
        gains = torch.cat([self.level_gains[level].expand(size, 1) for level, size in enumerate(grid.level_sizes)])
        centerness = None
        if self.centerness_head is not None:
            source = features.box_features if self.config.centerness == "box_tower" else features.class_features
            centerness = flatten_maps([self.centerness_head(level) for level in source], 1)[..., 0]
        return FcosOutputs(logits, self.to_pixels(raw * gains, grid), centerness, grid)

    def to_pixels(self, raw: Tensor, grid: Grid) -> Tensor:
        if self.config.distances == "exp":
            return raw.clamp(max=MAX_LOG_DISTANCE).exp()
        return raw.relu() * grid.expand_per_level(STRIDES)[:, None]

    def assign_targets(self, grid: Grid, targets: Targets) -> Tensor:
        """Return (B, N): the index of the smallest box that contains each cell and is in its level's range."""
        points, radius = grid.points(), grid.expand_per_level(STRIDES) * self.values.center_radius
        range_start = grid.expand_per_level(REGRESSION_RANGES[:-1]) * self.values.range_scale
        range_end = grid.expand_per_level(REGRESSION_RANGES[1:]) * self.values.range_scale

        def compute_match_quality(chunk: Targets) -> Tensor:
            boxes = chunk.boxes[:, :, None]
            (x, y), (width, height) = centers(boxes).unbind(-1), get_box_sizes(boxes).unbind(-1)
            dx, dy = (points[:, 0] - x).abs(), (points[:, 1] - y).abs()
            max_distance = torch.maximum(dx + width / 2, dy + height / 2)
            is_match = (
                (compute_margins(points, boxes) > 0) & (max_distance >= range_start) & (max_distance <= range_end)
            )
            if self.config.center_sampling:
                is_match = is_match & (torch.maximum(dx, dy) < radius)
            return torch.where(is_match, -compute_areas(boxes), -torch.inf)

        return apply_ignore_regions(best_box(compute_match_quality, targets, len(points))[1], points, targets)

    def losses(self, outputs: FcosOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        points = outputs.grid.points()
        matched_gt_index = self.assign_targets(outputs.grid, targets)
        positive = matched_gt_index >= 0
        gt_boxes = pick(targets.boxes, matched_gt_index)
        labels = labels_of(matched_gt_index, targets)
        class_losses = sum_focal_losses(outputs.logits, labels, self.values.alpha, self.values.gamma)
        centerness = compute_centerness(boxes_to_distances(points, gt_boxes)) * positive
        box_weights = positive.float() if self.config.centerness == "none" else centerness
        box_loss = giou_loss if self.config.box_loss == "giou" else iou_loss
        box_losses = box_loss(distances_to_boxes(points, outputs.distances), gt_boxes)
        terms = {
            "class": Term(masked_sum(class_losses, matched_gt_index != IGNORED), positive.sum()),
            "box": Term(masked_sum(box_weights * box_losses, positive), box_weights.sum()),
        }
        if outputs.centerness is not None:
            terms["centerness"] = Term(masked_sum(bce_loss(outputs.centerness, centerness), positive), positive.sum())
        return terms

    def candidates(self, outputs: FcosOutputs, sizes: Tensor) -> Detections:
        logits, distances, centerness, grid = outputs
        quality = None
        if centerness is not None:
            quality = centerness.sigmoid()
        elif self.config.centerness == "from_distances":
            quality = compute_centerness(distances)
        boxes = distances_to_boxes(grid.points(), distances)
        return select_dense_candidates(logits.sigmoid(), boxes, grid.level_sizes, sizes, self.config, quality)

    def positives(self, outputs: FcosOutputs, targets: Targets) -> Positives:
        return Positives(outputs.grid.cells(), self.assign_targets(outputs.grid, targets))
