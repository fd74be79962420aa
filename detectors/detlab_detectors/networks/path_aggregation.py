"""The path aggregation necks (PAN; Liu et al., 2018) of YOLOv4, YOLOv5 and YOLOv7.

Each builder takes the backbone's three `channels`, the `width` of the coarsest level, which halves on each finer one,
and the `depth` of the blocks that merge two levels.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from detlab_detectors.networks.darknet import build_darknet_conv, build_neck_block
from detlab_detectors.networks.layers import Norm, upsample_like
from detlab_detectors.networks.reparameterization import RepConv
from detlab_detectors.networks.yolo_blocks import (
    SPP_EXPANSION,
    ConvBuilder,
    build_cross_stage,
    build_csp_bottlenecks,
    build_elan,
    build_leaky_conv,
    build_pooled_downsampling,
    build_silu_conv,
    build_spp,
)

LayerBuilder = Callable[[int, int], nn.Module]  # takes the input and output channels


class PathAggregation(nn.Module):
    """A top-down pass followed by a bottom-up pass, which both merge adjacent levels by concatenation.

    Layer lists start at the finest level. `outputs` has a layer per level, with `channels` output channels, and the
    others have one per pair of adjacent levels.
    """

    def __init__(
        self,
        *,
        top: nn.Module,
        laterals: Iterable[nn.Module],
        reductions: Iterable[nn.Module],
        top_down_blocks: Iterable[nn.Module],
        downsamplings: Iterable[nn.Module],
        bottom_up_blocks: Iterable[nn.Module],
        outputs: Iterable[nn.Module],
        channels: Sequence[int],
    ) -> None:
        super().__init__()
        self.top = top
        self.laterals = nn.ModuleList(laterals)
        self.reductions = nn.ModuleList(reductions)
        self.top_down_blocks = nn.ModuleList(top_down_blocks)
        self.downsamplings = nn.ModuleList(downsamplings)
        self.bottom_up_blocks = nn.ModuleList(bottom_up_blocks)
        self.outputs = nn.ModuleList(outputs)
        self.channels = tuple(channels)

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        levels = [self.top(stages[-1])]
        for index in reversed(range(len(self.laterals))):
            lateral = self.laterals[index](stages[index])
            upsampled = upsample_like(self.reductions[index](levels[0]), lateral)
            levels.insert(0, self.top_down_blocks[index](torch.cat([lateral, upsampled], dim=1)))
        for index, (downsample, block) in enumerate(zip(self.downsamplings, self.bottom_up_blocks, strict=True)):
            levels[index + 1] = block(torch.cat([downsample(levels[index]), levels[index + 1]], dim=1))
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]


def build_yolov4_neck(channels: Sequence[int], width: int, depth: int, norm: Norm) -> PathAggregation:
    conv: ConvBuilder = partial(build_darknet_conv, norm=norm)
    top = nn.Sequential(
        build_neck_block(channels[-1], width, depth // 2, norm),
        build_spp(),
        build_neck_block(SPP_EXPANSION * width, width, depth // 2, norm),
    )
    return _build_symmetric_neck(conv, channels, width, top, partial(build_neck_block, depth=depth, norm=norm))


def build_yolov5_neck(channels: Sequence[int], width: int, depth: int, norm: Norm) -> PathAggregation:
    conv: ConvBuilder = partial(build_silu_conv, norm=norm)
    block = partial(build_csp_bottlenecks, conv, depth=depth, is_residual=False)
    fine, middle = width // 4, width // 2
    # The bottom-up pass reads the reduced maps too, so the reductions are part of `top` and `top_down_blocks`.
    return PathAggregation(
        top=conv(channels[2], middle, 1),
        laterals=[nn.Identity(), nn.Identity()],
        reductions=[nn.Identity(), nn.Identity()],
        top_down_blocks=[
            block(channels[0] + fine, fine),
            nn.Sequential(block(channels[1] + middle, middle), conv(middle, fine, 1)),
        ],
        downsamplings=[conv(level_width, level_width, 3, stride=2) for level_width in (fine, middle)],
        bottom_up_blocks=[block(middle, middle), block(width, width)],
        outputs=[nn.Identity() for _ in channels],
        channels=(fine, middle, width),
    )


def build_yolov7_tiny_neck(
    channels: Sequence[int], width: int, depth: int, norm: Norm, num_branches: int
) -> PathAggregation:
    conv: ConvBuilder = partial(build_leaky_conv, norm=norm)

    def build_block(in_channels: int, out_channels: int) -> nn.Module:
        half = out_channels // 2
        return build_elan(conv, in_channels, half, out_channels, num_steps=depth, num_branches=num_branches)

    pooling = nn.Sequential(build_spp(), conv(SPP_EXPANSION * width, width, 1))
    top = build_cross_stage(conv, channels[-1], width, pooling, width, width)
    return _build_symmetric_neck(conv, channels, width, top, build_block)


def build_yolov7_neck(
    channels: Sequence[int], width: int, depth: int, norm: Norm, num_branches: int
) -> PathAggregation:
    conv: ConvBuilder = partial(build_silu_conv, norm=norm)
    elan = partial(build_elan, conv, num_steps=depth, num_branches=num_branches)
    pooling = nn.Sequential(
        conv(width, width, 3),
        conv(width, width, 1),
        build_spp(),
        conv(SPP_EXPANSION * width, width, 1),
        conv(width, width, 3),
    )
    return _build_symmetric_neck(
        conv,
        channels,
        width,
        top=build_cross_stage(conv, channels[-1], width, pooling, width, width),
        build_block=lambda inputs, outputs: elan(inputs, outputs, outputs, step_width=outputs // 2),
        build_downsampling=partial(build_pooled_downsampling, conv),
        build_output=RepConv if norm == "batch" else None,  # group norm cannot be folded
    )


def _build_symmetric_neck(
    conv: ConvBuilder,
    channels: Sequence[int],
    width: int,
    top: nn.Module,
    build_block: LayerBuilder,
    build_downsampling: LayerBuilder | None = None,
    build_output: LayerBuilder | None = None,
) -> PathAggregation:
    """Return a neck whose blocks merge two maps of their own width. The optional layers default to 3x3 convolutions."""
    build_downsampling = build_downsampling or partial(conv, kernel=3, stride=2)
    build_output = build_output or partial(conv, kernel=3)
    widths = (width // 4, width // 2, width)
    return PathAggregation(
        top=top,
        laterals=[conv(stage, level, 1) for stage, level in zip(channels[:-1], widths[:-1], strict=True)],
        reductions=[conv(2 * level, level, 1) for level in widths[:-1]],
        top_down_blocks=[build_block(2 * level, level) for level in widths[:-1]],
        downsamplings=[build_downsampling(level, 2 * level) for level in widths[:-1]],
        bottom_up_blocks=[build_block(2 * level, level) for level in widths[1:]],
        outputs=[build_output(level, 2 * level) for level in widths],
        channels=[2 * level for level in widths],
    )
