"""Random scales and positions of one image on a canvas.

An image's `size` is its height and width. Points, corners and extents are x, y.
"""

from typing import NamedTuple

import numpy as np

from detlab_pipelines.batching.augment import AugmentConfig, PatchSampling
from detlab_pipelines.batching.canvas import CanvasSpec, Size

CROP_MIN_IOUS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  # None keeps the whole image
CROP_ATTEMPTS, MIN_CROP_FRACTION = 50, 0.3
MAX_PATCH_SHIFT = 0.1  # fraction of the patch's side


class CropTransform(NamedTuple):
    """A transform that maps an image point p to p * scale + origin on the canvas."""

    scale: np.ndarray
    origin: np.ndarray


def sample_shift_crop(
    size: np.ndarray, canvas: Size, canvas_spec: CanvasSpec, augment: AugmentConfig, rng: np.random.Generator
) -> CropTransform:
    """Sample a scale and a position of the image on `canvas`. An image that exceeds `canvas` is cropped."""
    scale = canvas_spec.compute_scales(size) * sample_scale(augment, rng)
    margin = canvas - size * scale
    if augment.scale == (1, 1):  # without scale jitter, only an image that exceeds the canvas is shifted
        margin = np.rint(margin).clip(max=0)
        if not margin.any():
            return CropTransform(scale[::-1], np.zeros(2))
    return CropTransform(scale[::-1], (margin * rng.random(2))[::-1])


def sample_min_iou_crop(
    size: np.ndarray, boxes: np.ndarray, canvas: Size, canvas_spec: CanvasSpec, rng: np.random.Generator
) -> CropTransform:
    """Sample SSD's crop: with probability 0.5 expand up to 4 times, then crop to a minimum IoU with some box."""
    extent = size[::-1] * (rng.uniform(1, 4) if rng.random() < 0.5 else 1)
    corner = (size[::-1] - extent) * rng.random(2)
    min_iou = CROP_MIN_IOUS[rng.integers(len(CROP_MIN_IOUS))]
    if min_iou is not None and len(boxes):
        extents = extent * rng.uniform(MIN_CROP_FRACTION, 1, (CROP_ATTEMPTS, 2))
        corners = corner + (extent - extents) * rng.random((CROP_ATTEMPTS, 2))
        is_valid = _is_valid_crop(corners[:, None], extents[:, None], boxes, min_iou)
        if is_valid.any():
            extent, corner = extents[is_valid.argmax()], corners[is_valid.argmax()]
    scale = canvas_spec.compute_scales(extent[::-1], canvas)[::-1]
    return CropTransform(scale, -corner * scale)


def sample_patch_crop(
    size: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    patches: PatchSampling,
    augment: AugmentConfig,
    rng: np.random.Generator,
) -> CropTransform:
    """Sample a patch around one of `boxes` (G, 4), or at a random position."""
    if len(boxes) and rng.random() >= patches.random_fraction:
        label = rng.choice(np.unique(labels))  # sample the class first, to balance rare classes
        box = rng.choice(boxes[labels == label])
        box_size = np.sqrt((box[2:] - box[:2]).prod())
        center = (box[:2] + box[2:]) / 2
    else:
        box_size = rng.choice(patches.box_sizes) * size.max()
        center = size[::-1] * rng.random(2)
    scale = np.full(2, patches.object_size / box_size * sample_scale(augment, rng))
    center_in_patch = patches.side * (0.5 + rng.uniform(-MAX_PATCH_SHIFT, MAX_PATCH_SHIFT, 2))
    return CropTransform(scale, center_in_patch - center * scale)


def _is_valid_crop(corners: np.ndarray, extents: np.ndarray, boxes: np.ndarray, min_iou: float) -> np.ndarray:
    """Return which crops (attempts, 1, 2) are at most 2:1 and contain the center of a box with IoU >= `min_iou`."""
    low, high = boxes[:, :2], boxes[:, 2:]
    intersection = (np.minimum(corners + extents, high) - np.maximum(corners, low)).clip(0).prod(-1)
    ious = intersection / (extents.prod(-1) + (high - low).prod(-1) - intersection)
    contains_center = (abs((low + high) / 2 - corners - extents / 2) < extents / 2).all(-1)
    has_valid_aspect = extents.max(-1) <= 2 * extents.min(-1)
    return ((ious >= min_iou) & contains_center & has_valid_aspect).any(-1)


def sample_scale(augment: AugmentConfig, rng: np.random.Generator) -> float:
    if augment.scale_distribution == "uniform":
        return rng.uniform(*augment.scale)
    return float(np.exp(rng.uniform(*np.log(augment.scale))))
