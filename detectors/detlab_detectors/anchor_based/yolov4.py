"""YOLOv4 (Bochkovskiy et al., 2020): YOLOv3 with a path aggregation neck, several positives per object and CIoU."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.pairs import Pairs
from detlab_detectors.anchor_based.yolo import (
    DARKNET_TRAINING,
    STRIDES,
    YOLOV4_ANCHORS,
    Yolo,
    YoloAssignment,
    YoloOutputs,
)
from detlab_detectors.anchor_based.yolov3 import YoloV3Config, sum_score_losses
from detlab_detectors.boxes import compute_ciou
from detlab_detectors.contract import InputNeeds, Setup
from detlab_detectors.grid import Grid
from detlab_detectors.losses import masked_sum, one_hot
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.path_aggregation import build_yolov4_neck
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import Range, SearchSpace, shape, value
from detlab_detectors.tensors import Positives, Targets, pick

IGNORE_CLASS_PROBABILITY = 0.25  # a prediction is ignored only if a class is more probable than this


class YoloV4Config(YoloV3Config):
    resize: Literal["letterbox", "warp"] = shape("letterbox", "letterbox keeps the aspect ratio; warp fills the input")
    anchor_iou_threshold: float = value(0.213, "anchors above this shape IoU are positive, like the best", gt=0, le=1)
    ignore_iou: float = 0.7
    score_threshold: float = 0.001
    nms_iou: float = 0.5


class YoloV4(Yolo[YoloV4Config]):
    Config = YoloV4Config
    center_ranges = (1.2, 1.1, 1.05)  # above 1, so that a finite logit reaches the border of its cell
    paper_anchors = YOLOV4_ANCHORS
    search: ClassVar[SearchSpace] = {
        **Yolo.search,
        "anchor_iou_threshold": Range(0.15, 0.5),
        "ignore_iou": Range(0.5, 0.8),
        "box_weight": Range(0.25, 5.0, log=True),
    }
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {
            **DEFAULT_TRAINING,
            "detector.neck_depth": 0,  # as in YOLOv3, a deep untrained neck learns too slowly for a short run
            "detector.anchor_iou_threshold": 0.5,  # fitted anchors are closer to their boxes than the published ones
            "detector.box_weight": 2.0,
            "detector.nms_iou": 0.45,
        },
        "paper": {
            **DARKNET_TRAINING,
            "backbone": "yolov4",
            "image_size": "608x608",
            "epochs": 271,  # 500,500 steps on COCO
            "base_lr": 0.0013 / 4,
            "momentum": 0.949,
            "decay_at": (0.8, 0.9),
            "augment.mosaic": 1.0,
            "detector.width": 512,
            "detector.resize": "warp",
            "detector.suppression": "diou",
        },
    }

    @classmethod
    def needs(cls, config: YoloV4Config, backbone: str) -> InputNeeds:
        return InputNeeds(resize=config.resize)

    def __init__(self, config: YoloV4Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.backbone = Backbone(setup, STRIDES)
        width = self.resolved_settings["width"] = config.width or 2 * self.backbone.head_width
        self.neck = build_yolov4_neck(self.backbone.channels, width, config.neck_depth, config.norm)
        self.heads = nn.ModuleList(
            self.build_output_layer(channels, objectness=0.01) for channels in self.neck.channels
        )

    def forward(self, images: Tensor) -> YoloOutputs:
        levels = self.neck(self.backbone(images))
        return self.flatten_outputs([head(level) for head, level in zip(self.heads, levels, strict=True)])

    def match_anchors(self, grid: Grid, targets: Targets) -> Pairs:
        """Pair each box, at its center, with its best anchor shape and all others above `anchor_iou_threshold`."""
        locations, shape_iou = self.find_center_anchors(grid, targets.boxes)
        is_match = one_hot(shape_iou.argmax(dim=-1), shape_iou.shape[-1]) | (
            shape_iou > self.values.anchor_iou_threshold
        )
        return Pairs.from_mask(locations, is_match & targets.valid[..., None])

    def find_ignored_predictions(self, outputs: YoloOutputs, targets: Targets) -> Tensor:
        has_class = outputs.raw[..., 5:].amax(dim=-1).sigmoid() > IGNORE_CLASS_PROBABILITY
        return super().find_ignored_predictions(outputs, targets) & has_class

    @torch.no_grad()
    def assign_targets(self, outputs: YoloOutputs, targets: Targets) -> YoloAssignment:
        pairs = self.match_anchors(outputs.grid, targets)
        matched_gt_index = pairs.assign_smallest_box(targets, outputs.raw.shape[1])
        is_assigned = pairs.valid & (matched_gt_index.gather(1, pairs.locations) == pairs.gt_index)
        return YoloAssignment(pairs.locations, is_assigned, self.find_negatives(outputs, targets, matched_gt_index))

    def sum_losses(self, outputs: YoloOutputs, targets: Targets, assignment: YoloAssignment) -> dict[str, Tensor]:
        gt_boxes, labels = (
            tensor.repeat_interleave(len(self.values.anchors), dim=1) for tensor in (targets.boxes, targets.labels)
        )
        ciou = compute_ciou(pick(self.decode_boxes(outputs), assignment.locations), gt_boxes)
        return {
            "box": masked_sum(1 - ciou, assignment.is_assigned),
            **sum_score_losses(outputs.raw, labels, assignment),
        }

    def positives(self, outputs: YoloOutputs, targets: Targets) -> Positives:
        anchors = self.generate_anchors(outputs.grid)[0]
        return Positives(anchors, self.match_anchors(outputs.grid, targets).assign_smallest_box(targets, len(anchors)))
