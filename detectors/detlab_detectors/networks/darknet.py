"""The Darknet backbones that timm lacks, and the convolution block of all YOLO layers."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from torch import Tensor, nn

from detlab_detectors.networks.group_norm import GroupNorm
from detlab_detectors.networks.layers import Norm

NEGATIVE_SLOPE = 0.1

# A stage is a tuple of (channels, kernel) pairs. Each stage after the first starts with a 2x2 max pool.
_Stage = tuple[tuple[int, int], ...]


def _list_bottlenecks(channels: int, num_blocks: int) -> _Stage:
    return ((channels // 2, 1), (channels, 3)) * num_blocks


_DARKNET19 = (
    ((32, 3),),
    ((64, 3),),
    ((128, 3), *_list_bottlenecks(128, 1)),
    ((256, 3), *_list_bottlenecks(256, 1)),
    ((512, 3), *_list_bottlenecks(512, 2)),
    ((1024, 3), *_list_bottlenecks(1024, 2)),
)
# The 20 layers that YOLOv1 pretrains. Its fully connected head adds the last four, down to stride 64.
_YOLOV1 = (
    ((64, 7),),
    ((192, 3),),
    (*_list_bottlenecks(256, 1), *_list_bottlenecks(512, 1)),
    (*_list_bottlenecks(512, 4), *_list_bottlenecks(1024, 1)),
    _list_bottlenecks(1024, 2),
)
# The stride of the first convolution, and the stages.
DARKNETS: dict[str, tuple[int, tuple[_Stage, ...]]] = {"darknet19": (1, _DARKNET19), "yolov1": (2, _YOLOV1)}


def build_leaky_relu() -> nn.Module:
    return nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)


def build_halving_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)  # rounds an odd size up, like a strided convolution


def build_darknet_conv(
    in_channels: int,
    out_channels: int,
    kernel: int,
    norm: Norm = "batch",
    stride: int = 1,
    activation: Callable[[], nn.Module] = build_leaky_relu,
    batch_norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
) -> nn.Sequential:
    """Return a convolution followed by normalization and `activation`."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding=(kernel - 1) // 2, bias=False),
        batch_norm(out_channels) if norm == "batch" else GroupNorm(math.gcd(32, out_channels // 8), out_channels),
        activation(),
    )


def build_neck_block(in_channels: int, width: int, depth: int, norm: Norm) -> nn.Sequential:
    """Return a 1x1 convolution to `width`, then `depth` pairs of a 3x3 to twice that and a 1x1 back."""
    layers = nn.Sequential(build_darknet_conv(in_channels, width, 1, norm))
    for _ in range(depth):
        layers.extend([build_darknet_conv(width, 2 * width, 3, norm), build_darknet_conv(2 * width, width, 1, norm)])
    return layers


class StagedNetwork(nn.Module):
    """Outputs the feature map of each of `stages` up to `max_stride`, at `strides`. Each stage doubles the stride."""

    def __init__(self, stages: Iterable[nn.Module], max_stride: int = 32, first_stride: int = 2) -> None:
        super().__init__()
        self.stages = nn.ModuleList(islice(stages, (max_stride // first_stride).bit_length()))
        self.strides = [first_stride * 2**index for index in range(len(self.stages))]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Darknet(StagedNetwork):
    def __init__(self, name: str, max_stride: int = 32) -> None:
        first_stride, stages = DARKNETS[name]
        super().__init__(_generate_stages(stages, first_stride), max_stride, first_stride)


def _generate_stages(stages: Iterable[_Stage], first_stride: int) -> Iterator[nn.Module]:
    in_channels = 3
    for index, stage in enumerate(stages):
        layers = nn.Sequential(build_halving_pool()) if index else nn.Sequential()
        for channels, kernel in stage:
            layers.append(build_darknet_conv(in_channels, channels, kernel, stride=1 if layers else first_stride))
            in_channels = channels
        yield layers
