"""YOLOv3 (Redmon and Farhadi, 2018): k-means anchors at three scales, with an independent sigmoid per class."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.yolo import (
    DARKNET_TRAINING,
    STRIDES,
    YOLOV3_ANCHORS,
    Yolo,
    YoloAssignment,
    YoloConfig,
    YoloOutputs,
)
from detlab_detectors.contract import Setup
from detlab_detectors.losses import bce_loss, masked_sum, one_hot
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.darknet import build_darknet_conv, build_neck_block
from detlab_detectors.networks.layers import upsample_like
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import shape
from detlab_detectors.tensors import Targets, pick


class YoloV3Config(YoloConfig):
    neck_depth: int = shape(2, "pairs of a 3x3 and a 1x1 convolution on each level of the neck", ge=0)


def sum_score_losses(raw: Tensor, labels: Tensor, assignment: YoloAssignment) -> dict[str, Tensor]:
    """Return the binary cross-entropies of objectness and classes. `labels` are those of `assignment.locations`."""
    locations, is_assigned, negative = assignment
    assigned_raw, objectness = pick(raw, locations), raw[..., 4]
    class_logits = assigned_raw[..., 5:]
    return {
        "object": masked_sum(bce_loss(assigned_raw[..., 4], is_assigned), is_assigned),
        "background": masked_sum(bce_loss(objectness, torch.zeros_like(objectness)), negative),
        "class": masked_sum(bce_loss(class_logits, one_hot(labels, class_logits.shape[-1])).sum(dim=-1), is_assigned),
    }


class YoloV3(Yolo[YoloV3Config]):
    Config = YoloV3Config
    center_ranges = (1.0, 1.0, 1.0)
    paper_anchors = YOLOV3_ANCHORS
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # With one positive per object, a deep untrained neck takes most of a short run to pass the classes on.
        "default": {**DEFAULT_TRAINING, "detector.neck_depth": 0},
        "paper": {
            **DARKNET_TRAINING,
            "backbone": "darknet53",
            "epochs": 193,  # 50,000 steps on VOC07+12
            "decay_at": (0.8, 0.9),
            "detector.width": 512,
        },
    }

    def __init__(self, config: YoloV3Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.backbone = Backbone(setup, STRIDES)
        norm = config.norm
        coarsest_width = self.resolved_settings["width"] = config.width or 2 * self.backbone.head_width
        widths = (coarsest_width // 4, coarsest_width // 2, coarsest_width)
        top_down_widths = (*widths[:-1], 0)
        self.trunks = nn.ModuleList(
            build_neck_block(stage + top_down, width, config.neck_depth, norm)
            for stage, top_down, width in zip(self.backbone.channels, top_down_widths, widths, strict=True)
        )
        self.narrow = nn.ModuleList(build_darknet_conv(2 * width, width, 1, norm) for width in widths[:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(
                build_darknet_conv(width, 2 * width, 3, norm),
                self.build_output_layer(2 * width, objectness=0.01),
            )
            for width in widths
        )

    def forward(self, images: Tensor) -> YoloOutputs:
        stages = self.backbone(images)
        levels = [self.trunks[-1](stages[-1])]
        for level in reversed(range(len(STRIDES) - 1)):
            top_down = upsample_like(self.narrow[level](levels[0]), stages[level])
            levels.insert(0, self.trunks[level](torch.cat([top_down, stages[level]], dim=1)))
        return self.flatten_outputs([head(level) for head, level in zip(self.heads, levels, strict=True)])

    def sum_losses(self, outputs: YoloOutputs, targets: Targets, assignment: YoloAssignment) -> dict[str, Tensor]:
        locations, is_assigned, _ = assignment
        assigned_raw = pick(outputs.raw, locations)
        offsets, log_scales = self.encode_boxes(outputs.grid, locations, targets.boxes)
        coordinate_losses = (
            bce_loss(assigned_raw[..., :2], offsets) + 0.5 * (assigned_raw[..., 2:4] - log_scales).square()
        )
        box_losses = coordinate_losses.sum(dim=-1)
        return {
            "box": masked_sum(self.compute_box_weights(outputs.grid, targets.boxes) * box_losses, is_assigned),
            **sum_score_losses(outputs.raw, targets.labels, assignment),
        }
