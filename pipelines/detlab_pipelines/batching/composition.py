"""Drawing a batch's layouts, and mapping the boxes of their images to match."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from detlab_pipelines.batching.canvas import Size
from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.batching.layout import SampleLayout
from detlab_pipelines.batching.rotation import RotationTransform, build_rotation_matrices, rotate_images
from detlab_pipelines.batching.transforms import ResizeTransform

MIN_VISIBLE_FRACTION = 0.25  # fraction of a box's area that must remain for it to stay a target


class Composition:
    """The geometry of a batch. Tiles are resized onto layers, mixup blends two layers, and the result is rotated.

    Layer i is the first of sample i, and second layers follow those. A layer is `canvas` with `margin` (x, y) on every
    side, which is 0 without rotation and shear. `sizes` (N, 2) are those of the images that the tiles refer to.
    """

    def __init__(self, layouts: Sequence[SampleLayout], sizes: np.ndarray, canvas: Size, margin: np.ndarray) -> None:
        self.layouts, self.canvas = layouts, canvas
        self.layer_size = canvas[0] + 2 * int(margin[1]), canvas[1] + 2 * int(margin[0])
        mixed_samples = [index for index, layout in enumerate(layouts) if layout.mixup_tiles]
        self.mixup_layers = {sample: layer for layer, sample in enumerate(mixed_samples, len(layouts))}
        tiles, sample_indices, self.layer_indices = [], [], []
        for index, layout in enumerate(layouts):
            tiles += [tile.translate(margin) for tile in (*layout.tiles, *layout.mixup_tiles)]
            sample_indices += [index] * (len(layout.tiles) + len(layout.mixup_tiles))
            self.layer_indices += [index for _ in layout.tiles] + [self.mixup_layers[index] for _ in layout.mixup_tiles]
        self.sample_indices = np.array(sample_indices)
        self.rows, crops, bounds, flips = zip(*tiles, strict=True)
        integer_bounds = np.rint(np.clip(bounds, 0, self.layer_size[::-1])).astype(int)
        self.resize = ResizeTransform.from_crops(crops, sizes[list(self.rows)], np.array(flips), integer_bounds)
        degrees = np.array([layout.degrees for layout in layouts])
        self.rotation = RotationTransform(build_rotation_matrices(degrees), canvas, margin) if margin.any() else None

    def transform_instances(self, per_image: Sequence[Instances], by_center: bool) -> Instances:
        """Return the samples' clipped instances. An object stays by its visible area, or in its tile `by_center`."""
        resized = self.resize.transform_instances(Instances.concatenate([per_image[row] for row in self.rows]))
        bounds = self.resize.visible[resized.image_index]
        instances, visible_fractions = resized.clip(bounds)
        if by_center:
            centers = resized.boxes.reshape(-1, 2, 2).mean(axis=1)
            has_center = ((centers > bounds[:, 0]) & (centers < bounds[:, 1])).all(axis=1)
            visible_fractions = (visible_fractions > 0) * (has_center | instances.crowd)
        instances = instances._replace(image_index=self.sample_indices[instances.image_index])
        if self.rotation:
            rotated = self.rotation.transform_instances(instances)
            instances, fractions_on_canvas = rotated.clip(np.array([[(0, 0), self.canvas[::-1]]]))
            visible_fractions = visible_fractions * fractions_on_canvas
        return instances.take(
            np.where(instances.crowd, visible_fractions > 0, visible_fractions >= MIN_VISIBLE_FRACTION)
        )

    def render_images(self, images: Sequence[Tensor]) -> Tensor:
        """Return the (B, H, W, 3) samples, from 0 to 255. `images` are (3, h, w) uint8."""
        grid = self.rotation.build_grid(images[0].device) if self.rotation else None
        layers = self.resize.warp_images([images[row] for row in self.rows], self.layer_size, self.layer_indices)
        pixels = layers[: len(self.layouts)].float()
        for sample, layer in self.mixup_layers.items():
            pixels[sample].lerp_(layers[layer].float(), self.layouts[sample].mixup_weight)
        return pixels if grid is None else rotate_images(pixels, grid)
