"""Layers that train with extra parameters, and fold into one equivalent convolution for export."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from detlab_detectors.networks.yolo_blocks import build_silu_conv

IMPLICIT_STD = 0.02


class FoldableLayer(nn.Module, ABC):
    @abstractmethod
    def fold(self) -> nn.Module:
        """Return a cheaper layer with the same outputs. The layer must be in eval mode."""


class RepConv(FoldableLayer):
    """SiLU of the sum of a 3x3 and a 1x1 convolution, each with its own batch norm (Ding et al., 2021)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.spatial = build_silu_conv(in_channels, out_channels, 3, activation=nn.Identity)
        self.pointwise = build_silu_conv(in_channels, out_channels, 1, activation=nn.Identity)
        self.activation = nn.SiLU()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.spatial(features) + self.pointwise(features))

    @torch.no_grad()
    def fold(self) -> nn.Module:
        branches: list[Any] = [self.spatial, self.pointwise]
        conv, pointwise = (fuse_conv_bn_eval(branch[0], branch[1]) for branch in branches)
        conv.weight.add_(F.pad(pointwise.weight, [1] * 4))
        conv.bias.add_(pointwise.bias)
        return nn.Sequential(conv, self.activation)


class ChannelVector(nn.Module):
    """One learned value per channel, initially near `mean`.

    It is a layer of its own, so that fine-tuning on other classes can reinitialize one vector and keep another.
    """

    def __init__(self, channels: int, mean: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels).normal_(mean, IMPLICIT_STD))  # 1-D: no weight decay


class ImplicitConv(FoldableLayer):
    """The 1x1 `conv` with a learned shift of its input and a learned scale of its output (Wang et al., 2021)."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.shift = ChannelVector(conv.in_channels, mean=0.0)
        self.conv = conv
        self.scale = ChannelVector(conv.out_channels, mean=1.0)

    def compute_folded_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the equivalent convolution."""
        assert self.conv.bias is not None
        weight, scale = self.conv.weight, self.scale.weight
        shifted_bias = self.conv.bias + (weight.flatten(1) * self.shift.weight).sum(dim=1)
        return weight * scale[:, None, None, None], shifted_bias * scale

    def forward(self, features: Tensor) -> Tensor:
        # Folding in every step saves two passes over the maps, and keeps both vectors in float32 under autocast.
        return F.conv2d(features, *self.compute_folded_parameters())

    @torch.no_grad()
    def fold(self) -> nn.Module:
        conv = deepcopy(self.conv)
        conv.weight, conv.bias = map(nn.Parameter, self.compute_folded_parameters())
        return conv


def fold_layers[NetworkT: nn.Module](network: NetworkT) -> NetworkT:
    """Return an eval-mode copy of `network` with every `FoldableLayer` folded, or `network` itself if it has none."""
    names = [name for name, layer in network.named_modules() if isinstance(layer, FoldableLayer)]
    if not names:
        return network
    folded = deepcopy(network).eval()
    for name in names:
        layer: Any = folded.get_submodule(name)
        folded.set_submodule(name, layer.fold())
    return folded.eval()
