"""RetinaNet (Lin et al., 2017): a one-stage detector on FPN anchors, trained with the focal loss.

Its steps are functions, because FSAF reuses them as one of its two branches.
"""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor

from detlab_detectors.anchor_based.anchors import (
    ANCHOR_SEARCH,
    AnchorConfig,
    boxes_to_deltas,
    build_anchor_shapes,
    deltas_to_boxes,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.anchor_based.clustering import fit_anchors
from detlab_detectors.anchor_based.matching import IouThresholds, match_anchors
from detlab_detectors.assignment import IGNORED, compute_balancing_weights, labels_of
from detlab_detectors.contract import Detector, Setup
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
from detlab_detectors.networks.pyramid import compute_level_scale
from detlab_detectors.recipes import COCO_1X
from detlab_detectors.settings import Range, SearchSpace, Values, shape, value
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

ANCHOR_SIZES = (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3))  # in strides
ANCHOR_RATIOS = (0.5, 1, 2)
ANCHORS_PER_CELL = len(ANCHOR_SIZES) * len(ANCHOR_RATIOS)


class RetinaNetConfig(AnchorConfig, TowerConfig):
    delta_loss: Literal["l1", "smooth_l1"] = shape("l1", "regression loss on the box deltas")
    factored_logits: bool = shape(False, "a cell's anchors share its class logits, and each adds one of its own")
    scaled_levels: bool = shape(False, "the object sizes of the levels shrink with inputs below 800, down to half")
    positive_iou: float = value(0.5, "minimum IoU of a positive anchor", gt=0, le=1)
    ignored_band: float = value(0.1, "anchors within this IoU below `positive_iou` are ignored", ge=0, lt=1)
    balance: float = value(1.0, "0 weights an image's positive anchors equally; 1, its boxes", ge=0, le=1)

    def fit_anchors(self, box_sizes: Tensor, canvas: tuple[int, int]) -> Self:
        """Fit `anchors` to `box_sizes` (G, 2). With `scaled_levels`, a small input's objects get deeper features."""
        sizes = [size * compute_level_scale(canvas) for size in ANCHOR_SIZES] if self.scaled_levels else ANCHOR_SIZES
        levels = [build_anchor_shapes([size * stride for size in sizes], ANCHOR_RATIOS) for stride in STRIDES]
        return fit_anchors(self, levels, box_sizes)


class AnchorOutputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    deltas: Tensor  # (B, N, 4)
    grid: Grid


def build_anchor_head(width: int, config: RetinaNetConfig, setup: Setup) -> DenseHead:
    return DenseHead(width, setup.num_classes, ANCHORS_PER_CELL, factored=config.factored_logits)


def generate_pyramid_anchors(grid: Grid, values: Values) -> Tensor:
    return generate_anchors(grid, get_anchor_shapes(values), [ANCHORS_PER_CELL] * len(STRIDES))


def assign_anchors(grid: Grid, targets: Targets, values: Values) -> Positives:
    """Return the anchors, each with a box index, `NEGATIVE` or `IGNORED`. Every box matches its best anchors."""
    anchors = generate_pyramid_anchors(grid, values)
    thresholds = IouThresholds(values.positive_iou, values.positive_iou - values.ignored_band)
    return Positives(anchors, match_anchors(anchors, grid, [ANCHORS_PER_CELL] * len(STRIDES), targets, thresholds))


def compute_anchor_losses(
    outputs: AnchorOutputs, targets: Targets, config: RetinaNetConfig, values: Values
) -> dict[str, Term]:
    anchors, matched_gt_index, _ = assign_anchors(outputs.grid, targets, values)
    positive = matched_gt_index >= 0
    class_losses = sum_focal_losses(outputs.logits, labels_of(matched_gt_index, targets), values.alpha, values.gamma)
    residuals = outputs.deltas - boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index))
    box_losses = smooth_l1_loss(residuals, beta=0 if config.delta_loss == "l1" else 1 / 9)
    weights = compute_balancing_weights(matched_gt_index, targets.valid.shape[1], values.balance)
    divisor = positive.sum(dim=1).clamp(min=1).sum()
    return {
        "class": Term(masked_sum(weights * class_losses, matched_gt_index != IGNORED), divisor),
        "box": Term(masked_sum(weights * box_losses.sum(dim=-1), positive), divisor),
    }


def decode_anchor_candidates(
    outputs: AnchorOutputs, sizes: Tensor, config: RetinaNetConfig, values: Values
) -> Detections:
    boxes = deltas_to_boxes(generate_pyramid_anchors(outputs.grid, values), outputs.deltas)
    level_sizes = [num_cells * ANCHORS_PER_CELL for num_cells in outputs.grid.level_sizes]
    return select_dense_candidates(outputs.logits.sigmoid(), boxes, level_sizes, sizes, config)


class RetinaNet(Detector[RetinaNetConfig, AnchorOutputs]):
    Config = RetinaNetConfig
    family = "anchor-based"
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "positive_iou": Range(0.4, 0.6),
        "alpha": Range(0.2, 0.5),
        "gamma": Range(1.0, 2.5),
        "box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.4, 0.7)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {
            **TOWER_TRAINING,
            "detector.factored_logits": True,
            "detector.scaled_levels": True,
            "detector.nms_iou": 0.45,
        },
        "paper": {
            **COCO_1X,
            "detector.width": 256,
            "detector.norm": "none",
            "detector.anchor_source": "paper",
            "detector.delta_loss": "smooth_l1",
            "detector.balance": 0.0,
        },
    }

    @classmethod
    def fit(cls, config: RetinaNetConfig, setup: Setup, box_sizes: Tensor) -> RetinaNetConfig:
        return config.fit_anchors(box_sizes, setup.canvas)

    def __init__(self, config: RetinaNetConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.towers = Towers(config, setup)
        self.resolved_settings["width"] = self.towers.width
        self.head = build_anchor_head(self.towers.width, config, setup)

    def forward(self, images: Tensor) -> AnchorOutputs:
        features = self.towers(images)
        logits, deltas = self.head(features)
        return AnchorOutputs(logits, deltas, features.grid)

    def losses(self, outputs: AnchorOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        return compute_anchor_losses(outputs, targets, self.config, self.values)

    def candidates(self, outputs: AnchorOutputs, sizes: Tensor) -> Detections:
        return decode_anchor_candidates(outputs, sizes, self.config, self.values)

    def positives(self, outputs: AnchorOutputs, targets: Targets) -> Positives:
        return assign_anchors(outputs.grid, targets, self.values)
