"""The random parameters of one training sample: which images it shows, where, and in which colors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detlab_pipelines.batching.augment import MOSAIC_TILES, AugmentConfig, PatchSampling
from detlab_pipelines.batching.canvas import CanvasSpec, Size
from detlab_pipelines.batching.crops import (
    CropTransform,
    sample_min_iou_crop,
    sample_patch_crop,
    sample_scale,
    sample_shift_crop,
)
from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.batching.mosaic import place_mosaic_tiles

MIXUP_BETA = 32  # both parameters of the blend weight's beta distribution
UNBOUNDED = np.array([(-np.inf, -np.inf), (np.inf, np.inf)])


class Tile(NamedTuple):
    """One image on a canvas."""

    row: int  # the image's index in the batch's table
    crop: CropTransform
    bounds: np.ndarray  # (2, 2) corners of the region that it may cover
    flips: np.ndarray  # horizontal, vertical

    def translate(self, offset: np.ndarray) -> Tile:
        return self._replace(crop=self.crop._replace(origin=self.crop.origin + offset), bounds=self.bounds + offset)


class SampleLayout(NamedTuple):
    tiles: list[Tile]  # one, or the four of a mosaic
    mixup_tiles: list[Tile]  # a second layer of as many, or none
    mixup_weight: float
    degrees: np.ndarray  # rotation, shear along x, shear along y
    color_jitter: np.ndarray  # brightness, contrast, saturation, hue
    noise_seed: int


@dataclass(frozen=True, kw_only=True)
class LayoutSampler:
    """Samples layouts of the decoded images of one batch."""

    sizes: np.ndarray  # (N, 2) height, width
    instances: Sequence[Instances]  # of each image
    canvas: Size
    canvas_spec: CanvasSpec
    augment: AugmentConfig
    patches: PatchSampling | None

    def __call__(self, row: int, group: range | None, rng: np.random.Generator) -> SampleLayout:
        """Return the layout of the image at `row`. Mosaic and mixup add images from the rows of `group`, if given."""
        augment = self.augment
        # A resumed run of release 0.1.0 depends on the order of these four draws, so all others follow them.
        crop, is_flipped = self._sample_crop(row, rng), rng.random() < augment.flip
        color_jitter, noise_seed = augment.color * (2 * rng.random(4) - 1), int(rng.integers(2**32))

        tiles = [Tile(row, crop, UNBOUNDED, np.array([is_flipped, rng.random() < augment.vertical_flip]))]
        degrees = rng.uniform(-1, 1, 3) * (augment.rotate, augment.shear, augment.shear)
        mixup_tiles, mixup_weight = [], 0.0
        if group:
            partners = [other for other in group if other != row] or [row]
            if is_mosaic := rng.random() < augment.mosaic:
                tiles = self._sample_mosaic([row, *rng.permutation(partners)], rng)
            if rng.random() < augment.mixup:
                rows = [*rng.permutation(partners), row]
                mixup_tiles = self._sample_mosaic(rows, rng) if is_mosaic else [self._sample_tile(rows[0], rng)]
                mixup_weight = rng.beta(MIXUP_BETA, MIXUP_BETA)
        tiles, mixup_tiles = self._translate_tiles(tiles, rng), self._translate_tiles(mixup_tiles, rng)
        return SampleLayout(tiles, mixup_tiles, mixup_weight, degrees, color_jitter, noise_seed)

    def _sample_crop(self, row: int, rng: np.random.Generator) -> CropTransform:
        size, objects = self.sizes[row], self.instances[row].take_objects()
        if self.patches:
            return sample_patch_crop(size, objects.boxes, objects.labels, self.patches, self.augment, rng)
        if self.augment.crop == "min_iou":
            return sample_min_iou_crop(size, objects.boxes, self.canvas, self.canvas_spec, rng)
        return sample_shift_crop(size, self.canvas, self.canvas_spec, self.augment, rng)

    def _sample_flips(self, rng: np.random.Generator) -> np.ndarray:
        return rng.random(2) < (self.augment.flip, self.augment.vertical_flip)

    def _sample_tile(self, row: int, rng: np.random.Generator) -> Tile:
        return Tile(row, self._sample_crop(row, rng), UNBOUNDED, self._sample_flips(rng))

    def _sample_mosaic(self, candidate_rows: Sequence[int], rng: np.random.Generator) -> list[Tile]:
        """Return the first four of `candidate_rows`, which repeat if they are fewer, in random quadrants."""
        rows = rng.permutation(np.resize(candidate_rows, MOSAIC_TILES))
        sizes, junction, zoom = self.sizes[rows], rng.uniform(0.25, 0.75, 2), sample_scale(self.augment, rng)
        crops, quadrants = place_mosaic_tiles(
            sizes, self.canvas_spec.compute_scales(sizes), self.canvas, junction, zoom
        )
        return [
            Tile(row, crop, quadrant, self._sample_flips(rng))
            for row, crop, quadrant in zip(rows.tolist(), crops, quadrants, strict=True)
        ]

    def _translate_tiles(self, tiles: list[Tile], rng: np.random.Generator) -> list[Tile]:
        offset = np.rint(rng.uniform(-1, 1, 2) * self.augment.translate * self.canvas[::-1])
        return [tile.translate(offset) for tile in tiles]
