"""YOLOv7 (Wang et al., 2022): ELAN blocks, and SimOTA to select the positives among YOLOv5's matches."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.anchors import Shape
from detlab_detectors.anchor_based.pairs import Pairs
from detlab_detectors.anchor_based.ratio_yolo import (
    DEFAULT_RATIO_TRAINING,
    LARGE_MODEL_TRAINING,
    SMALL_MODEL_TRAINING,
    RatioYolo,
    RatioYoloConfig,
)
from detlab_detectors.anchor_based.sim_ota import assign_sim_ota
from detlab_detectors.anchor_based.yolo import STRIDES, YOLOV3_ANCHORS, YOLOV4_ANCHORS, YoloOutputs
from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.path_aggregation import build_yolov7_neck, build_yolov7_tiny_neck
from detlab_detectors.networks.reparameterization import ImplicitConv
from detlab_detectors.settings import Range, SearchSpace, shape, value
from detlab_detectors.tensors import Targets, pick


class YoloV7Config(RatioYoloConfig):
    variant: Literal["tiny", "base"] | None = shape(None, "the neck: base on backbone=yolov7, and otherwise tiny")
    num_elan_branches: int = shape(1, "2 is E-ELAN: each ELAN block becomes the sum of two", ge=1)
    iou_cost_weight: float = value(3.0, "weight of -log IoU against the class cost, in the assignment", ge=0)
    nms_iou: float = 0.65


class YoloV7(RatioYolo[YoloV7Config]):
    Config = YoloV7Config
    search: ClassVar[SearchSpace] = {**RatioYolo.search, "iou_cost_weight": Range(1.0, 5.0)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {**DEFAULT_RATIO_TRAINING},
        "paper": {
            **LARGE_MODEL_TRAINING,
            "backbone": "yolov7",
            "augment.translate": 0.2,
            "augment.mixup": 0.15,
            "detector.variant": "base",
        },
        "paper-tiny": {
            **SMALL_MODEL_TRAINING,
            "backbone": "yolov7-tiny",
            "augment.mixup": 0.05,
            "detector.variant": "tiny",
        },
    }

    @classmethod
    def get_paper_anchors(cls, config: YoloV7Config) -> Sequence[Shape]:
        return YOLOV4_ANCHORS if config.variant == "base" else YOLOV3_ANCHORS

    @classmethod
    def fit(cls, config: YoloV7Config, setup: Setup, box_sizes: Tensor) -> YoloV7Config:
        variant = config.variant or ("base" if setup.backbone == "yolov7" else "tiny")
        return super().fit(config.model_copy(update={"variant": variant}), setup, box_sizes)

    def __init__(self, config: YoloV7Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.backbone = Backbone(setup, STRIDES, num_elan_branches=config.num_elan_branches)
        is_base = config.variant == "base"
        width, depth = self.resolve_neck_size(512, 4) if is_base else self.resolve_neck_size(256, 2)
        build_neck = build_yolov7_neck if is_base else build_yolov7_tiny_neck
        self.neck = build_neck(self.backbone.channels, width, depth, config.norm, config.num_elan_branches)
        self.heads = nn.ModuleList(map(ImplicitConv, self.build_output_layers()))

    def find_candidates(self, outputs: YoloOutputs, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return (B, P) each: distinct locations, and a mask of those that match any box by size ratio."""
        pairs = super().assign_targets(outputs, targets)
        is_matched = pairs.reduce_max(pairs.gt_index, outputs.raw.shape[1], fill=-1) >= 0
        # No more locations match than there are pairs, which bounds the cost matrix of an image with few boxes.
        locations = is_matched.float().argsort(dim=1, descending=True, stable=True)[:, : pairs.locations.shape[1]]
        return locations, is_matched.gather(1, locations)

    @torch.no_grad()
    def assign_targets(self, outputs: YoloOutputs, targets: Targets) -> Pairs:
        locations, is_candidate = self.find_candidates(outputs, targets)
        pred_boxes = pick(self.decode_boxes(outputs), locations)
        scores = self.compute_scores(pick(outputs.raw, locations))
        return Pairs(locations, assign_sim_ota(pred_boxes, scores, is_candidate, targets, self.values.iou_cost_weight))
