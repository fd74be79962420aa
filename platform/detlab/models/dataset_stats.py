"""The dataset statistics needed to plan a run."""

from dataclasses import dataclass

import numpy as np

from detlab_pipelines.batching.instances import find_distinct_regions
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.shards.dataset import Dataset

MAX_SAMPLED_BOXES = 20_000


@dataclass(frozen=True)
class DatasetStats:
    """Statistics of the train split: computed once on the driver, and small enough to send to every worker."""

    dataset: Dataset
    sizes: np.ndarray  # (N, 2) height, width of each training image
    box_sizes: np.ndarray  # (G, 2) height, width of a sample of the boxes
    box_images: np.ndarray  # (G,) image index of each sampled box
    max_boxes: int  # per training image
    max_regions: int  # ignore regions per training image
    max_objects: int  # per image of any split
    masked_fraction: float  # fraction of the boxes that have a mask
    min_class_frequencies: np.ndarray  # (N,) fraction of training images with each image's rarest class; 1 if empty

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> DatasetStats:
        ground_truth = GroundTruth.from_table(dataset.read_ground_truth_table("train"))
        box_indices = np.flatnonzero(~ground_truth.crowd)
        if not len(box_indices):
            raise DataError("The train split has no ground-truth boxes other than crowd regions.")
        dataset.get_shards("val")  # fail early if the val split is missing
        held_out = GroundTruth.concatenate(
            [
                GroundTruth.from_table(dataset.read_ground_truth_table(split))
                for split in dataset.manifest.splits
                if split != "train"
            ]
        )
        max_boxes = _count_max_per_image(ground_truth.image_index[box_indices])
        sample = np.sort(np.random.default_rng(0).permutation(box_indices)[:MAX_SAMPLED_BOXES])
        image_indices = ground_truth.image_index[sample]
        corners = (
            ground_truth.boxes[sample].reshape(-1, 2, 2)[..., ::-1].clip(0, ground_truth.sizes[image_indices, None])
        )
        return cls(
            dataset=dataset,
            sizes=ground_truth.sizes,
            box_sizes=corners[:, 1] - corners[:, 0],
            box_images=image_indices,
            max_boxes=max_boxes,
            max_regions=_count_max_per_image(ground_truth.image_index[find_distinct_regions(ground_truth)]),
            max_objects=max(max_boxes, _count_max_per_image(held_out.image_index[~held_out.crowd])),
            masked_fraction=float(np.isfinite(ground_truth.extremes[box_indices, 0, 0]).mean()),
            min_class_frequencies=_compute_min_class_frequencies(
                ground_truth.image_index[box_indices], ground_truth.labels[box_indices], len(ground_truth)
            ),
        )

    def compute_repeat_factors(self, threshold: float) -> np.ndarray:
        """Return each training image's mean number of copies per epoch (Gupta et al., 2019)."""
        return np.sqrt(threshold / self.min_class_frequencies.astype(float)).clip(min=1)


def _compute_min_class_frequencies(image_index: np.ndarray, labels: np.ndarray, num_images: int) -> np.ndarray:
    distinct_labels, distinct_images = np.divmod(
        np.unique(labels.astype(np.int64) * num_images + image_index), num_images
    )
    frequencies = np.ones(num_images, np.float32)
    class_frequencies = (np.bincount(distinct_labels) / num_images).astype(np.float32)
    np.minimum.at(frequencies, distinct_images, class_frequencies[distinct_labels])
    return frequencies


def _count_max_per_image(image_index: np.ndarray) -> int:
    return int(np.bincount(image_index, minlength=1).max())
