"""Color jitter, as one affine map of RGB for each image."""

import numpy as np
import torch
from torch import Tensor

LUMA = np.array([0.299, 0.587, 0.114])
GRAY_AXIS_CROSS = np.cross(np.eye(3), np.full(3, 3**-0.5))  # cross-product matrix of the gray axis


def build_color_matrices(jitter: np.ndarray) -> np.ndarray:
    """Return (B, 4, 3) affine maps, applied as [r, g, b, 1] @ matrix.

    `jitter` (B, 4) holds the changes of brightness, contrast, saturation and hue.
    """
    brightness, contrast, saturation = 1 + jitter.T[:3, :, None, None]
    angle = jitter[:, 3, None, None] * np.pi / 4
    hue = np.cos(angle) * np.eye(3) + np.sin(angle) * GRAY_AXIS_CROSS + (1 - np.cos(angle)) / 3  # Rodrigues' rotation
    linear = hue @ (saturation * np.eye(3) + (1 - saturation) * LUMA[:, None])
    bias = (1 - contrast).repeat(3, axis=2) / 2
    return np.concatenate([linear * brightness * contrast, bias], axis=1)


def apply_color_matrices(pixels: Tensor, matrices: Tensor) -> Tensor:
    """Apply `matrices` to float `pixels` (B, H, W, 3) in [0, 255], and return (B, 3, H, W) in [0, 1], channels last."""
    colored = torch.baddbmm(matrices[:, 3:], pixels.flatten(1, 2), matrices[:, :3] / 255)
    return colored.clamp_(0, 1).view(pixels.shape).permute(0, 3, 1, 2)
