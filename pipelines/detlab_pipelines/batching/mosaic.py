"""The layout of a mosaic: four images, each with one corner on a common point."""

import numpy as np

from detlab_pipelines.batching.canvas import Size
from detlab_pipelines.batching.crops import CropTransform

QUADRANT_DIRECTIONS = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)])  # x, y from the common point


def place_mosaic_tiles(
    sizes: np.ndarray, scales: np.ndarray, canvas: Size, junction: np.ndarray, zoom: float
) -> tuple[list[CropTransform], np.ndarray]:
    """Return the transforms onto `canvas` of images of `sizes` (4, 2), and the (4, 2, 2) corners of their quadrants.

    The images are resized by `scales` (4, 2) onto a mosaic of twice the canvas's height and width, where they meet at
    the x, y fractions `junction`. The mosaic is resized by `zoom` and centered. It is never materialized.
    """
    extent = np.array(canvas[::-1])
    point = np.rint(extent * (0.5 + zoom * (2 * junction - 1)))
    outer_corners = extent * (0.5 + zoom * QUADRANT_DIRECTIONS)
    quadrants = np.stack([np.minimum(point, outer_corners), np.maximum(point, outer_corners)], axis=1)
    origins = point - (QUADRANT_DIRECTIONS < 0) * (sizes * scales * zoom)[:, ::-1]
    return [CropTransform(*pair) for pair in zip(scales[:, ::-1] * zoom, origins, strict=True)], quadrants
