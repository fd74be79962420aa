"""The base of YOLOv2 and later: cell-relative boxes, decoding, and Darknet's assignment by shape IoU."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.anchor_based.anchors import (
    ANCHOR_SEARCH,
    MAX_LOG_SCALE,
    AnchorConfig,
    Shape,
    generate_anchors,
    get_anchor_shapes,
)
from detlab_detectors.anchor_based.clustering import compute_mean_best_iou, fit_anchors
from detlab_detectors.anchor_based.pairs import locate_anchors
from detlab_detectors.assignment import assign_smallest_box, best_box, find_ignored_points
from detlab_detectors.boxes import (
    centers,
    centers_to_boxes,
    compute_areas,
    compute_iou,
    compute_shape_iou,
    get_box_sizes,
)
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.errors import SettingError
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import prior_logit
from detlab_detectors.networks.layers import Norm
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.recipes import PAPER_TRAINING
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

STRIDES = (8, 16, 32)  # of YOLOv3 and later
MIN_MEAN_IOU = 0.75  # mean IoU of boxes with their best anchor
YOLOV3_ANCHORS = ((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326))
YOLOV4_ANCHORS = ((12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401))

DARKNET_TRAINING = {
    **PAPER_TRAINING,
    "pretrained": False,
    "frozen_stages": -1,
    "frozen_norm": False,
    "image_size": "416x416",
    "batch_size": 64,
    "base_lr": 0.001 / 4,
    "weight_decay": 5e-4,
    "warmup_steps": 1000,
    "augment.scale": (320 / 416, 608 / 416),
    "augment.color": 0.5,
    "detector.norm": "batch",
    "detector.anchor_source": "paper",
}


class YoloBaseConfig(AnchorConfig):
    anchor_count: int | None = shape(
        None, "total anchor shapes: 5 for yolov2; otherwise 3, 6 or 9, following the data", ge=1
    )
    width: int | None = shape(None, "channels of the head; follows the backbone", ge=32, multiple_of=32)
    norm: Norm = shape("group", "normalization in the head; group norm does not depend on the batch")


class YoloConfig(YoloBaseConfig):
    ignore_iou: float = value(0.5, "predictions above this IoU with an object are not negatives", gt=0, le=1)
    box_weight: float = weight()
    object_weight: float = weight()
    background_weight: float = weight()
    class_weight: float = weight()
    score_threshold: float = 0.005
    nms_iou: float = 0.45


class YoloOutputs(NamedTuple):
    raw: Tensor  # (B, N, 5 + C) x, y, width, height, objectness and classes, before sigmoid or exp
    grid: Grid


class YoloAssignment(NamedTuple):
    locations: Tensor  # (B, M) index of the prediction responsible for each box; (B, M * A) in YOLOv4
    is_assigned: Tensor  # bool, like `locations`: False for padding, and where a smaller box has the same location
    negative: Tensor  # (B, N) bool


def expand_per_anchor(grid: Grid, per_level: Sequence[float], anchors_per_cell: int) -> Tensor:
    """Return (N,): each level's value in `per_level`, repeated for all of its anchors."""
    return grid.expand_per_level(per_level)[:, None].expand(-1, anchors_per_cell).flatten()


