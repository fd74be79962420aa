"""The network of FoveaBox's "align" form, which samples the class features where the predicted box is."""

import math

from torch import Tensor, nn

from detlab_detectors.contract import Setup
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import prior_logit
from detlab_detectors.networks.dense_head import STRIDES, TowerConfig
from detlab_detectors.networks.layers import OutputConv, apply_deformable_conv, build_deformable_conv
from detlab_detectors.networks.pyramid import FeaturePyramid, Tower, build_tower_layers, head_conv

NUM_OFFSET_GROUPS = 4
MAX_EXPONENT = math.log(16)  # the range of the box targets
CLASS_WIDTH_FACTOR = 4


class FeatureAlignment(nn.Module):
    """A deformable 3x3 convolution and a ReLU. Its offsets are linear in the predicted distances to the box's sides."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = OutputConv(4, NUM_OFFSET_GROUPS * 9 * 2, 1, bias=False)
        self.conv = build_deformable_conv(width, width)
        nn.init.normal_(self.offsets.weight, std=0.1)
        nn.init.normal_(self.conv.get_parameter("weight"), std=0.01)

    def forward(self, features: Tensor, log_distances: Tensor) -> Tensor:
        """Align `features` (B, width, h, w). `log_distances` (B, 4, h, w) gets a gradient through the offsets."""
        offsets = self.offsets(log_distances.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp())
        return apply_deformable_conv(self.conv, features, offsets.float()).relu()


class AlignedNetwork(nn.Module):
    """An FPN with a regression tower, and a classification tower on the aligned features. All levels share both."""

    def __init__(self, config: TowerConfig, setup: Setup) -> None:
        super().__init__()
        self.num_classes = setup.num_classes
        self.pyramid = FeaturePyramid(setup, STRIDES, config.width, extra_from="c5")
        width, group_norm = self.pyramid.width, config.norm == "group"
        class_width = CLASS_WIDTH_FACTOR * width
        self.box_tower = Tower(width, config.tower_depth, group_norm)
        self.boxes = head_conv(width, 4)
        self.alignment = FeatureAlignment(width)
        self.class_tower = nn.Sequential(
            *build_tower_layers(width, class_width, group_norm),
            *build_tower_layers(class_width, class_width, group_norm, kernel=1),
        )
        self.classes = head_conv(class_width, setup.num_classes, bias=prior_logit(0.01))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Grid]:
        """Return the class logits (B, N, C), the log distances (B, N, 4) and their grid."""
        levels = self.pyramid(images)
        box_maps = [self.boxes(self.box_tower(level)) for level in levels]
        class_maps = [
            self.classes(self.class_tower(self.alignment(level, box_map)))
            for level, box_map in zip(levels, box_maps, strict=True)
        ]
        return flatten_maps(class_maps, self.num_classes), flatten_maps(box_maps, 4), Grid.of(levels, STRIDES)
