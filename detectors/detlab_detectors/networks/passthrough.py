"""YOLOv2's passthrough neck: one feature map from a backbone's last stages, for single-level detectors."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.darknet import build_darknet_conv
from detlab_detectors.networks.layers import Norm, upsample_like

Stride = Literal[16, 32]


def choose_stride(canvas: tuple[int, int]) -> Stride:
    """Return 32, or 16 if the longer side of `canvas` would have fewer than the paper's 13 cells."""
    return 32 if max(canvas) >= 13 * 32 else 16


class Passthrough(nn.Module):
    """Concatenates the last stage, after two convolutions, with a space-to-depth of the map at half of `stride`.

    At stride 16 the last stage is upsampled, and the stride-16 stage is concatenated too.
    """

    def __init__(self, setup: Setup, stride: Stride, width: int | None, norm: Norm) -> None:
        super().__init__()
        self.backbone = Backbone(setup, (16, 32) if stride == 32 else (8, 16, 32))
        self.stride = stride
        self.width = width = width or 2 * self.backbone.head_width
        fine, *intermediate, coarse = self.backbone.channels
        passthrough_width = min(width, 256)
        self.deepen = nn.Sequential(
            build_darknet_conv(coarse, width, 3, norm), build_darknet_conv(width, width, 3, norm)
        )
        self.narrow = build_darknet_conv(fine, passthrough_width // 4, 1, norm)
        self.lateral = build_darknet_conv(intermediate[0], width // 2, 1, norm) if intermediate else None
        self.join = build_darknet_conv(passthrough_width + width + len(intermediate) * width // 2, width, 3, norm)

    def forward(self, images: Tensor) -> Tensor:
        fine, *intermediate, coarse = self.backbone(images)
        maps = [self.deepen(coarse)]
        if self.lateral is not None:
            lateral = self.lateral(intermediate[0])
            maps = [lateral, upsample_like(maps[0], lateral)]
        return self.join(torch.cat([F.pixel_unshuffle(self.narrow(fine), 2), *maps], dim=1))
