"""The blocks of the backbones and necks of YOLOv4, YOLOv5 and YOLOv7."""

from collections.abc import Callable
from functools import partial

from torch import nn

from detlab_detectors.networks.branches import Chain, Concat, Sum
from detlab_detectors.networks.darknet import build_darknet_conv, build_halving_pool

ConvBuilder = Callable[..., nn.Sequential]  # takes the arguments of `build_darknet_conv`
SPP_EXPANSION = 4  # output channels of `build_spp` per input channel

# YOLOv5 and YOLOv7 average their batch statistics over more steps than PyTorch's default.
_build_batch_norm = partial(nn.BatchNorm2d, eps=1e-3, momentum=0.03)
build_mish_conv: ConvBuilder = partial(build_darknet_conv, activation=nn.Mish)
build_silu_conv: ConvBuilder = partial(build_darknet_conv, activation=nn.SiLU, batch_norm=_build_batch_norm)
build_leaky_conv: ConvBuilder = partial(build_darknet_conv, batch_norm=_build_batch_norm)


def build_spp() -> nn.Module:
    """Return spatial pyramid pooling (SPP): the input and its max pools of size 5, 9 and 13, as repeated 5x5 pools."""
    return Chain(nn.MaxPool2d(5, stride=1, padding=2) for _ in range(SPP_EXPANSION - 1))


def build_bottleneck(conv: ConvBuilder, channels: int, hidden_channels: int, is_residual: bool = True) -> nn.Module:
    layers = nn.Sequential(conv(channels, hidden_channels, 1), conv(hidden_channels, channels, 3))
    return Sum(nn.Identity(), layers) if is_residual else layers


def build_cross_stage(
    conv: ConvBuilder, in_channels: int, width: int, body: nn.Module, body_channels: int, out_channels: int
) -> nn.Module:
    """Return a cross-stage partial (CSP) block (Wang et al., 2020).

    It projects the input to `width` channels twice. One projection passes through `body`, which outputs
    `body_channels`, and a 1x1 convolution merges the result with the other.
    """
    branches = Concat(nn.Sequential(conv(in_channels, width, 1), body), conv(in_channels, width, 1))
    return nn.Sequential(branches, conv(body_channels + width, out_channels, 1))


def build_csp_bottlenecks(
    conv: ConvBuilder, in_channels: int, out_channels: int, depth: int, is_residual: bool
) -> nn.Module:
    """Return YOLOv5's block: `depth` bottlenecks on half of `out_channels`."""
    width = out_channels // 2
    body = nn.Sequential(*(build_bottleneck(conv, width, width, is_residual) for _ in range(depth)))
    return build_cross_stage(conv, in_channels, width, body, width, out_channels)


def build_elan(
    conv: ConvBuilder,
    in_channels: int,
    width: int,
    out_channels: int,
    *,
    num_steps: int,
    step_depth: int = 1,
    step_width: int | None = None,
    num_branches: int = 1,
) -> nn.Module:
    """Return an efficient layer aggregation (ELAN) block: a CSP block that merges every step of its body.

    A step is `step_depth` 3x3 convolutions to `step_width` channels, by default `width`. E-ELAN is the sum of
    `num_branches` such blocks.
    """
    channels = step_width or width

    def build_step(step_in_channels: int) -> nn.Module:
        return nn.Sequential(
            *(conv(channels if index else step_in_channels, channels, 3) for index in range(step_depth))
        )

    def build_branch() -> nn.Module:
        body = Chain(build_step(channels if index else width) for index in range(num_steps))
        return build_cross_stage(conv, in_channels, width, body, width + num_steps * channels, out_channels)

    return Sum(*(build_branch() for _ in range(num_branches)))


def build_pooled_downsampling(conv: ConvBuilder, in_channels: int, out_channels: int) -> nn.Module:
    """Return YOLOv7's downsampling: half of `out_channels` from a max pool, and half from a strided convolution."""
    width = out_channels // 2
    return Concat(
        nn.Sequential(build_halving_pool(), conv(in_channels, width, 1)),
        nn.Sequential(conv(in_channels, width, 1), conv(width, width, 3, stride=2)),
    )
