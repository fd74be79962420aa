"""Resizing rectangles of images, and their boxes, onto canvases. Points, corners and extents are x, y."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from detlab_pipelines.batching.canvas import Size
from detlab_pipelines.batching.crops import CropTransform
from detlab_pipelines.batching.instances import Instances

PAD_VALUE = 114
MAX_DOWNSCALE_PER_STEP = 64  # from a factor of about 94, CUDA's antialiasing runs out of shared memory


@dataclass(frozen=True)
class ResizeTransform:
    """A source and a target rectangle for each of N images, as (N, 2, 2) integer corners.

    Pixels and boxes are both mapped between these rectangles, so they stay aligned.
    """

    source: np.ndarray
    target: np.ndarray
    visible: np.ndarray  # the part of `target` that is drawn
    flips: np.ndarray  # (N, 2) horizontal, vertical

    @classmethod
    def from_crops(
        cls, crops: Sequence[CropTransform], sizes: np.ndarray, flips: np.ndarray, bounds: np.ndarray
    ) -> ResizeTransform:
        """Round `crops` of images of `sizes` (N, 2) to whole pixels. Only what lies within `bounds` is resampled."""
        scale, origin = np.array(crops).swapaxes(0, 1)
        limit = sizes[:, ::-1]
        start = np.floor((bounds[:, 0] - origin) / scale).clip(0, limit - 1)
        stop = np.ceil((bounds[:, 1] - origin) / scale).clip(start + 1, limit)
        source = np.stack([start, stop], axis=1)
        target = np.rint(source * scale[:, None] + origin[:, None]).astype(int)
        target[:, 1] = np.maximum(target[:, 1], target[:, 0] + 1)
        return cls(source.astype(int), target, target.clip(bounds[:, :1], bounds[:, 1:]), flips)

    def warp_images(self, images: Sequence[Tensor], canvas: Size, canvas_indices: Sequence[int]) -> Tensor:
        """Resize `images`, each (3, h, w), onto the padded canvases at `canvas_indices`. Return (K, H, W, 3) uint8."""
        shape = (max(canvas_indices) + 1, *canvas, 3)
        canvases = torch.full(shape, PAD_VALUE, dtype=torch.uint8, device=images[0].device)
        extents = self.target[:, 1] - self.target[:, 0]
        in_resized = self.visible - self.target[:, :1]
        for index in np.flatnonzero((self.visible[:, 1] > self.visible[:, 0]).all(axis=1)).tolist():
            resized = resize_image(_crop_image(images[index], self.source[index]), extents[index, ::-1].tolist())
            if flipped_dims := [dim for dim, is_flipped in zip((2, 1), self.flips[index], strict=True) if is_flipped]:
                resized = resized.flip(flipped_dims)
            destination = _crop_image(canvases[canvas_indices[index]].permute(2, 0, 1), self.visible[index])
            destination.copy_(_crop_image(resized, in_resized[index]))
        return canvases

    def transform_points(self, points: np.ndarray, image_index: np.ndarray) -> np.ndarray:
        """Map `points` (G, P, 2) from the images at `image_index` (G,) to the canvas."""
        source, target = self.source[image_index, :, None], self.target[image_index, :, None]
        fraction = (points - source[:, 0]) / (source[:, 1] - source[:, 0])
        fraction = np.where(self.flips[image_index, None], 1 - fraction, fraction)
        return target[:, 0] + fraction * (target[:, 1] - target[:, 0])

    def transform_instances(self, instances: Instances) -> Instances:
        """Map `instances` to the canvas, without clipping them."""
        image_index, extremes = instances.image_index, instances.extremes
        # A flip swaps the corners' coordinates, and the extreme points of opposite sides.
        corners = np.sort(self.transform_points(instances.boxes.reshape(-1, 2, 2), image_index), axis=1)
        is_swapped = np.tile(self.flips[image_index, ::-1], 2)  # top, left, bottom, right
        extremes = np.where(is_swapped[..., None], np.roll(extremes, 2, axis=1), extremes)
        return instances._replace(boxes=corners.reshape(-1, 4), extremes=self.transform_points(extremes, image_index))


def resize_image(image: Tensor, size: list[int]) -> Tensor:
    from torchvision.transforms.v2 import functional  # slow to import, and not needed to validate settings

    if image.is_cpu:
        return functional.resize(image, size, antialias=True)
    while list(image.shape[1:]) != size:
        min_size = [math.ceil(side / MAX_DOWNSCALE_PER_STEP) for side in image.shape[1:]]
        image = functional.resize(image, np.maximum(size, min_size).tolist(), antialias=True)
    return image


def _crop_image(image: Tensor, corners: np.ndarray) -> Tensor:
    (left, top), (right, bottom) = corners.tolist()
    return image[:, top:bottom, left:right]
