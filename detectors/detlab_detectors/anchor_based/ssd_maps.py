"""SSD's multi-scale feature maps: on VGG-16 as published, or on any other backbone."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.backbone import Backbone, PretrainedModule
from detlab_detectors.networks.weights import create_network

STRIDED_3X3, UNPADDED_3X3, FINAL_4X4 = (3, 2, 1), (3, 1, 0), (4, 1, 1)  # kernel, stride, padding
FC_CHANNELS = 1024  # of VGG's fc6 and fc7 as convolutions


class SsdLayout(NamedTuple):
    strides: tuple[int, ...]
    anchors_per_cell: tuple[int, ...]  # default boxes
    sizes: tuple[float, ...]  # default box sizes, plus one for the last map's larger square
    extras: tuple[tuple[int, int, int], ...]  # convolutions of the extra maps after the backbone


SSD300 = SsdLayout(
    (8, 16, 32, 64, 100, 300),
    (4, 6, 6, 6, 4, 4),
    (30, 60, 111, 162, 213, 264, 315),
    (STRIDED_3X3, STRIDED_3X3, UNPADDED_3X3, UNPADDED_3X3),
)
SSD512 = SsdLayout(
    (8, 16, 32, 64, 128, 256, 512),
    (4, 6, 6, 6, 6, 4, 4),
    (35, 76, 153, 230, 307, 384, 460, 537),
    (STRIDED_3X3, STRIDED_3X3, STRIDED_3X3, STRIDED_3X3, FINAL_4X4),
)
ANY_SIZE = SsdLayout((8, 16, 32, 64, 128), (4, 6, 6, 4, 4), (32, 64, 128, 256, 512, 1024), (STRIDED_3X3, STRIDED_3X3))


def is_vgg(backbone: str) -> bool:
    return backbone.startswith("vgg")


def get_ssd_layout(setup: Setup) -> SsdLayout:
    if not is_vgg(setup.backbone):
        return ANY_SIZE
    height, width = setup.canvas
    if height != width or width not in (300, 512):
        raise SettingError(
            f"SSD on VGG requires image_size=300x300 or 512x512, not {height}x{width}. A ResNet accepts any size."
        )
    return SSD300 if width == 300 else SSD512


class L2Norm(nn.Module):
    """L2-normalizes each cell's features, then scales each channel by a learned gain."""

    def __init__(self, channels: int, initial_gain: float = 20.0) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((channels,), initial_gain))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.float(), dim=1) * self.gain[:, None, None]


def build_ssd_backbone(setup: Setup) -> Backbone:
    """Return a backbone with maps at strides 8, 16 and 32. VGG's ends at 16, where its fc6 and fc7 continue."""
    if not is_vgg(setup.backbone):
        return Backbone(setup, (8, 16, 32))
    return Backbone(replace(setup, feature_norm=False), (8, 16))  # fc6 was trained on the unnormalized map


class SsdMaps(nn.Module):
    """Maps RGB images in [0, 1] to one feature map per stride of `layout`, with `channels` channels."""

    def __init__(self, setup: Setup, layout: SsdLayout) -> None:
        super().__init__()
        uses_vgg = is_vgg(setup.backbone)
        self.backbone = build_ssd_backbone(setup)
        self.channels = list(self.backbone.channels)
        self.top: nn.Module = nn.Identity()
        if uses_vgg:
            third_pool = [layer for layer in self.backbone.modules() if isinstance(layer, nn.MaxPool2d)][2]
            third_pool.ceil_mode = True
            fifth_pool = nn.MaxPool2d(3, stride=1, padding=1)
            self.top = PretrainedModule(build_convolutional_fc_layers(setup, fifth_pool, dilation=6), setup)
            self.channels[-1] = FC_CHANNELS

        self.extras = nn.ModuleList()
        for index, conv_args in enumerate(layout.extras):
            width = self.backbone.head_width * (2 if uses_vgg and index == 0 else 1)
            self.extras.append(build_extra_block(self.channels[-1], width, conv_args))
            self.channels.append(width)
        # VGG's conv4_3 has a much larger magnitude than its other maps. Other backbones' magnitudes are unknown.
        self.norms = nn.ModuleList(
            nn.Identity() if uses_vgg and index else L2Norm(num_channels)
            for index, num_channels in enumerate(self.channels)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        maps[-1] = self.top(maps[-1])
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return [norm(level) for norm, level in zip(self.norms, maps, strict=True)]


def build_xavier_conv(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1
) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation)
    assert layer.bias is not None
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_extra_block(in_channels: int, out_channels: int, conv_args: tuple[int, int, int]) -> nn.Sequential:
    """Return a 1x1 bottleneck and a convolution with the kernel, stride and padding `conv_args`, each with a ReLU."""
    bottleneck = build_xavier_conv(in_channels, out_channels // 2, 1)
    downsample = build_xavier_conv(out_channels // 2, out_channels, *conv_args)
    return nn.Sequential(bottleneck, nn.ReLU(inplace=True), downsample, nn.ReLU(inplace=True))


def build_convolutional_fc_layers(setup: Setup, pool: nn.Module, dilation: int) -> nn.Sequential:
    """Return `pool`, fc6 with `dilation`, and fc7, initialized from every 4th unit and 3rd tap of VGG's classifier."""
    fc6 = build_xavier_conv(512, FC_CHANNELS, 3, padding=dilation, dilation=dilation)
    fc7 = build_xavier_conv(FC_CHANNELS, FC_CHANNELS, 1)
    if setup.pretrained:
        classifier: Any = create_network(setup).pre_logits
        fc6.load_state_dict({"weight": classifier.fc1.weight[::4, :, ::3, ::3], "bias": classifier.fc1.bias[::4]})
        fc7.load_state_dict({"weight": classifier.fc2.weight[::4, ::4], "bias": classifier.fc2.bias[::4]})
    return nn.Sequential(pool, fc6, nn.ReLU(inplace=True), fc7, nn.ReLU(inplace=True))
