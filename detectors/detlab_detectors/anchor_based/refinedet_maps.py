"""RefineDet's feature maps: the sources that the ARM reads, and the top-down path from them to the ODM."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlab_detectors.anchor_based.ssd_maps import (
    FC_CHANNELS,
    STRIDED_3X3,
    L2Norm,
    build_convolutional_fc_layers,
    build_extra_block,
    build_ssd_backbone,
    build_xavier_conv,
    is_vgg,
)
from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import PretrainedModule
from detlab_detectors.networks.layers import build_conv_block

STRIDES = (8, 16, 32, 64)


class SourceMaps(nn.Module):
    """Maps RGB images in [0, 1] to one feature map for each of `STRIDES`, with `channels` channels."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.backbone = build_ssd_backbone(setup)
        self.channels = list(self.backbone.channels)
        self.extras = nn.ModuleList()
        uses_vgg = is_vgg(setup.backbone)
        if uses_vgg:
            fc_layers = build_convolutional_fc_layers(setup, nn.MaxPool2d(2), dilation=3)
            self.extras.append(PretrainedModule(fc_layers, setup))
            self.channels.append(FC_CHANNELS)
        width = self.backbone.head_width * (2 if uses_vgg else 1)
        self.extras.append(build_extra_block(self.channels[-1], width, STRIDED_3X3))
        self.channels.append(width)
        # VGG's conv4_3 and conv5_3 have larger magnitudes than its other maps. Other backbones' magnitudes are unknown.
        gains = (10.0, 8.0, None, None) if uses_vgg else (10.0,) * len(STRIDES)
        self.norms = nn.ModuleList(
            L2Norm(num_channels, gain) if gain else nn.Identity()
            for num_channels, gain in zip(self.channels, gains, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return [norm(level) for norm, level in zip(self.norms, maps, strict=True)]


class TransferConnections(nn.Module):
    """The transfer connection blocks (TCBs): a top-down path from maps of `channels` to maps of `width` channels."""

    def __init__(self, channels: Sequence[int], width: int, group_norm: bool) -> None:
        super().__init__()

        def build_conv(in_channels: int) -> nn.Module:
            if group_norm:
                return build_conv_block(in_channels, width, "group", relu=False)
            return build_xavier_conv(in_channels, width, 3, padding=1)

        self.lateral = nn.ModuleList(
            nn.Sequential(build_conv(in_channels), nn.ReLU(inplace=True), build_conv(width)) for in_channels in channels
        )
        self.upsample = nn.ModuleList(_build_upsampling_conv(width) for _ in channels[1:])
        self.smooth = nn.ModuleList(
            nn.Sequential(nn.ReLU(), build_conv(width), nn.ReLU(inplace=True)) for _ in channels
        )

    def forward(self, sources: list[Tensor]) -> list[Tensor]:
        """Return a map for each of `sources`, finest first."""
        maps: list[Tensor] = []
        for level in reversed(range(len(sources))):
            features = self.lateral[level](sources[level])
            if maps:
                height, width = features.shape[-2:]  # if odd, one less than the upsampled map's
                features = features + self.upsample[level](maps[-1])[..., :height, :width]
            maps.append(self.smooth[level](features))
        return maps[::-1]


def _build_upsampling_conv(width: int) -> nn.ConvTranspose2d:
    """Return a 2x2 stride-2 transposed convolution that starts as nearest-neighbor upsampling.

    From random weights, each of a cell's four outputs would have to learn its own projection of the coarser map.
    """
    layer = nn.ConvTranspose2d(width, width, 2, stride=2)
    assert layer.bias is not None
    with torch.no_grad():
        layer.weight.copy_(torch.eye(width)[..., None, None])
        layer.bias.zero_()
    return layer
