"""The head of RetinaNet, FCOS, FSAF and FoveaBox: two towers on an FPN, their settings, and decoding."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn

from detlab_detectors.contract import Setup
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import prior_logit
from detlab_detectors.networks.pyramid import FeaturePyramid, Tower, compute_level_scale, head_conv
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import DetectorConfig, shape, value, weight
from detlab_detectors.tensors import Detections, pick

STRIDES = (8, 16, 32, 64, 128)
# Untrained towers output nearly the same value at every cell, and deep ones stay so for much of a short run.
TOWER_TRAINING: dict[str, Any] = {**DEFAULT_TRAINING, "detector.tower_depth": 2}


class TowerConfig(DetectorConfig):
    width: int | None = shape(None, "channels of the FPN and towers; follows the backbone", ge=8, multiple_of=8)
    tower_depth: int = shape(4, "convolutions in each tower", ge=1)
    norm: Literal["group", "none"] = shape("group", "normalization in the towers; short runs need it")
    alpha: float = value(0.25, "focal loss: weight of positives", gt=0, lt=1)
    gamma: float = value(2.0, "focal loss: exponent that down-weights easy examples", ge=0)
    class_weight: float = weight()
    box_weight: float = weight()


class LevelRangeConfig(TowerConfig):
    """The settings of detectors that assign a range of object sizes to each level."""

    range_scale: float | None = value(None, "multiplies the levels' size ranges; follows the input size", gt=0)

    def fit_range_scale(self, canvas: tuple[int, int]) -> Self:
        return self.model_copy(update={"range_scale": self.range_scale or compute_level_scale(canvas)})


class TowerFeatures(NamedTuple):
    class_features: list[Tensor]  # (B, width, h, w) on each level
    box_features: list[Tensor]
    grid: Grid


class Towers(nn.Module):
    """An FPN with a classification tower and a regression tower, both shared by all levels."""

    def __init__(self, config: TowerConfig, setup: Setup, extra_from: Literal["c5", "p5"] = "c5") -> None:
        super().__init__()
        self.pyramid = FeaturePyramid(setup, STRIDES, config.width, extra_from)
        self.width = self.pyramid.width
        self.for_class = Tower(self.width, config.tower_depth, group_norm=config.norm == "group")
        self.for_box = Tower(self.width, config.tower_depth, group_norm=config.norm == "group")

    def forward(self, images: Tensor) -> TowerFeatures:
        levels = self.pyramid(images)
        return TowerFeatures(
            [self.for_class(level) for level in levels],
            [self.for_box(level) for level in levels],
            Grid.of(levels, STRIDES),
        )


class DenseHead(nn.Module):
    """Predicts class logits (B, N, C) and box outputs (B, N, 4), with `anchors_per_cell` locations per cell.

    If `factored`, a logit is the sum of the cell's logit for the class and its logit for the anchor. Every positive
    then trains its class for all anchor shapes.
    """

    def __init__(
        self, width: int, num_classes: int, anchors_per_cell: int = 1, box_bias: float = 0.0, factored: bool = False
    ) -> None:
        super().__init__()
        self.num_classes, self.anchors_per_cell = num_classes, anchors_per_cell
        self.classes = head_conv(width, num_classes * (1 if factored else anchors_per_cell), bias=prior_logit(0.01))
        self.boxes = head_conv(width, anchors_per_cell * 4, bias=box_bias)
        self.anchors = head_conv(width, anchors_per_cell) if factored else None

    def forward(self, features: TowerFeatures) -> tuple[Tensor, Tensor]:
        logits = flatten_maps([self.classes(level) for level in features.class_features], self.num_classes)
        if self.anchors is not None:
            anchor_logits = flatten_maps(
                [self.anchors(level) for level in features.class_features], self.anchors_per_cell
            )
            logits = (logits[:, :, None] + anchor_logits[..., None]).flatten(1, 2)
        return logits, flatten_maps([self.boxes(level) for level in features.box_features], 4)


def select_dense_candidates(
    scores: Tensor,
    boxes: Tensor,
    level_sizes: Sequence[int],
    sizes: Tensor,
    config: DetectorConfig,
    quality: Tensor | None = None,
    max_per_level: int | None = None,
) -> Detections:
    """Return each level's top `max_per_level` `scores` (B, N, C) with their `boxes` (B, N, 4), clipped to `sizes`.

    `max_per_level` defaults to `config.max_candidates`. `quality` (B, N) multiplies the scores after selection.
    """
    locations, labels, top_scores = best_pairs(
        scores, level_sizes, config.score_threshold, max_per_level or config.max_candidates
    )
    if quality is not None:
        top_scores = top_scores * pick(quality, locations)
    return within_image(Detections(pick(boxes, locations), top_scores, labels), sizes)
