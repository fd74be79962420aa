"""Anchor settings, anchor generation on a grid, and the encoding of boxes as deltas."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from detlab_detectors.boxes import centers, centers_to_boxes, get_box_sizes
from detlab_detectors.grid import Grid
from detlab_detectors.settings import DetectorConfig, Range, SearchSpace, Values, shape, value

Shape = tuple[float, float]  # width, height
MAX_LOG_SCALE = math.log(1000 / 16)
ANCHOR_SEARCH: SearchSpace = {"anchor_scale": Range(0.5, 2.0, log=True), "anchor_stretch": Range(0.5, 1.5)}


class AnchorConfig(DetectorConfig):
    anchor_source: Literal["kmeans", "paper"] = shape("kmeans", "source of `anchors` when they are not set")
    anchor_average: Literal["mean", "median"] = shape("mean", "statistic that gives the center of a k-means cluster")
    anchors: tuple[tuple[PositiveFloat, PositiveFloat], ...] | None = value(
        None, "width and height in input pixels, finest level first"
    )
    anchor_scale: float = value(1.0, "multiplies the size of every anchor", gt=0)
    anchor_stretch: float = value(1.0, "exponent on every anchor's aspect ratio: 0 makes squares", ge=0)


def build_anchor_shapes(sizes: Sequence[float], ratios: Sequence[float]) -> list[Shape]:
    """Return a (width, height) for each of `ratios` (height / width) and, within it, each of `sizes`."""
    return [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for ratio in ratios for size in sizes]


def get_anchor_shapes(values: Values) -> Tensor:
    """Return (A, 2): `values.anchors` after `anchor_scale` and `anchor_stretch`."""
    sizes = (values.anchors[:, :1] * values.anchors[:, 1:]).sqrt()
    return sizes * values.anchor_scale * (values.anchors / sizes) ** values.anchor_stretch


def generate_anchors(grid: Grid, shapes: Tensor, per_level: Sequence[int]) -> Tensor:
    """Return anchors (N, 4) at every cell of `grid`. Level i takes the next `per_level[i]` of `shapes` (A, 2)."""
    levels = zip(grid.points().split(grid.level_sizes), shapes.split(list(per_level)), strict=True)
    return torch.cat([centers_to_boxes(points[:, None], level_shapes).flatten(0, 1) for points, level_shapes in levels])


def boxes_to_deltas(anchors: Tensor, boxes: Tensor, std: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """Encode `boxes` as center offsets and log size ratios to `anchors`, divided by `std` (center, size)."""
    sizes = get_box_sizes(anchors).clamp(min=1e-3)  # padding has zero size, which would give infinities
    shift = (centers(boxes) - centers(anchors)) / sizes
    log_scales = (get_box_sizes(boxes).clamp(min=1e-3) / sizes).log()
    return torch.cat([shift / std[0], log_scales / std[1]], dim=-1)


def deltas_to_boxes(anchors: Tensor, deltas: Tensor, std: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    sizes = get_box_sizes(anchors)
    log_scales = (deltas[..., 2:] * std[1]).clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
    return centers_to_boxes(centers(anchors) + deltas[..., :2] * std[0] * sizes, sizes * log_scales.exp())
