"""Faster R-CNN (Ren et al., 2015): an RPN on one feature map, and the backbone's last layers as RoI head."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.anchors import build_anchor_shapes
from detlab_detectors.anchor_based.clustering import fit_anchors
from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.backbone import Backbone, PretrainedModule
from detlab_detectors.networks.layers import upsample_like
from detlab_detectors.networks.pyramid import build_hidden_conv
from detlab_detectors.networks.weights import create_network
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import shape
from detlab_detectors.two_stage.base import ANCHOR_RATIOS, TwoStage, TwoStageConfig
from detlab_detectors.two_stage.roi_head import RoiHead, TwoFcHead
from detlab_detectors.two_stage.roi_pooling import roi_align, roi_pool
from detlab_detectors.two_stage.rpn import RpnHead

SMALL_INPUT_SIZE = 416  # below this longer side, small objects span one cell at stride 16 and RoIPool loses them
ANCHOR_SIZES, PAPER_INPUT_SIZE = (128, 256, 512), 1000  # anchor sizes, and the longer input side that they are for
PAPER_ROI_SIZE = 7


class FasterRcnnC4Config(TwoStageConfig):
    stride: Literal[8, 16] | None = shape(None, "stride of the feature map: 16, or 8 for inputs below 416")
    roi_features: Literal["pool", "align"] | None = shape(None, "RoIPool, or RoIAlign for inputs below 416")
    roi_size: int | None = shape(None, "output bins per side of a RoI; follows the input size", ge=1)
    roi_head: Literal["backbone", "linear", "both"] = shape(
        "backbone", "VGG's fc6 and fc7 or ResNet's last stage; two new layers that suit any backbone; or both"
    )
    rpn_rescue_iou: float = 0.0
    train_shortlist: int = 2000
    train_proposals: int = 500
    test_shortlist: int = 2000
    test_proposals: int = 300


class BackboneRoiLayers(PretrainedModule):
    """The classifier's layers between its stride-16 map and its logits. They output `width` features per RoI."""

    def __init__(self, setup: Setup, roi_size: int) -> None:
        from timm.models import VGG, ResNet

        network = create_network(setup)
        if isinstance(network, ResNet):
            body = nn.Sequential(network.get_submodule("layer4"))
        elif isinstance(network, VGG):
            if roi_size != PAPER_ROI_SIZE:
                raise SettingError(f"VGG's fc6 requires detector.roi_size={PAPER_ROI_SIZE}, not {roi_size}.")
            network.pre_logits.drop.p = 0.5
            body = nn.Sequential(network.pre_logits, nn.Dropout(0.5))
        else:
            raise SettingError(
                f"The backbone '{setup.backbone}' is neither a ResNet nor a VGG, so its last layers cannot be the"
                " RoI head. Set detector.roi_head=linear."
            )
        super().__init__(body, setup)
        self.width: int = network.head_hidden_size

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features.permute(0, 3, 1, 2)).mean(dim=(2, 3))


class ParallelLayers(nn.ModuleList):
    """Concatenates the features that each of its modules computes from the same input."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([module(features) for module in self], dim=1)


class FasterRcnnC4(TwoStage[FasterRcnnC4Config]):
    Config = FasterRcnnC4Config
    anchors_per_cell = len(ANCHOR_SIZES) * len(ANCHOR_RATIOS)
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # The pretrained head knows classes, but averages away the position. New layers beside it learn that quickly.
        "default": {
            **DEFAULT_TRAINING,
            "detector.roi_head": "both",
            "detector.class_agnostic": True,
            "detector.rpn_balance": 1.0,
            "detector.objectness_power": 0.5,
        },
        "paper": {
            **PAPER_TRAINING,
            "backbone": "vgg16",
            "frozen_stages": 0,  # conv1 and conv2
            "image_size": 1000,
            "epochs": 28,  # 70,000 updates on VOC2007 trainval
            "batch_size": 2,
            "base_lr": 0.008,
            "weight_decay": 5e-4,
            "warmup_steps": 0,
            "decay_at": (5 / 7,),
            "detector.stride": 16,
            "detector.roi_features": "pool",
            "detector.head_norm": False,
            "detector.anchor_source": "paper",
            "detector.border_anchors": False,
            "detector.smallest_proposal": 16.0,
            "detector.train_shortlist": 12000,
            "detector.train_proposals": 2000,
            "detector.test_shortlist": 6000,
            "detector.rois": 128,
            "detector.balanced_rois": False,
            "detector.positive_fraction": 0.25,
            "detector.rpn_box_beta": 1 / 9,
            "detector.box_beta": 1.0,
            "detector.nms_iou": 0.3,
        },
    }

    @classmethod
    def fit(cls, config: FasterRcnnC4Config, setup: Setup, box_sizes: Tensor) -> FasterRcnnC4Config:
        # On a small input a RoI covers so few cells that more bins would only add cost.
        num_bins = PAPER_ROI_SIZE if setup.backbone.startswith("vgg") else max(4, max(setup.canvas) // 64)
        stride, features = (8, "align") if max(setup.canvas) < SMALL_INPUT_SIZE else (16, "pool")
        defaults = {"stride": stride, "roi_features": features, "roi_size": min(num_bins, PAPER_ROI_SIZE)}
        config = config.model_copy(update={key: getattr(config, key) or setting for key, setting in defaults.items()})
        scale = min(1.0, max(setup.canvas) / PAPER_INPUT_SIZE)
        return fit_anchors(
            config, [build_anchor_shapes([size * scale for size in ANCHOR_SIZES], ANCHOR_RATIOS)], box_sizes
        )

    def __init__(self, config: FasterRcnnC4Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.strides = (config.stride or 16,)
        # The classifier's last layers were trained on the backbone's unnormalized map.
        setup = replace(setup, feature_norm=setup.feature_norm and config.roi_head == "linear")
        self.backbone = Backbone(setup, sorted({*self.strides, 16}))
        channels, width = self.backbone.channels[-1], self.backbone.head_width
        # Initialized near zero, so that the pretrained head starts with the map that it was trained on.
        self.detail = build_hidden_conv(self.backbone.channels[0], channels, kernel=1) if config.stride == 8 else None
        self.roi_size = config.roi_size or PAPER_ROI_SIZE
        self.rpn = RpnHead(channels, 2 * width, self.anchors_per_cell, config.head_norm)
        branches: list[nn.Module] = []
        roi_width = 0
        if config.roi_head != "linear":
            branches.append(pretrained_layers := BackboneRoiLayers(setup, self.roi_size))
            roi_width += pretrained_layers.width
        if config.roi_head != "backbone":
            branches.append(TwoFcHead(channels * self.roi_size**2, 4 * width, config.head_norm))
            roi_width += 4 * width
        hidden = ParallelLayers(branches) if config.roi_head == "both" else branches[0]
        self.roi_head = RoiHead(hidden, roi_width, setup.num_classes, config.class_agnostic)
        self.rois_per_image = self.resolved_settings["rois"] = config.rois or width // 2

    def extract_features(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        if self.detail is None:
            return maps
        detail = self.detail(maps[0])
        return [detail + upsample_like(maps[1], detail, "bilinear")]

    def pool_roi_features(self, maps: list[Tensor], rois: Tensor) -> Tensor:
        if self.config.roi_features == "pool":
            return roi_pool(maps[0], self.strides[0], rois, self.roi_size)
        return roi_align(maps, self.strides, rois, rois.new_zeros(rois.shape[:2]), self.roi_size)
