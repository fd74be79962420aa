"""The ground-truth instances of a batch, between shard rows and padded targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detlab_detectors.boxes import side_midpoints
from detlab_detectors.tensors import Targets
from detlab_pipelines.ground_truth import GroundTruth

MIN_BOX_SIDE = 0.1  # pixels


class TargetCapacity(NamedTuple):
    """The lengths that a batch's targets are padded to. Without any, they are padded to its longest."""

    box_counts: tuple[int, ...] = ()  # ascending; a batch takes the first that its fullest image fits
    max_regions: int | None = None

    def fit_counts(self, num_boxes: int, num_regions: int) -> tuple[int | None, int | None]:
        """Return the padded counts. A custom transform may exceed the capacity, which is then multiplied."""

        def fit_count(count: int, capacities: Sequence[int]) -> int:
            return next(
                (size for size in capacities if size >= count), math.ceil(count / capacities[-1]) * capacities[-1]
            )

        return (
            fit_count(num_boxes, self.box_counts) if self.box_counts else None,
            fit_count(num_regions, [self.max_regions]) if self.max_regions else None,
        )


class Instances(NamedTuple):
    image_index: np.ndarray  # (G,) ascending
    boxes: np.ndarray  # (G, 4)
    labels: np.ndarray  # (G,)
    extremes: np.ndarray  # (G, 4, 2)
    crowd: np.ndarray  # (G,) True for an ignore region, which is not an object

    @classmethod
    def from_ground_truth(cls, ground_truth: GroundTruth, sizes: np.ndarray) -> Instances:
        """Return the instances, scaled and clipped to images of `sizes` (N, 2), as height and width."""
        bounds = sizes[ground_truth.image_index, None, ::-1]
        scale = bounds / ground_truth.sizes[ground_truth.image_index, None, ::-1]
        boxes = (ground_truth.boxes.reshape(-1, 2, 2) * scale).clip(0, bounds).reshape(-1, 4)
        extremes = np.where(
            np.isnan(ground_truth.extremes), side_midpoints(torch.from_numpy(boxes)), ground_truth.extremes * scale
        )
        instances = cls(ground_truth.image_index, boxes, ground_truth.labels, extremes, ground_truth.crowd)
        is_kept = ~ground_truth.crowd
        is_kept[find_distinct_regions(ground_truth)] = True
        return instances.take(is_kept)

    @classmethod
    def from_boxes(cls, image_index: np.ndarray, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> Instances:
        """Return instances whose extreme points are the midpoints of the sides."""
        return cls(image_index, boxes, labels, side_midpoints(torch.from_numpy(boxes)).numpy(), crowd)

    @classmethod
    def concatenate(cls, per_image: Sequence[Instances]) -> Instances:
        """Return the instances of several images, whose indices become their positions in `per_image`."""
        image_index = np.repeat(np.arange(len(per_image)), [len(instances.boxes) for instances in per_image])
        return cls(*map(np.concatenate, zip(*per_image, strict=True)))._replace(image_index=image_index)

    def split_images(self, num_images: int) -> list[Instances]:
        return [self.take(self.image_index == index) for index in range(num_images)]

    def take(self, mask: np.ndarray) -> Instances:
        return Instances(*(values[mask] for values in self))

    def clip(self, bounds: np.ndarray) -> tuple[Instances, np.ndarray]:
        """Return the instances clipped to the corners `bounds` (G or 1, 2, 2), and each area's remaining fraction."""
        corners = self.boxes.reshape(-1, 2, 2)
        clipped = corners.clip(bounds[:, :1], bounds[:, 1:])
        extents, areas = clipped[:, 1] - clipped[:, 0], (corners[:, 1] - corners[:, 0]).prod(axis=1)
        is_visible = (extents >= MIN_BOX_SIDE).all(axis=1)
        fractions = np.divide(extents.prod(axis=1), areas, out=np.zeros(len(areas)), where=is_visible)
        extremes = self.extremes.clip(clipped[:, :1], clipped[:, 1:])
        return self._replace(boxes=clipped.reshape(-1, 4), extremes=extremes), fractions

    def take_objects(self) -> Instances:
        return self.take(~self.crowd)

    def to_targets(self, num_images: int, capacity: TargetCapacity = TargetCapacity()) -> Targets:  # noqa: B008
        """Return the instances of `num_images` images, padded to `capacity`."""

        def split_by_image(values: np.ndarray, mask: np.ndarray) -> tuple[Tensor, ...]:
            counts = np.bincount(self.image_index[mask], minlength=num_images).tolist()
            return torch.tensor(values[mask]).split(counts)

        boxes, labels, extremes = (
            split_by_image(values, ~self.crowd) for values in (self.boxes, self.labels, self.extremes)
        )
        regions = split_by_image(self.boxes, self.crowd)
        max_boxes, max_regions = capacity.fit_counts(max(map(len, boxes)), max(map(len, regions)))
        return Targets.pad(boxes, labels, extremes, max_boxes, regions, max_regions)


def find_distinct_regions(ground_truth: GroundTruth) -> np.ndarray:
    """Return the indices of the crowd boxes. A region that is repeated for several classes counts once."""
    indices = np.flatnonzero(ground_truth.crowd)
    regions = np.column_stack([ground_truth.image_index[indices], ground_truth.boxes[indices]])
    return indices[np.unique(regions, axis=0, return_index=True)[1]]
