"""UnitBox (Yu et al., 2016): one confidence map per class, and four distances trained as one box by the IoU loss."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.anchor_based.ssd_maps import is_vgg
from detlab_detectors.assignment import NEGATIVE, assign_by_region, compute_balancing_weights, labels_of, select_topk
from detlab_detectors.boxes import centers, distances_to_boxes, get_box_sizes
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.grid import Grid, flatten_maps, keep_local_maxima
from detlab_detectors.losses import bce_loss, iou_loss, masked_sum, one_hot, prior_logit
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.dense_head import select_dense_candidates
from detlab_detectors.networks.pyramid import Tower, head_conv
from detlab_detectors.networks.upsampling import ResidualNeck
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import DetectorConfig, Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

DISTANCE_UNIT = 16  # pixels
MAX_EXPONENT = math.log(8192 / DISTANCE_UNIT)  # keeps the areas in the IoU finite


class UnitBoxConfig(DetectorConfig):
    neck: Literal["none", "residual"] = shape(
        "none", "`none`: each branch is one layer on a backbone stage; `residual`: two layers on all stages merged"
    )
    output_stride: Literal[1, 2, 4, 8] = shape(4, "stride to which both branches are resized bilinearly")
    distances: Literal["exp", "relu"] = shape("exp", "activation of the distances; `relu` has no gradient at zero")
    positive_scale: float = value(0.5, "axes of the positive ellipse, as a fraction of the box's sides", gt=0, le=1)
    ignored_scale: float = value(1.0, "fraction of a box's sides within which the other cells are ignored", ge=0, le=1)
    negative_ratio: float = value(3.0, "hard negatives mined per positive of an image", gt=0)
    min_negatives: int = value(16, "minimum hard negatives mined per image", ge=0)
    balance: float = value(0.0, "at 0 all positive cells have equal weight, at 1 all boxes of an image", ge=0, le=1)
    class_weight: float = weight()
    box_weight: float = weight()


class UnitBoxOutputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    distances: Tensor  # (B, N, 4) left, top, right, bottom, in pixels
    grid: Grid


class UnitBox(Detector[UnitBoxConfig, UnitBoxOutputs]):
    Config = UnitBoxConfig
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "positive_scale": Range(0.3, 1.0),
        "negative_ratio": Range(1.0, 10.0, log=True),
        "box_weight": Range(0.5, 4.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.6)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # The published branches suit one class: the confidence branch does not read the last stage, which has the class
        # information. A box's positives grow with its area, so large boxes would dominate without `balance`.
        # If whole boxes were ignored, a crowded image would have few negatives, and none between touching objects.
        "default": {
            **DEFAULT_TRAINING,
            "detector.neck": "residual",
            "detector.balance": 1.0,
            "detector.ignored_scale": 0.7,
        },
        "paper": {
            **PAPER_TRAINING,
            "backbone": "vgg16",
            "frozen_stages": -1,
            "batch_size": 10,
            "lr": 0.001,
            "weight_decay": 5e-4,
            "detector.output_stride": 1,
            "detector.distances": "relu",
        },
    }

    def __init__(self, config: UnitBoxConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.network: nn.Module
        if config.neck == "residual":
            self.network = neck = ResidualNeck(setup, None, "group", deformable=False)
            class_channels = box_channels = neck.width
        else:
            # The box branch reads the coarser stage, for its larger receptive field.
            self.network = backbone = Backbone(setup, (8, 16) if is_vgg(setup.backbone) else (16, 32))
            class_channels, box_channels = backbone.channels
        self.class_branch = self._build_branch(class_channels, setup.num_classes, bias=prior_logit(0.01))
        self.box_branch = self._build_branch(box_channels, 4, bias=1.0 if config.distances == "relu" else 0.0)

    def _build_branch(self, in_channels: int, out_channels: int, bias: float) -> nn.Sequential:
        tower = [Tower(in_channels, depth=1, group_norm=True)] if self.config.neck == "residual" else []
        return nn.Sequential(*tower, head_conv(in_channels, out_channels, bias=bias))

    def forward(self, images: Tensor) -> UnitBoxOutputs:
        maps, stride = self.network(images), self.config.output_stride  # the neck has one map for both branches
        size = images.shape[-2] // stride, images.shape[-1] // stride
        logits = F.interpolate(self.class_branch(maps[0]).float(), size, mode="bilinear")
        box_outputs = F.interpolate(self.box_branch(maps[-1]).float(), size, mode="bilinear")
        ratios = box_outputs.relu() if self.config.distances == "relu" else box_outputs.clamp(max=MAX_EXPONENT).exp()
        distances = flatten_maps([ratios], 4) * DISTANCE_UNIT
        return UnitBoxOutputs(flatten_maps([logits], self.setup.num_classes), distances, Grid.of([logits], [stride]))

    def assign_targets(self, grid: Grid, targets: Targets) -> Tensor:
        """Return (B, N): the smallest box whose ellipse or central cell has each cell; `IGNORED` around those."""
        points, (_, width), half_stride = grid.points(), grid.shapes[0], grid.strides[0] / 2

        def find_regions(chunk: Targets) -> tuple[Tensor, Tensor]:
            boxes = chunk.boxes[:, :, None, None]
            x, y = centers(boxes).unbind(-1)
            half_width, half_height = (get_box_sizes(boxes) / 2).unbind(-1)
            dx, dy = x - points[:width, 0], y - points[::width, 1:]  # (B, m, 1, w) and (B, m, h, 1)
            x_fraction, y_fraction = dx.abs() / half_width, dy.abs() / half_height  # 1 on the box's sides
            is_in_ellipse = x_fraction.square() + y_fraction.square() <= self.values.positive_scale.square()
            is_central_column = (dx >= -half_stride) & (dx < half_stride) & (x_fraction < 1)
            is_central_row = (dy >= -half_stride) & (dy < half_stride) & (y_fraction < 1)
            is_in_ring = (x_fraction < self.values.ignored_scale) & (y_fraction < self.values.ignored_scale)
            return (is_in_ellipse | (is_central_column & is_central_row)).flatten(2), is_in_ring.flatten(2)

        return assign_by_region(find_regions, points, targets)

    def losses(self, outputs: UnitBoxOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        values, num_classes = self.values, self.setup.num_classes
        matched_gt_index = self.assign_targets(outputs.grid, targets)
        positive = matched_gt_index >= 0
        weights = compute_balancing_weights(matched_gt_index, targets.valid.shape[1], values.balance)

        classes = one_hot(labels_of(matched_gt_index, targets), num_classes)
        class_losses = bce_loss(outputs.logits, classes).sum(dim=-1)
        max_count = (positive.sum(dim=1, keepdim=True) * values.negative_ratio).maximum(values.min_negatives)
        selected = positive | select_topk(class_losses.detach(), matched_gt_index == NEGATIVE, max_count)

        pred_boxes = distances_to_boxes(outputs.grid.points(), outputs.distances)
        box_losses = iou_loss(pred_boxes, pick(targets.boxes, matched_gt_index))
        return {
            "class": Term(masked_sum(class_losses * weights, selected), selected.sum()),
            "box": Term(masked_sum(box_losses * weights, positive), positive.sum()),
        }

    def candidates(self, outputs: UnitBoxOutputs, sizes: Tensor) -> Detections:
        """Return the boxes at the 3x3 peaks. They replace the paper's connected components, whose number varies."""
        logits, distances, grid = outputs
        heatmap = logits.sigmoid().mT.unflatten(2, grid.shapes[0])
        scores = flatten_maps([keep_local_maxima(heatmap)], self.setup.num_classes)
        boxes = distances_to_boxes(grid.points(), distances)
        return select_dense_candidates(scores, boxes, grid.level_sizes, sizes, self.config)

    def positives(self, outputs: UnitBoxOutputs, targets: Targets) -> Positives:
        return Positives(outputs.grid.cells(), self.assign_targets(outputs.grid, targets))
