"""YOLOv5 (Jocher, releases 6.0 to 7.0): every anchor of about an object's size is positive, in three cells."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from detlab_detectors.anchor_based.anchors import Shape
from detlab_detectors.anchor_based.ratio_yolo import (
    DEFAULT_RATIO_TRAINING,
    LARGE_MODEL_TRAINING,
    SMALL_MODEL_TRAINING,
    RatioYolo,
    RatioYoloConfig,
)
from detlab_detectors.anchor_based.yolo import STRIDES, YOLOV3_ANCHORS
from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.path_aggregation import build_yolov5_neck
from detlab_detectors.networks.yolo_backbones import YOLOV5_BACKBONES, YOLOV5_SCALES, YoloV5Variant
from detlab_detectors.settings import shape


class YoloV5Config(RatioYoloConfig):
    variant: YoloV5Variant | None = shape(None, "size of the neck: n, s, m or l; follows the backbone")


def build_paper_recipe(variant: YoloV5Variant) -> dict[str, Any]:
    training = SMALL_MODEL_TRAINING if variant in ("n", "s") else LARGE_MODEL_TRAINING
    return {**training, "backbone": f"yolov5{variant}", "clip_norm": 10.0, "detector.variant": variant}


class YoloV5(RatioYolo[YoloV5Config]):
    Config = YoloV5Config
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {**DEFAULT_RATIO_TRAINING},
        "paper": build_paper_recipe("s"),
        "paper-n": build_paper_recipe("n"),
        "paper-m": build_paper_recipe("m"),
        "paper-l": build_paper_recipe("l"),
    }

    @classmethod
    def get_paper_anchors(cls, config: YoloV5Config) -> Sequence[Shape]:
        return YOLOV3_ANCHORS

    def __init__(self, config: YoloV5Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.backbone = Backbone(setup, STRIDES)
        variant_by_width: YoloV5Variant = "s" if 2 * self.backbone.head_width >= YOLOV5_SCALES["s"].width else "n"
        variant = config.variant or YOLOV5_BACKBONES.get(setup.backbone, variant_by_width)
        self.resolved_settings["variant"] = variant
        width, depth = self.resolve_neck_size(YOLOV5_SCALES[variant].width, YOLOV5_SCALES[variant].depth)
        self.neck = build_yolov5_neck(self.backbone.channels, width, depth, config.norm)
        self.heads = nn.ModuleList(self.build_output_layers())