class YoloBase[ConfigT: YoloBaseConfig](Detector[ConfigT, YoloOutputs]):
    """The anchors, output layers and decoding. Every level has the same number of anchor shapes."""

    family = "anchor-based"
    center_ranges: ClassVar[tuple[float, ...]]  # per level: the side, in cells, of the square that a center can reach

    @classmethod
    @abstractmethod
    def get_paper_anchors(cls, config: ConfigT) -> Sequence[Shape]: ...

    @classmethod
    def fit(cls, config: ConfigT, setup: Setup, box_sizes: Tensor) -> ConfigT:
        num_anchors, num_levels = config.anchor_count or len(config.anchors or ()), len(cls.center_ranges)
        if not num_anchors and num_levels > 1 and config.anchor_source == "kmeans" and len(box_sizes):
            # Near-duplicate anchors split the positives of one object size, so each learns more slowly. Where a box
            # matches several anchors, they give the most common size so many positives that rare sizes are not learned.
            for smaller_count in (num_levels, 2 * num_levels):
                fitted = cls.fit_anchor_shapes(config, smaller_count, box_sizes)
                if compute_mean_best_iou(box_sizes, torch.tensor(fitted.anchors)) >= MIN_MEAN_IOU:
                    return fitted
        if num_anchors % num_levels:
            raise SettingError(
                f"{cls.__name__.lower()} cannot split {num_anchors} anchors among {num_levels} levels. "
                f"Use a multiple of {num_levels}."
            )
        return cls.fit_anchor_shapes(config, num_anchors or len(cls.get_paper_anchors(config)), box_sizes)

    @classmethod
    def fit_anchor_shapes(cls, config: ConfigT, num_anchors: int, box_sizes: Tensor) -> ConfigT:
        paper_shapes = torch.tensor(cls.get_paper_anchors(config)).float()
        # For any other count, the fallback is the paper's anchors, resampled from the smallest to the largest.
        shapes = F.interpolate(paper_shapes.T[None], num_anchors, mode="linear")[0].T
        return fit_anchors(config.model_copy(update={"anchor_count": num_anchors}), [shapes.tolist()], box_sizes)

    @property
    def anchors_per_cell(self) -> int:
        return len(self.values.anchors) // len(self.center_ranges)

    def build_output_layer(self, in_channels: int, objectness: float, class_prior: float | None = None) -> nn.Conv2d:
        """Return an output layer that initially predicts the anchors, with these two probabilities."""
        num_classes = self.setup.num_classes
        layer = head_conv(in_channels, self.anchors_per_cell * (5 + num_classes), kernel=1)
        class_bias = prior_logit(class_prior or 1 / (num_classes + 1))
        initial_bias = [0.0] * 4 + [prior_logit(objectness)] + [class_bias] * num_classes
        layer.bias = nn.Parameter(torch.tensor(initial_bias * self.anchors_per_cell))
        return layer

    def flatten_outputs(self, maps: Sequence[Tensor], strides: Sequence[int] = STRIDES) -> YoloOutputs:
        return YoloOutputs(flatten_maps(maps, 5 + self.setup.num_classes), Grid.of(maps, strides))

    def generate_anchors(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return anchors (N, 4) and their strides (N, 1)."""
        anchors = generate_anchors(grid, get_anchor_shapes(self.values), [self.anchors_per_cell] * len(grid.strides))
        return anchors, expand_per_anchor(grid, grid.strides, self.anchors_per_cell)[:, None]

    def decode_size_factors(self, raw_sizes: Tensor) -> Tensor:
        """Return the ratios of the predicted widths and heights to the anchors'."""
        return raw_sizes.clamp(max=MAX_LOG_SCALE).exp()

    def decode_boxes(self, outputs: YoloOutputs) -> Tensor:
        """Return the predicted boxes (B, N, 4)."""
        raw, grid = outputs
        anchors = self.generate_anchors(grid)[0]
        ranges = [cells * stride for cells, stride in zip(self.center_ranges, grid.strides, strict=True)]
        shifts = (raw[..., :2].sigmoid() - 0.5) * expand_per_anchor(grid, ranges, self.anchors_per_cell)[:, None]
        sizes = get_box_sizes(anchors) * self.decode_size_factors(raw[..., 2:4])
        return centers_to_boxes(centers(anchors) + shifts, sizes)

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_scores(self, raw: Tensor) -> Tensor:
        """Return (..., C): objectness times class probability, of `raw` (..., 5 + C)."""
        return raw[..., 4:5].sigmoid() * self.compute_class_probabilities(raw[..., 5:])

    def candidates(self, outputs: YoloOutputs, sizes: Tensor) -> Detections:
        scores = self.compute_scores(outputs.raw)
        locations, labels, scores = best_pairs(
            scores, [scores.shape[1]], self.config.score_threshold, self.config.max_candidates
        )
        return within_image(Detections(pick(self.decode_boxes(outputs), locations), scores, labels), sizes)


class Yolo[ConfigT: YoloConfig](YoloBase[ConfigT]):
    """YOLOv2 to YOLOv4: positives are in the cell of a box's center, and losses are summed over an image."""

    paper_anchors: ClassVar[Sequence[Shape]]
    search: ClassVar[SearchSpace] = {
        **ANCHOR_SEARCH,
        "ignore_iou": Range(0.5, 0.7),
        "box_weight": Range(0.5, 5.0, log=True),
        "background_weight": Range(0.25, 1.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.7)}

    @classmethod
    def get_paper_anchors(cls, config: ConfigT) -> Sequence[Shape]:
        return cls.paper_anchors

    def find_center_anchors(self, grid: Grid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, M, A) each: every anchor shape's location at the center of `boxes`, and its shape IoU."""
        shapes = get_anchor_shapes(self.values)
        locations = locate_anchors(grid.find_cell_indices(centers(boxes)), self.anchors_per_cell)
        return locations.flatten(2), compute_shape_iou(get_box_sizes(boxes)[:, :, None], shapes)

    def find_responsible_anchors(self, grid: Grid, boxes: Tensor) -> Tensor:
        """Return (B, M): for each of `boxes`, the anchor of highest shape IoU in the cell that contains its center."""
        locations, shape_iou = self.find_center_anchors(grid, boxes)
        return locations.gather(-1, shape_iou.argmax(dim=-1, keepdim=True))[..., 0]

    def find_ignored_predictions(self, outputs: YoloOutputs, targets: Targets) -> Tensor:
        """Return a (B, N) mask of the predictions that are too close to an object to be negatives."""
        pred_boxes, num_anchors = self.decode_boxes(outputs)[:, None], outputs.raw.shape[1]
        max_iou = best_box(lambda chunk: compute_iou(chunk.boxes[:, :, None], pred_boxes), targets, num_anchors)[0]
        return max_iou > self.values.ignore_iou

    def find_negatives(self, outputs: YoloOutputs, targets: Targets, matched_gt_index: Tensor) -> Tensor:
        in_ignore_region = find_ignored_points(centers(self.generate_anchors(outputs.grid)[0]), targets)
        return (matched_gt_index < 0) & ~self.find_ignored_predictions(outputs, targets) & ~in_ignore_region

    @torch.no_grad()
    def assign_targets(self, outputs: YoloOutputs, targets: Targets) -> YoloAssignment:
        locations = self.find_responsible_anchors(outputs.grid, targets.boxes)
        matched_gt_index = assign_smallest_box(locations, targets, outputs.raw.shape[1])
        is_assigned = matched_gt_index.gather(1, locations) == torch.arange(locations.shape[1], device=locations.device)
        return YoloAssignment(locations, is_assigned, self.find_negatives(outputs, targets, matched_gt_index))

    def encode_boxes(self, grid: Grid, locations: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, M, 2) each: the center's offset in its cell, in [0, 1], and the log size ratio to the anchor."""
        anchors, strides = (tensor[locations] for tensor in self.generate_anchors(grid))
        offsets = ((centers(boxes) - centers(anchors)) / strides + 0.5).clamp(0, 1)
        return offsets, (get_box_sizes(boxes).clamp(min=1e-3) / get_box_sizes(anchors)).log()

    def compute_box_weights(self, grid: Grid, boxes: Tensor) -> Tensor:
        """Return the loss weight of each of `boxes`: 2 at zero area, decreasing to 1 at the input's area."""
        return (2 - compute_areas(boxes) / (grid.level_sizes[0] * grid.strides[0] ** 2)).clamp(min=1)

    @abstractmethod
    def sum_losses(self, outputs: YoloOutputs, targets: Targets, assignment: YoloAssignment) -> dict[str, Tensor]:
        """Return each loss term, summed over the batch."""

    def losses(self, outputs: YoloOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        batch_size = outputs.raw.new_full((), len(outputs.raw))
        sums = self.sum_losses(outputs, targets, self.assign_targets(outputs, targets))
        return {name: Term(total, batch_size) for name, total in sums.items()}

    def positives(self, outputs: YoloOutputs, targets: Targets) -> Positives:
        anchors = self.generate_anchors(outputs.grid)[0]
        return Positives(
            anchors,
            assign_smallest_box(self.find_responsible_anchors(outputs.grid, targets.boxes), targets, len(anchors)),
        )
