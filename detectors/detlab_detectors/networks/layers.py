"""The building blocks of necks and heads."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.networks.group_norm import GroupNorm

Norm = Literal["group", "batch"]


class OutputLayer(nn.Module):
    """Marks a prediction layer. Muon leaves it to AdamW, since its rows learn at different rates."""


class OutputConv(nn.Conv2d, OutputLayer):
    pass


class OutputLinear(nn.Linear, OutputLayer):
    pass


def build_deformable_conv(in_channels: int, out_channels: int) -> nn.Module:
    """Return a deformable 3x3 convolution without bias, to be called through `apply_deformable_conv`."""
    from torchvision.ops import DeformConv2d  # slow to import, and only this layer needs it

    return DeformConv2d(in_channels, out_channels, 3, padding=1, bias=False)


def apply_deformable_conv(conv: Any, features: Tensor, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
    """Apply `conv`, from `build_deformable_conv`, to `features` (B, C, h, w) at shifted taps.

    `offsets` (B, G * 9 * 2, h, w) has dy, dx in cells for each tap of G channel groups. `mask` (B, G * 9, h, w) weights
    the taps. Both are float32.
    """
    if torch.onnx.is_in_onnx_export():  # the exporter lacks torchvision's operator, so emit ONNX's
        inputs = [features, conv.weight, offsets, *([] if mask is None else [None, mask])]
        attributes: dict[str, Any] = {"pads": [1] * 4, "offset_group": offsets.shape[1] // 18}
        shape = features.shape[0], conv.out_channels, *features.shape[2:]
        return torch.onnx.ops.symbolic("DeformConv", inputs, attributes, dtype=features.dtype, shape=shape)
    with torch.autocast("cpu", enabled=False):  # the kernel does not support bfloat16
        return conv(features.float(), offsets, mask)


class DeformableConv(nn.Module):
    """A modulated deformable 3x3 convolution: each tap has a learned offset and weight (Zhu et al., 2019)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = build_deformable_conv(in_channels, out_channels)
        self.taps = OutputConv(in_channels, 27, 3, padding=1)
        for parameter in self.taps.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        offsets, mask_logits = self.taps(features).float().split([18, 9], dim=1)
        return apply_deformable_conv(self.conv, features, offsets, mask_logits.sigmoid())


def upsample_like(coarse: Tensor, reference: Tensor, mode: Literal["nearest", "bilinear"] = "nearest") -> Tensor:
    """Upsample `coarse` to the size and dtype of `reference`. CUDA autocast would return float32."""
    return F.interpolate(coarse, size=reference.shape[-2:], mode=mode).to(reference.dtype)


def append_norm(conv: nn.Module, out_channels: int, norm: Norm, relu: bool = True) -> nn.Sequential:
    layer = nn.BatchNorm2d(out_channels) if norm == "batch" else GroupNorm(max(1, out_channels // 8), out_channels)
    return nn.Sequential(conv, layer, *([nn.ReLU(inplace=True)] if relu else []))


def build_conv_block(
    in_channels: int, out_channels: int, norm: Norm, kernel: int = 3, stride: int = 1, relu: bool = True
) -> nn.Sequential:
    return append_norm(
        nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False), out_channels, norm, relu
    )
