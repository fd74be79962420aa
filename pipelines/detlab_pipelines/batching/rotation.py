"""Rotation and shear about the center of a canvas, of a whole batch at once."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.batching.canvas import Size
from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.batching.transforms import PAD_VALUE

BOX_CORNERS = [(0, 1), (2, 1), (0, 3), (2, 3)]  # indices of x and y in a box
NUM_MARGIN_ANGLES = 181


def build_rotation_matrices(degrees: np.ndarray) -> np.ndarray:
    """Return (N, 2, 2) maps of x, y for `degrees` (N, 3): a rotation, then a shear along x and along y."""
    angle, shear_x, shear_y = np.radians(degrees).T
    ones = np.ones_like(angle)
    rotation = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], axis=1)
    shear = np.stack([ones, np.tan(shear_x), np.tan(shear_y), ones], axis=1)
    return shear.reshape(-1, 2, 2) @ rotation.reshape(-1, 2, 2)


def compute_margin(augment: AugmentConfig, canvas: Size) -> np.ndarray:
    """Return the x, y pixels beyond each side of `canvas` that a rotation or shear of `augment` can move onto it."""
    if not (augment.rotate or augment.shear):
        return np.zeros(2, int)
    shears = (-augment.shear, augment.shear)
    degrees = np.array(list(product(np.linspace(-augment.rotate, augment.rotate, NUM_MARGIN_ANGLES), shears, shears)))
    half_extent = np.array(canvas[::-1]) / 2
    reach = (abs(np.linalg.inv(build_rotation_matrices(degrees))) @ half_extent).max(axis=0)
    return np.ceil(reach - half_extent).clip(min=0).astype(int) + 1  # and a pixel for interpolation


@dataclass(frozen=True)
class RotationTransform:
    """A linear map for each of B images, from `canvas` with `margin` on every side to `canvas`."""

    matrices: np.ndarray  # (B, 2, 2)
    canvas: Size
    margin: np.ndarray  # x, y

    @property
    def half_extent(self) -> np.ndarray:
        return np.array(self.canvas[::-1]) / 2

    def transform_instances(self, instances: Instances) -> Instances:
        """Replace each box by the enclosing box of its mapped corners, without clipping it."""
        corners = instances.boxes[:, BOX_CORNERS] - self.half_extent - self.margin
        corners = corners @ self.matrices[instances.image_index].mT + self.half_extent
        boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        return Instances.from_boxes(instances.image_index, boxes, instances.labels, instances.crowd)

    def build_grid(self, device: torch.device) -> Tensor:
        """Return the (B, H, W, 2) sampling grid for `rotate_images`."""
        inverse = np.linalg.inv(self.matrices) * self.half_extent / (self.half_extent + self.margin)[:, None]
        theta = torch.tensor(np.pad(inverse, [(0, 0), (0, 0), (0, 1)]), dtype=torch.float32, device=device)
        return F.affine_grid(theta, [len(theta), 3, *self.canvas], align_corners=False)


def rotate_images(pixels: Tensor, grid: Tensor) -> Tensor:
    """Sample `pixels` (B, h, w, 3) at `grid`, and return (B, H, W, 3) float32."""
    sampled = F.grid_sample(pixels.permute(0, 3, 1, 2) - float(PAD_VALUE), grid, align_corners=False)
    return sampled.add_(PAD_VALUE).permute(0, 2, 3, 1)
