"""The feature pyramid network (FPN), and the convolution towers that heads apply to each level."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.group_norm import GroupNorm, is_compiling_kernels
from detlab_detectors.networks.layers import OutputConv, upsample_like


class FeaturePyramid(nn.Module):
    """A backbone with a top-down path: one map of `width` channels for each of `strides`.

    Levels coarser than 32 are strided convolutions of the backbone's last map ("c5") or of the pyramid's ("p5").
    """

    def __init__(
        self, setup: Setup, strides: Sequence[int], width: int | None = None, extra_from: Literal["c5", "p5"] = "p5"
    ) -> None:
        super().__init__()
        self.backbone = Backbone(setup, [stride for stride in strides if stride <= 32])
        self.strides = tuple(strides)
        self.width = width = width or self.backbone.head_width
        self.extra_from = extra_from
        channels = self.backbone.channels
        extra_channels = [channels[-1] if extra_from == "c5" else width] + [width] * len(strides)
        self.lateral = nn.ModuleList(nn.Conv2d(in_channels, width, 1) for in_channels in channels)
        self.smooth = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.extra = nn.ModuleList(
            nn.Conv2d(in_channels, width, 3, stride=2, padding=1)
            for in_channels in extra_channels[: len(strides) - len(channels)]
        )
        for layers in (self.lateral, self.smooth, self.extra):
            for parameter in layers.parameters():
                (nn.init.xavier_uniform_ if parameter.ndim > 1 else nn.init.zeros_)(parameter)

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self.backbone(images)
        merged = [lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + upsample_like(merged[level + 1], merged[level])
        levels = [smooth(level) for smooth, level in zip(self.smooth, merged, strict=True)]
        source = stages[-1] if self.extra_from == "c5" else levels[-1]
        for extra in self.extra:
            levels.append(extra(source))
            source = levels[-1].relu()
        return levels


def compute_level_scale(canvas: tuple[int, int]) -> float:
    """Return the scale for `canvas` of the per-level size ranges that papers define at input size 800.

    Below 0.5, objects would cover too few cells of their level to be learned.
    """
    return min(1.0, max(0.5, max(canvas) / 800))


def head_conv(in_channels: int, out_channels: int, kernel: int = 3, bias: float = 0.0) -> nn.Conv2d:
    """Return an output convolution whose initial outputs are near `bias`."""
    return _initialize_conv(OutputConv(in_channels, out_channels, kernel, padding=kernel // 2), bias)


def build_hidden_conv(in_channels: int, out_channels: int, kernel: int = 3) -> nn.Conv2d:
    """Return a hidden convolution whose initial outputs are near 0."""
    return _initialize_conv(nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2), 0.0)


def _initialize_conv(layer: nn.Conv2d, bias: float) -> nn.Conv2d:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, bias)
    return layer


def build_tower_layers(in_channels: int, out_channels: int, group_norm: bool, kernel: int = 3) -> list[nn.Module]:
    """Return a hidden convolution, optional group norm and a ReLU."""
    # At least 8 channels per group, as at width 256, because the coarsest level may be a single cell.
    norm = [GroupNorm(min(32, out_channels // 8), out_channels)] if group_norm else []
    return [build_hidden_conv(in_channels, out_channels, kernel), *norm, nn.ReLU(inplace=True)]


class Tower(nn.Sequential):
    """`depth` 3x3 convolutions of `width` channels, each followed by optional group norm and a ReLU."""

    def __init__(self, width: int, depth: int, group_norm: bool) -> None:
        super().__init__()
        self.group_norm = group_norm
        for _ in range(depth):
            self.extend(build_tower_layers(width, width, group_norm))

    def forward(self, features: Tensor) -> Tensor:
        if not (self.group_norm and is_compiling_kernels()):
            return super().forward(features)
        layers: list[Any] = list(self)
        for conv, norm in zip(layers[0::3], layers[1::3], strict=True):
            features = norm.normalize_by_moments(F.conv2d(features, conv.weight, padding=1), conv.bias).relu()
        return features
