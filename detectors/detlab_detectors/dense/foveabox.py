"""FoveaBox (Kong et al., 2019): an anchor-free detector whose positives are the central region of a box, its fovea."""

import math
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from detlab_detectors.assignment import IGNORED, assign_by_region, labels_of
from detlab_detectors.boxes import boxes_to_distances, centers, compute_areas, distances_to_boxes, get_box_sizes
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.dense.fovea_align import AlignedNetwork
from detlab_detectors.grid import Grid
from detlab_detectors.losses import masked_sum, smooth_l1_loss, sum_focal_losses
from detlab_detectors.networks.dense_head import (
    STRIDES,
    TOWER_TRAINING,
    DenseHead,
    TowerConfig,
    Towers,
    select_dense_candidates,
)
from detlab_detectors.recipes import COCO_1X
from detlab_detectors.settings import Range, SearchSpace, shape, value
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

LEVEL_SIZES = tuple(4 * stride for stride in STRIDES)  # sqrt(area) of each level's typical box
DISTANCE_UNITS = tuple(2 * stride for stride in STRIDES)
MAX_RATIO = 16  # between a target distance and its unit, either way

RELEASED_RECIPE: dict[str, Any] = {
    **COCO_1X,
    "detector.width": 256,
    "detector.norm": "none",
    "detector.min_fovea": 0.0,
}


class FoveaBoxConfig(TowerConfig):
    """The defaults follow the authors' release, which has no ring. The `paper` recipe is their first version."""

    align: bool = shape(False, "classify from a deformable convolution whose taps follow the predicted box")
    fovea: float = value(0.4, "fraction of a box's width and height whose cells are positive", gt=0, le=1)
    ring: float = value(0.0, "additional fraction whose cells are ignored", ge=0, le=1)
    min_fovea: float = value(8.0, "minimum fovea side, in eighths of a stride; at 8, every fovea has a cell", ge=0)
    eta: float = value(2.0, "a level matches boxes within this ratio of its typical size", ge=math.sqrt(2))
    # Independent of the input size, because a box that spans fewer cells has almost no fovea.
    range_scale: float = value(1.0, "multiplies the levels' size ranges", gt=0)
    alpha: float = 0.4
    gamma: float = 1.5


class FoveaBoxOutputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    log_distances: Tensor  # (B, N, 4) left, top, right, bottom, in each level's unit
    grid: Grid


def encode_log_distances(boxes: Tensor, grid: Grid) -> Tensor:
    """Return the regression targets (B, N, 4) of the cells of `grid` for their matched `boxes` (B, N, 4)."""
    ratios = boxes_to_distances(grid.points(), boxes) / grid.expand_per_level(DISTANCE_UNITS)[:, None]
    return ratios.clamp(1 / MAX_RATIO, MAX_RATIO).log()


class FoveaBox(Detector[FoveaBoxConfig, FoveaBoxOutputs]):
    Config = FoveaBoxConfig
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "fovea": Range(0.25, 0.6),
        "ring": Range(0.0, 0.2),
        "eta": Range(1.5, 3.0),
        "range_scale": Range(0.5, 1.5, log=True),
        "box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.4, 0.7)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": TOWER_TRAINING,
        "paper": {**RELEASED_RECIPE, "detector.fovea": 0.3, "detector.ring": 0.1},
        "released": RELEASED_RECIPE,
        "align": {**RELEASED_RECIPE, "epochs": 24, "clip_norm": 35.0, "detector.norm": "group", "detector.align": True},
    }

    def __init__(self, config: FoveaBoxConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        if config.align:
            self.aligned = AlignedNetwork(config, setup)
            self.resolved_settings["width"] = self.aligned.pyramid.width
        else:
            self.towers = Towers(config, setup)
            self.resolved_settings["width"] = self.towers.width
            self.head = DenseHead(self.towers.width, setup.num_classes)

    def forward(self, images: Tensor) -> FoveaBoxOutputs:
        if self.config.align:
            return FoveaBoxOutputs(*self.aligned(images))
        features = self.towers(images)
        logits, log_distances = self.head(features)
        return FoveaBoxOutputs(logits, log_distances, features.grid)

    def assign_targets(self, grid: Grid, targets: Targets) -> Tensor:
        """Return (B, N): the smallest box in each cell's size range whose fovea contains it; `IGNORED` in a ring."""
        points, values = grid.points(), self.values
        # The ranges of the first and last levels are open-ended.
        min_size = grid.expand_per_level((0, *LEVEL_SIZES[1:])) * values.range_scale / values.eta
        max_size = grid.expand_per_level((*LEVEL_SIZES[:-1], math.inf)) * values.range_scale * values.eta
        min_fovea = grid.expand_per_level(STRIDES)[:, None] * values.min_fovea / 8

        def find_regions(chunk: Targets) -> tuple[Tensor, Tensor]:
            boxes = chunk.boxes[:, :, None]
            x, y = centers(boxes).unbind(-1)
            sides, size = get_box_sizes(boxes), compute_areas(boxes).sqrt()
            dx, dy = (points[:, 0] - x).abs(), (points[:, 1] - y).abs()

            def is_within(region: Tensor) -> Tensor:
                return (dx <= region[..., 0] / 2) & (dy <= region[..., 1] / 2)

            fovea = (sides * values.fovea).maximum(min_fovea).minimum(sides)
            is_in_range = (size >= min_size) & (size <= max_size)
            return is_within(fovea) & is_in_range, is_within(sides * (values.fovea + values.ring)) & is_in_range

        return assign_by_region(find_regions, points, targets)

    def losses(self, outputs: FoveaBoxOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        matched_gt_index = self.assign_targets(outputs.grid, targets)
        positive = matched_gt_index >= 0
        labels = labels_of(matched_gt_index, targets)
        class_losses = sum_focal_losses(outputs.logits, labels, self.values.alpha, self.values.gamma)
        residuals = outputs.log_distances - encode_log_distances(pick(targets.boxes, matched_gt_index), outputs.grid)
        return {
            "class": Term(
                masked_sum(class_losses, matched_gt_index != IGNORED),
                positive.sum() + len(matched_gt_index),
            ),
            "box": Term(masked_sum(smooth_l1_loss(residuals, beta=0.11).sum(dim=-1), positive), positive.sum()),
        }

    def candidates(self, outputs: FoveaBoxOutputs, sizes: Tensor) -> Detections:
        logits, log_distances, grid = outputs
        boxes = distances_to_boxes(grid.points(), log_distances.exp() * grid.expand_per_level(DISTANCE_UNITS)[:, None])
        return select_dense_candidates(logits.sigmoid(), boxes, grid.level_sizes, sizes, self.config)

    def positives(self, outputs: FoveaBoxOutputs, targets: Targets) -> Positives:
        return Positives(outputs.grid.cells(), self.assign_targets(outputs.grid, targets))
