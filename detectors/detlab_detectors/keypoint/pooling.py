"""Corner and center pooling: running maxima that propagate an object's features to keypoints outside it."""

from typing import Literal

import torch
from torch import Tensor, nn

from detlab_detectors.networks.layers import Norm, build_conv_block

Side = Literal["top", "left", "bottom", "right"]


def get_pooling_axis(side: Side) -> tuple[int, bool]:
    """Return the map dimension perpendicular to `side`, and whether `side` is at index 0."""
    return -2 if side in ("top", "bottom") else -1, side in ("top", "left")


def pool_cummax(maps: Tensor, side: Side) -> Tensor:
    """Return the running maximum of `maps` toward `side`: for "top", the maximum of each cell and all below it."""
    dim, is_reversed = get_pooling_axis(side)
    if maps.requires_grad and not torch.compiler.is_exporting():
        return maps.flip(dim).cummax(dim).values.flip(dim) if is_reversed else maps.cummax(dim).values
    # Maxima over doubling shifts: ONNX has no cummax, and only the backward pass of this form is slower.
    length, shift = maps.shape[dim], 1
    while shift < length:
        maxima = maps.narrow(dim, 0, length - shift).maximum(maps.narrow(dim, shift, length - shift))
        remainder = maps.narrow(dim, length - shift if is_reversed else 0, shift)
        maps = torch.cat([maxima, remainder] if is_reversed else [remainder, maxima], dim)
        shift *= 2
    return maps


class EdgePool(nn.Module):
    """One branch of corner pooling: the running maximum along one edge of the box."""

    def __init__(self, width: int, norm: Norm, side: Side) -> None:
        super().__init__()
        self.side = side
        self.conv = build_conv_block(width, width // 2, norm)

    def forward(self, features: Tensor) -> Tensor:
        return pool_cummax(self.conv(features), self.side)


class CascadePool(nn.Module):
    """One branch of cascade corner pooling: pools inward from each point of an edge, then along the edge."""

    def __init__(self, width: int, norm: Norm, side: Side, other_side: Side) -> None:
        super().__init__()
        self.side = side
        self.on_edge = build_conv_block(width, width // 2, norm)
        self.inwards = EdgePool(width, norm, other_side)
        self.mix = nn.Conv2d(width // 2, width // 2, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return pool_cummax(self.mix(self.on_edge(features) + self.inwards(features)), self.side)


class LinePool(nn.Module):
    """One branch of center pooling: the maximum of each row (`dim` = -1) or column (`dim` = -2)."""

    def __init__(self, width: int, norm: Norm, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.conv = build_conv_block(width, width // 2, norm)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features).max(self.dim, keepdim=True).values


class PoolingBlock(nn.Module):
    """A residual block whose first layer is the sum of the pooling branches `first` and `second`."""

    def __init__(self, width: int, norm: Norm, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.merge = build_conv_block(width // 2, width, norm, relu=False)
        self.shortcut = build_conv_block(width, width, norm, 1, relu=False)
        self.last = build_conv_block(width, width, norm)

    def forward(self, features: Tensor) -> Tensor:
        pooled = self.first(features) + self.second(features)
        return self.last((self.merge(pooled) + self.shortcut(features)).relu())
