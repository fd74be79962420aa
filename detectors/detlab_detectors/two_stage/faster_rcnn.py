"""Faster R-CNN with an FPN (Lin et al., 2017): an RPN on every level, and RoIAlign on the level of each RoI's size."""

from typing import Any, ClassVar

from torch import Tensor

from detlab_detectors.anchor_based.anchors import build_anchor_shapes
from detlab_detectors.anchor_based.clustering import fit_anchors
from detlab_detectors.contract import Setup
from detlab_detectors.networks.pyramid import FeaturePyramid
from detlab_detectors.recipes import COCO_1X, DEFAULT_TRAINING
from detlab_detectors.settings import shape, value
from detlab_detectors.two_stage.base import ANCHOR_RATIOS, TwoStage, TwoStageConfig
from detlab_detectors.two_stage.roi_head import RoiHead, TwoFcHead
from detlab_detectors.two_stage.roi_pooling import assign_roi_levels, roi_align
from detlab_detectors.two_stage.rpn import RpnHead

STRIDES = (4, 8, 16, 32, 64)
ANCHOR_SIZE = 8  # in strides, at any input size: smaller anchors give large objects too few positives
ROI_SIZE = 7


class FasterRcnnConfig(TwoStageConfig):
    width: int | None = shape(
        None, "FPN channels; the RoI head has 4 times as many; follows the backbone", ge=8, multiple_of=8
    )
    size_on_p4: float = value(224.0, "RoIs of 1 to 2 times this size are pooled from P4", gt=0)
    rpn_balance: float = 1.0
    objectness_power: float = 0.5


class FasterRcnn(TwoStage[FasterRcnnConfig]):
    Config = FasterRcnnConfig
    strides = STRIDES
    anchors_per_cell = len(ANCHOR_RATIOS)
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {**DEFAULT_TRAINING, "detector.class_agnostic": True},
        "paper": {
            **COCO_1X,
            "base_lr": 0.02,
            "detector.width": 256,
            "detector.head_norm": False,
            "detector.anchor_source": "paper",
            "detector.train_shortlist": 2000,
            "detector.rois": 512,
            "detector.balanced_rois": False,
            "detector.positive_fraction": 0.25,
            "detector.rpn_balance": 0.0,
            "detector.objectness_power": 0.0,
        },
    }

    @classmethod
    def fit(cls, config: FasterRcnnConfig, setup: Setup, box_sizes: Tensor) -> FasterRcnnConfig:
        paper_groups = [build_anchor_shapes([ANCHOR_SIZE * stride], ANCHOR_RATIOS) for stride in STRIDES]
        return fit_anchors(config, paper_groups, box_sizes)

    def __init__(self, config: FasterRcnnConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.pyramid = FeaturePyramid(setup, self.strides[:-1], config.width)
        width = self.pyramid.width
        self.rpn = RpnHead(width, width, self.anchors_per_cell, norm=False)
        self.roi_head = self.build_roi_head()
        self.rois_per_image = config.rois or self.pyramid.backbone.head_width
        self.resolved_settings |= {"width": width, "rois": self.rois_per_image}

    def build_roi_head(self) -> RoiHead:
        width = self.pyramid.width
        hidden = TwoFcHead(width * ROI_SIZE**2, 4 * width, self.config.head_norm)
        return RoiHead(hidden, 4 * width, self.setup.num_classes, self.config.class_agnostic)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        levels = self.pyramid(images)
        return [*levels, levels[-1][..., ::2, ::2]]  # only the RPN uses P6

    def pool_roi_features(self, maps: list[Tensor], rois: Tensor) -> Tensor:
        return roi_align(maps[:-1], self.strides[:-1], rois, assign_roi_levels(rois, self.values.size_on_p4), ROI_SIZE)
