"""The backbones of YOLOv4, YOLOv5 and YOLOv7, and construction by name of every YOLO backbone that timm lacks."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

from torch import nn

from detlab_detectors.networks.darknet import DARKNETS, Darknet, StagedNetwork, build_halving_pool
from detlab_detectors.networks.yolo_blocks import (
    SPP_EXPANSION,
    build_bottleneck,
    build_cross_stage,
    build_csp_bottlenecks,
    build_elan,
    build_leaky_conv,
    build_mish_conv,
    build_pooled_downsampling,
    build_silu_conv,
    build_spp,
)

YoloV5Variant = Literal["n", "s", "m", "l"]


class YoloV5Scale(NamedTuple):
    depth: int  # bottlenecks in a block of the neck; the backbone's blocks have 1 to 3 times as many
    width: int  # channels at stride 32


YOLOV5_SCALES: dict[YoloV5Variant, YoloV5Scale] = {
    "n": YoloV5Scale(1, 256),
    "s": YoloV5Scale(1, 512),
    "m": YoloV5Scale(2, 768),
    "l": YoloV5Scale(3, 1024),
}
YOLOV5_BACKBONES: dict[str, YoloV5Variant] = {f"yolov5{variant}": variant for variant in YOLOV5_SCALES}
YOLO_BACKBONES = (*DARKNETS, "yolov4", *YOLOV5_BACKBONES, "yolov7-tiny", "yolov7")


def build_yolo_backbone(name: str, max_stride: int = 32, num_elan_branches: int = 1) -> StagedNetwork:
    """Return the backbone `name` of `YOLO_BACKBONES`. `num_elan_branches` applies only to those of YOLOv7."""
    if name in DARKNETS:
        return Darknet(name, max_stride)
    if name in YOLOV5_BACKBONES:
        stages = _generate_yolov5_stages(YOLOV5_SCALES[YOLOV5_BACKBONES[name]])
    elif name == "yolov4":
        stages = _generate_yolov4_stages()
    elif name == "yolov7-tiny":
        stages = _generate_yolov7_tiny_stages(num_elan_branches)
    else:
        stages = _generate_yolov7_stages(num_elan_branches)
    return StagedNetwork(stages, max_stride)


def _generate_yolov4_stages() -> Iterator[nn.Module]:
    """Yield CSPDarknet-53 with Mish. timm's `cspdarknet53` has leaky ReLU."""
    conv = build_mish_conv
    for index, depth in enumerate((1, 2, 8, 8, 4)):
        channels = 64 * 2**index
        stem, width = ([], channels // 2) if index else ([conv(3, 32, 3)], channels)
        bottlenecks = [build_bottleneck(conv, width, channels // 2) for _ in range(depth)]
        body = nn.Sequential(*bottlenecks, conv(width, width, 1))
        yield nn.Sequential(
            *stem,
            conv(channels // 2, channels, 3, stride=2),
            build_cross_stage(conv, channels, width, body, width, channels),
        )


def _generate_yolov5_stages(scale: YoloV5Scale) -> Iterator[nn.Module]:
    conv = build_silu_conv
    yield conv(3, scale.width // 16, 6, stride=2)
    for divisor, depth_factor in ((8, 1), (4, 2), (2, 3), (1, 1)):
        channels = scale.width // divisor
        half = channels // 2
        stage = nn.Sequential(
            conv(half, channels, 3, stride=2),
            build_csp_bottlenecks(conv, channels, channels, depth_factor * scale.depth, is_residual=True),
        )
        if channels == scale.width:
            stage.extend([conv(channels, half, 1), build_spp(), conv(SPP_EXPANSION * half, channels, 1)])
        yield stage


def _generate_yolov7_tiny_stages(num_branches: int) -> Iterator[nn.Module]:
    conv = build_leaky_conv
    elan = partial(build_elan, conv, num_steps=2, num_branches=num_branches)
    yield conv(3, 32, 3, stride=2)
    yield nn.Sequential(conv(32, 64, 3, stride=2), elan(64, 32, 64))
    for width in (64, 128, 256):
        yield nn.Sequential(build_halving_pool(), elan(width, width, 2 * width))


def _generate_yolov7_stages(num_branches: int) -> Iterator[nn.Module]:
    conv = build_silu_conv
    elan = partial(build_elan, conv, num_steps=2, step_depth=2, num_branches=num_branches)
    yield nn.Sequential(conv(3, 32, 3), conv(32, 64, 3, stride=2), conv(64, 64, 3))
    yield nn.Sequential(conv(64, 128, 3, stride=2), elan(128, 64, 256))
    for channels, width in ((256, 128), (512, 256), (1024, 256)):
        yield nn.Sequential(build_pooled_downsampling(conv, channels, channels), elan(channels, width, 4 * width))
