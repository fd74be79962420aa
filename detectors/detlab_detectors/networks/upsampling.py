"""Necks that upsample a backbone's maps to one map at stride 4. Each returns a list of one stack."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.layers import DeformableConv, Norm, append_norm, build_conv_block, upsample_like

STRIDES = (4, 8, 16, 32)
FINE_LATERAL_GAIN, RESIDUAL_GAIN = 0.1, 0.5  # initial


def build_node(in_channels: int, out_channels: int, norm: Norm, deformable: bool) -> nn.Sequential:
    if deformable:
        return append_norm(DeformableConv(in_channels, out_channels), out_channels, norm)
    return build_conv_block(in_channels, out_channels, norm)


def build_learned_upsampling(width: int, factor: int, depthwise: bool) -> nn.ConvTranspose2d:
    """Return a transposed convolution that upsamples by `factor`, initialized to bilinear interpolation."""
    groups = width if depthwise else 1
    layer = nn.ConvTranspose2d(width, width, 2 * factor, factor, factor // 2, groups=groups, bias=False)
    ramp = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
    channels = torch.ones(width, 1) if depthwise else torch.eye(width)
    with torch.no_grad():
        layer.weight.copy_(channels[..., None, None] * ramp.outer(ramp))
    return layer


def get_default_width(backbone: Backbone) -> int:
    """Return half of an FPN's width, as this map has four times the cells: 64 on ResNet-18, 128 on ResNet-50."""
    return max(32, backbone.head_width // 2)


class ResidualNeck(nn.Module):
    """A linear top-down path with residual blocks at strides 32 and 16.

    It starts as an upsampling of the backbone's last map, which has the class information. Stacked nonlinear layers
    would need most of a short run to pass that on.
    """

    num_stacks = 1

    def __init__(self, setup: Setup, width: int | None, norm: Norm, deformable: bool) -> None:
        super().__init__()
        self.backbone = Backbone(setup, STRIDES)
        self.width = width = width or get_default_width(self.backbone)
        pairs = zip(reversed(self.backbone.channels), (2 * width, 2 * width, 2 * width, width), strict=True)
        laterals = [nn.Conv2d(in_channels, out_channels, 1) for in_channels, out_channels in pairs]
        blocks = [build_node(2 * width, 2 * width, norm, deformable) for _ in range(2)]
        for lateral in laterals[1:]:
            lateral.weight.data *= FINE_LATERAL_GAIN
        for block in blocks:
            block.get_parameter("1.weight").data *= RESIDUAL_GAIN
        self.lateral, self.blocks = nn.ModuleList(laterals), nn.ModuleList(blocks)
        self.narrow = nn.Conv2d(2 * width, width, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self.backbone(images)[::-1]
        features, *finer = (lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True))
        for block, stage in zip(self.blocks, finer[:-1], strict=True):
            features = stage + upsample_like(features + block(features), stage, "bilinear")
        return [finer[-1] + upsample_like(self.narrow(features), finer[-1], "bilinear")]


class LateralNeck(nn.Module):
    """A top-down path with lateral connections, and a convolution after each."""

    num_stacks = 1

    def __init__(self, setup: Setup, width: int | None, norm: Norm, deformable: bool) -> None:
        super().__init__()
        self.backbone = Backbone(setup, STRIDES)
        self.width = width = width or get_default_width(self.backbone)
        coarsest, *finer = reversed(self.backbone.channels)
        widths = [2 * width, 2 * width, width]

        def build_projections(channels: list[int]) -> nn.ModuleList:
            return nn.ModuleList(
                build_conv_block(*pair, norm, 1, relu=False) for pair in zip(channels, widths, strict=True)
            )

        self.from_above = build_projections([coarsest, *widths[:-1]])
        self.lateral = build_projections(finer)
        self.nodes = nn.ModuleList(build_node(node_width, node_width, norm, deformable) for node_width in widths)

    def forward(self, images: Tensor) -> list[Tensor]:
        features, *finer = self.backbone(images)[::-1]
        for stage, project, lateral, merge in zip(finer, self.from_above, self.lateral, self.nodes, strict=True):
            top_down = F.interpolate(project(features), size=stage.shape[-2:], mode="bilinear")
            features = merge((top_down + lateral(stage)).relu())
        return [features]


class TransposedNeck(nn.Module):
    """Three transposed convolutions on the last stage alone (Xiao et al., 2018)."""

    num_stacks = 1

    def __init__(self, setup: Setup, width: int | None, norm: Norm, deformable: bool) -> None:
        super().__init__()
        self.backbone = Backbone(setup, STRIDES[-1:])
        self.width = width = width or get_default_width(self.backbone)
        self.stages = nn.Sequential()
        for in_channels, out_channels in [
            (self.backbone.channels[0], 4 * width),
            (4 * width, 2 * width),
            (2 * width, width),
        ]:
            self.stages.append(build_node(in_channels, out_channels, norm, deformable))
            self.stages.append(
                append_norm(build_learned_upsampling(out_channels, 2, depthwise=False), out_channels, norm)
            )

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.stages(self.backbone(images)[0])]


class MergeNode(nn.Module):
    """Projects and upsamples a coarse map, and merges it with a fine one."""

    def __init__(self, coarse: int, fine: int, factor: int, norm: Norm, deformable: bool) -> None:
        super().__init__()
        self.project = build_node(coarse, fine, norm, deformable)
        self.enlarge = build_learned_upsampling(fine, factor, depthwise=True)
        self.node = build_node(fine, fine, norm, deformable)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.node(fine + self.enlarge(self.project(coarse))[..., : fine.shape[-2], : fine.shape[-1]])


class AggregationNeck(nn.Module):
    """Deep layer aggregation (Yu et al., 2018): each round merges all coarser maps into the next finer stage."""

    num_stacks = 1

    def __init__(self, setup: Setup, width: int | None, norm: Norm, deformable: bool) -> None:
        super().__init__()
        self.backbone = Backbone(setup, STRIDES)
        c4, c8, c16, c32 = self.backbone.channels
        self.width = width or c4
        self.finest = nn.Identity() if self.width == c4 else build_conv_block(c4, self.width, norm, 1)

        def build_merge(coarse: int, fine: int, factor: int = 2) -> MergeNode:
            return MergeNode(coarse, fine, factor, norm, deformable)

        self.to_16 = build_merge(c32, c16)
        self.to_8 = nn.ModuleList(build_merge(c16, c8) for _ in range(2))
        self.to_4 = nn.ModuleList(build_merge(c8, self.width) for _ in range(4))
        self.last = build_merge(c16, self.width, 4)

    def forward(self, images: Tensor) -> list[Tensor]:
        f4, f8, f16, f32 = self.backbone(images)
        deep_16 = self.to_16(f32, f16)
        shallow_8 = self.to_8[0](f16, f8)
        deep_8 = self.to_8[1](deep_16, shallow_8)
        features = self.finest(f4)
        for merge, coarse in zip(self.to_4, (f8, shallow_8, deep_8, deep_8), strict=True):
            features = merge(coarse, features)
        return [self.last(deep_16, features)]
