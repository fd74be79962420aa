"""The base of YOLOv5 and YOLOv7: bounded box sizes, matching by size ratio, and objectness that predicts the CIoU."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.anchors import ANCHOR_SEARCH, get_anchor_shapes
from detlab_detectors.anchor_based.auto_anchor import improve_anchors
from detlab_detectors.anchor_based.clustering import replace_anchors
from detlab_detectors.anchor_based.pairs import Pairs, match_by_ratio
from detlab_detectors.anchor_based.yolo import (
    DARKNET_TRAINING,
    STRIDES,
    YoloBase,
    YoloBaseConfig,
    YoloOutputs,
    expand_per_anchor,
)
from detlab_detectors.assignment import find_ignored_points
from detlab_detectors.boxes import centers, compute_ciou
from detlab_detectors.contract import Setup
from detlab_detectors.losses import bce_loss, masked_sum, one_hot
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.path_aggregation import PathAggregation
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Noise, Positives, Targets, Term, pick

LEVEL_OBJECTNESS_WEIGHTS = (4.0, 1.0, 0.4)
PRIOR_NUM_OBJECTS = 8  # per image, for the initial objectness
# The published loss weights and learning rate are for a loss that is summed over 64 images of 640 x 640, in 80 classes.
NOMINAL_BATCH_SIZE, NOMINAL_AREA, NOMINAL_NUM_CLASSES = 64, 640 * 640, 80

DEFAULT_RATIO_TRAINING: dict[str, Any] = {
    **DEFAULT_TRAINING,
    # Fitted anchors are close to their boxes. At the published ratio, the most common size matches on every level and
    # outnumbers the pairs of rare small objects.
    "detector.anchor_ratio_threshold": 2.0,
    "detector.object_weight": 3.0,
    "detector.nms_iou": 0.45,
}
SMALL_MODEL_TRAINING: dict[str, Any] = {
    **DARKNET_TRAINING,
    "image_size": "640x640",
    "epochs": 300,
    "base_lr": 0.01 / 4,
    "momentum": 0.937,
    "schedule": "cosine",
    "warmup_steps": 5545,  # 3 epochs on COCO
    "ema": True,
    "augment.mosaic": 1.0,
    "augment.scale": (0.5, 1.5),
    "augment.scale_distribution": "uniform",
    "augment.translate": 0.1,
    "augment.color": 0.4,
    "detector.max_detections": 300,
}
LARGE_MODEL_TRAINING: dict[str, Any] = {
    **SMALL_MODEL_TRAINING,
    "augment.scale": (0.1, 1.9),
    "augment.mixup": 0.1,
    "detector.object_weight": 0.7,
    "detector.class_weight": 0.3,
}


class RatioYoloConfig(YoloBaseConfig):
    width: int | None = shape(None, "channels of the neck at stride 32; follows `variant`", ge=64, multiple_of=64)
    neck_depth: int | None = shape(None, "3x3 convolutions in each block of the neck; follows `variant`", ge=0)
    auto_anchor: bool = shape(True, "evolve new anchors if those of `anchor_source` match at most 98% of the boxes")
    anchor_ratio_threshold: float = value(
        4.0, "an anchor matches a box if their sides differ by less than this factor", gt=1, le=4
    )
    box_weight: float = weight(0.05)
    object_weight: float = weight(1.0)
    class_weight: float = weight(0.5)
    score_threshold: float = 0.001
    nms_iou: float = 0.6


class RatioYolo[ConfigT: RatioYoloConfig](YoloBase[ConfigT]):
    center_ranges = (2.0, 2.0, 2.0)  # a cell also predicts centers in the nearer half of each neighbor
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "anchor_scale": Range(0.7, 1.4, log=True),
        "anchor_ratio_threshold": Range(2.0, 4.0),
        "box_weight": Range(0.02, 0.2, log=True),
        "object_weight": Range(0.3, 3.0, log=True),
        "class_weight": Range(0.2, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.5, 0.7)}
    backbone: Backbone
    neck: PathAggregation
    heads: nn.ModuleList

    @classmethod
    def fit(cls, config: ConfigT, setup: Setup, box_sizes: Tensor) -> ConfigT:
        fitted = super().fit(config, setup, box_sizes)
        if config.anchors is not None or not config.auto_anchor:
            return fitted
        shapes = improve_anchors(box_sizes, torch.tensor(fitted.anchors), config.anchor_ratio_threshold)
        return replace_anchors(fitted, shapes)

    def resolve_neck_size(self, variant_width: int, variant_depth: int) -> tuple[int, int]:
        """Return and record the settings `width` and `neck_depth`, which default to those of the variant."""
        width = self.config.width or variant_width
        depth = variant_depth if self.config.neck_depth is None else self.config.neck_depth
        self.resolved_settings |= {"width": width, "neck_depth": depth}
        return width, depth

    def build_output_layers(self) -> list[nn.Conv2d]:
        """Return a layer for each level of `neck`, with the published initial odds of an object and of a class."""
        object_odds = [PRIOR_NUM_OBJECTS * stride**2 / math.prod(self.setup.canvas) for stride in STRIDES]
        class_odds = 0.6 / (self.setup.num_classes - 0.99999)
        return [
            self.build_output_layer(channels, odds / (1 + odds), class_odds / (1 + class_odds))
            for channels, odds in zip(self.neck.channels, object_odds, strict=True)
        ]

    def forward(self, images: Tensor) -> YoloOutputs:
        levels = self.neck(self.backbone(images))
        return self.flatten_outputs([head(level) for head, level in zip(self.heads, levels, strict=True)])

    def decode_size_factors(self, raw_sizes: Tensor) -> Tensor:
        return (2 * raw_sizes.sigmoid()).square()

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.setup.num_classes > 1 else torch.ones_like(logits)

    def assign_targets(self, outputs: YoloOutputs, targets: Targets) -> Pairs:
        """Return the positive pairs."""
        shapes = get_anchor_shapes(self.values)
        return match_by_ratio(outputs.grid, shapes, targets, self.values.anchor_ratio_threshold)

    def losses(self, outputs: YoloOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        """Return `object`, and a `box` and a `class` term for each level, since each is a mean over its own pairs."""
        pairs = self.assign_targets(outputs, targets)
        ciou = compute_ciou(pick(self.decode_boxes(outputs), pairs.locations), pick(targets.boxes, pairs.gt_index))
        num_classes = self.setup.num_classes
        class_targets = one_hot(pick(targets.labels, pairs.gt_index), num_classes)
        class_losses = bce_loss(pick(outputs.raw, pairs.locations)[..., 5:], class_targets).mean(dim=-1)
        pair_losses = {"box": 1 - ciou, "class": class_losses} if num_classes > 1 else {"box": 1 - ciou}
        pair_strides = self.generate_anchors(outputs.grid)[1][pairs.locations, 0]
        level_masks = {stride: pairs.valid & (pair_strides == stride) for stride in STRIDES}
        terms = {
            f"{name}_stride{stride}": Term(masked_sum(losses, mask), mask.sum())
            for name, losses in pair_losses.items()
            for stride, mask in level_masks.items()
        }
        return terms | {"object": self.compute_objectness_term(outputs, targets, pairs, ciou.detach())}

    def compute_objectness_term(self, outputs: YoloOutputs, targets: Targets, pairs: Pairs, ciou: Tensor) -> Term:
        """Return the weighted sum of the levels' mean losses. A location's target is the best `ciou` of its `pairs`."""
        raw, grid = outputs
        best_ciou = pairs.reduce_max(ciou.clamp(min=0), raw.shape[1], fill=-1)
        is_trained = (best_ciou >= 0) | ~find_ignored_points(centers(self.generate_anchors(grid)[0]), targets)
        level_weights = [
            level_weight / (num_cells * self.anchors_per_cell)
            for level_weight, num_cells in zip(LEVEL_OBJECTNESS_WEIGHTS, grid.level_sizes, strict=True)
        ]
        weights = expand_per_anchor(grid, level_weights, self.anchors_per_cell)
        total = masked_sum(weights * bce_loss(raw[..., 4], best_ciou.clamp(min=0)), is_trained)
        return Term(total, raw.new_full((), len(raw)))

    def get_loss_weight(self, term: str) -> Tensor | float:
        name = term.partition("_stride")[0]
        factors = {
            "object": self.setup.canvas[0] * self.setup.canvas[1] / NOMINAL_AREA,
            "class": self.setup.num_classes / NOMINAL_NUM_CLASSES,
        }
        return NOMINAL_BATCH_SIZE * factors.get(name, 1.0) * super().get_loss_weight(name)

    def positives(self, outputs: YoloOutputs, targets: Targets) -> Positives:
        anchors = self.generate_anchors(outputs.grid)[0]
        return Positives(anchors, self.assign_targets(outputs, targets).assign_smallest_box(targets, len(anchors)))
