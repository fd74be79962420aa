"""Conversion of shard rows to an augmented training batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detlab_detectors.tensors import Noise, Targets
from detlab_pipelines.batching.augment import AugmentConfig, PatchSampling
from detlab_pipelines.batching.canvas import CanvasSpec, Size
from detlab_pipelines.batching.color import apply_color_matrices, build_color_matrices
from detlab_pipelines.batching.composition import Composition
from detlab_pipelines.batching.crops import MIN_CROP_FRACTION
from detlab_pipelines.batching.custom_transform import apply_custom_transform
from detlab_pipelines.batching.decoding import FallbackCallback
from detlab_pipelines.batching.instances import Instances, TargetCapacity
from detlab_pipelines.batching.large_images import decode_for_scales
from detlab_pipelines.batching.layout import LayoutSampler
from detlab_pipelines.batching.rotation import compute_margin
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.stream.rows import TrainRows

MIN_DENSE_BOXES, DENSE_RATIO = 256, 4  # an image is dense above both this count and this multiple of the median


class TrainBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W) in [0, 1], channels last
    targets: Targets
    noise: Noise

    def split(self, num_splits: int) -> list[TrainBatch]:
        """Split into `num_splits` batches of nearly equal size."""
        tensors = (self.images, self.noise.seeds, *self.targets)
        parts = zip(*(tensor.tensor_split(num_splits) for tensor in tensors), strict=True)
        return [TrainBatch(images, Targets(*targets), Noise(seeds)) for images, seeds, *targets in parts]

    def separate_dense_images(self) -> list[TrainBatch]:
        """Split off the images with far more boxes than the rest, so that the rest need not be padded as much."""
        counts = self.targets.valid.sum(dim=1)
        is_dense = counts > max(MIN_DENSE_BOXES, DENSE_RATIO * int(counts.median()))
        if not is_dense.any():
            return [self]
        return [
            TrainBatch(
                self.images[mask],
                Targets(*(tensor[mask] for tensor in self.targets)).slice_boxes(0, max(1, int(counts[mask].max()))),
                Noise(self.noise.seeds[mask]),
            )
            for mask in (~is_dense, is_dense)
        ]


@dataclass(frozen=True, kw_only=True)
class TrainBatcher:
    """A batch builder whose randomness depends only on the seed, epoch and sample id, not on the rank."""

    canvas_spec: CanvasSpec
    augment: AugmentConfig
    num_classes: int
    seed: int
    device: torch.device
    patches: PatchSampling | None = None
    capacity: TargetCapacity = TargetCapacity()  # noqa: RUF009
    ignore_crowd: bool = True  # if False, crowd regions are background
    on_fallback: FallbackCallback = warnings.warn

    def __call__(self, rows: TrainRows) -> TrainBatch:
        ground_truth = GroundTruth.from_table(rows.table)
        rngs = [np.random.default_rng([self.seed, rows.epoch, sample_id]) for sample_id in rows.sample_ids]
        images, instances = self._load_images(rows.table["image"].to_pylist(), ground_truth, rngs)
        sizes, canvas = np.array([image.shape[1:] for image in images]), self._get_canvas(ground_truth.sizes[0])
        sample_layout = LayoutSampler(
            sizes=sizes,
            instances=instances,
            canvas=canvas,
            canvas_spec=self.canvas_spec,
            augment=self.augment,
            patches=self.patches,
        )
        layouts = [sample_layout(row, group, rngs[row]) for row, group in rows.mixing_groups.items()]
        composition = Composition(layouts, sizes, canvas, compute_margin(self.augment, canvas))
        by_center = self.augment.crop == "min_iou" and not self.patches

        # Host-to-device copies synchronize, so they precede the launch of the image kernels.
        targets = composition.transform_instances(instances, by_center).to_targets(len(layouts), self.capacity)
        targets = targets.to(self.device)
        noise = Noise(torch.tensor([layout.noise_seed for layout in layouts], device=self.device))
        color_matrices = build_color_matrices(np.array([layout.color_jitter for layout in layouts]))
        color_tensor = torch.tensor(color_matrices, dtype=torch.float32, device=self.device)
        return TrainBatch(apply_color_matrices(composition.render_images(images), color_tensor), targets, noise)

    def _load_images(
        self, encoded: Sequence[bytes], ground_truth: GroundTruth, rngs: Sequence[np.random.Generator]
    ) -> tuple[list[Tensor], list[Instances]]:
        """Return each image and its instances, after `augment.transform`. It may be smaller than its original."""
        max_scales = self._compute_max_scales(ground_truth.sizes)
        images = decode_for_scales(encoded, ground_truth.sizes, max_scales, self.device, self.on_fallback)
        instances = Instances.from_ground_truth(ground_truth, np.array([image.shape[1:] for image in images]))
        per_image = (instances if self.ignore_crowd else instances.take_objects()).split_images(len(images))
        if name := self.augment.transform:
            for row, (rng, file) in enumerate(zip(rngs, ground_truth.files, strict=True)):
                seed = int(rng.spawn(1)[0].integers(2**32))  # spawning leaves the other augmentations unchanged
                images[row], per_image[row] = apply_custom_transform(
                    name, images[row], per_image[row], seed, self.num_classes, file
                )
        return images, per_image

    def _compute_max_scales(self, sizes: np.ndarray) -> np.ndarray:
        """Return (N, 2): bounds on the scales at which a layout shows images of `sizes` (N, 2)."""
        if self.patches or self.augment.transform:  # a small object or crop is enlarged without limit
            return np.ones(sizes.shape)
        crop_zoom = 1 / MIN_CROP_FRACTION if self.augment.crop == "min_iou" else 0
        return self.canvas_spec.compute_scales(sizes) * max(crop_zoom, self.augment.scale[1])

    def _get_canvas(self, size: np.ndarray) -> Size:
        """Return the batch's canvas from one image's `size`; the sampler never mixes canvases in a batch."""
        if self.patches:
            return self.patches.side, self.patches.side
        return self.canvas_spec.canvases[self.canvas_spec.get_canvas_indices(size)]
