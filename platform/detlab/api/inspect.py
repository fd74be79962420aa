"""`detlab.inspect`: statistics and visualizations of target assignment, without training."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detlab.config.resolver import Settings, resolve_config
from detlab.console import progress_bar
from detlab.data import Data, open_dataset
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.inspection.assigner import Assigner
from detlab.inspection.batches import render_training_batches
from detlab.inspection.visualization import draw_targets, plot_anchors
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.outputs import RECORDS_DIRECTORY, reserve_output_directory
from detlab.run_store.info import get_run_name_prefix
from detlab.run_store.storage import get_storage_root
from detlab_detectors.anchor_based.clustering import compute_mean_best_iou
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.images import decode_upright_rgb

OUTPUT_PATTERNS = ("targets-*.png", "anchors.png", "batch-*.jpg")
SIZE_BIN_EDGES = (8, 16, 32, 64, 128, 256)
SIZE_BIN_NAMES = ("under 8", *(f"{low} to {high}" for low, high in pairwise(SIZE_BIN_EDGES)), "256 and over")


@dataclass(frozen=True)
class Coverage:
    """Statistics of the positive samples assigned to a set of ground-truth boxes."""

    boxes: int
    missed: int  # boxes with no positive sample
    missed_share: float
    median_positives: float

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> Coverage:
        """Summarize `counts`, the (G,) number of positives per box."""
        num_missed = int((counts == 0).sum())
        return cls(len(counts), num_missed, num_missed / len(counts), float(np.median(counts)))


@dataclass(frozen=True)
class Anchors:
    shapes: list[list[float]]  # width and height in input pixels
    mean_best_iou: float  # mean over boxes of the IoU with the best-matching anchor shape


@dataclass(frozen=True)
class TargetVisualization:
    file: str
    image: str


@dataclass(frozen=True)
class InspectionResult:
    detector: str
    images: int  # number of sampled images
    of_images: int  # number of training images with at least one box
    scales: list[float]  # image scales over which a box's positives are summed
    coverage: Coverage
    by_size: dict[str, Coverage]  # binned by the square root of the box area, in input pixels
    by_class: dict[str, Coverage]
    anchors: Anchors | None
    fitted: dict[str, Any]  # settings fitted to the data, except the anchors
    folder: str
    pictures: list[TargetVisualization]
    notes: list[str]
    batches: list[str]  # the images of training batches, with `augmented`


def inspect(
    detector: str | None,
    data: Data,
    *,
    out: str | Path | None = None,
    sample: int = 1000,
    pictures: int = 8,
    augmented: bool = False,
    recipe: str = "default",
    config: str | Path | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
    **keys: Any,
) -> InspectionResult:
    """Run a detector's target assignment on training images, without augmentation, and visualize some of them.

    Args:
        detector: A name from `detectors()` or `module:Class`. None takes `detector.name` from the settings.
        data: The dataset: one or more paths, a shard directory or a `Source`.
        out: Local output directory. Defaults to a directory under `$DETLAB_HOME/inspections`.
        sample: Maximum number of training images, sampled at random.
        pictures: Number of images to visualize. Half of them are those with the most boxes that have no positive.
        augmented: Whether to also draw the first `pictures` training batches, as the network receives them.
        recipe: The base settings, such as `default` or `paper`.
        config: YAML file of settings that override the recipe.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides by dotted key, such as `{"detector.box_weight": 2}`.
        **keys: Overrides as keywords, such as `image_size=512`.

    Returns:
        The counts of boxes with no positive sample (overall, by size and by class), the anchors, the settings fitted
        to the data, and the paths of the visualizations.
    """
    if sample < 1 or pictures < 0:
        raise UsageError(f"--sample ({sample}) must be at least 1, and --pictures ({pictures}) at least 0.")
    requested = resolve_config(detector, recipe, config, {**(settings or {}), **keys})
    if not out:
        out = get_home_directory() / "inspections" / get_run_name_prefix(requested)
        _remove_unrecorded_outputs(out)
    output_directory = reserve_output_directory("inspect", out, OUTPUT_PATTERNS)
    dataset = open_dataset(data, get_storage_root(storage))
    stats = DatasetStats.from_dataset(dataset)
    spec = ModelSpec.from_dataset(requested, stats)
    assigner = Assigner(spec)
    train_ground_truth = GroundTruth.from_table(dataset.read_ground_truth_table("train"))
    annotated_indices = np.unique(train_ground_truth.image_index[~train_ground_truth.crowd])
    sampled_indices = np.random.default_rng(0).permutation(annotated_indices)[:sample]
    ground_truth = train_ground_truth.take(sampled_indices)
    counts, box_sizes = _count_positives(assigner, ground_truth)
    image_indices, labels = ground_truth.image_index[~ground_truth.crowd], ground_truth.labels[~ground_truth.crowd]
    size_bins = np.digitize(np.sqrt(box_sizes.prod(axis=1)), SIZE_BIN_EDGES)

    visualizations, batch_files, anchors = [], [], None
    missed_per_image = np.bincount(image_indices, counts == 0)
    with output_directory.replace_files() as staging_directory:
        for number, image_index in enumerate(_select_images_to_draw(missed_per_image, pictures), 1):
            name = f"targets-{number}.png"
            image = decode_upright_rgb(dataset.read_image_bytes("train", sampled_indices[image_index]))
            panels = draw_targets(image, assigner(ground_truth, image_index), spec.categories)
            panels.save(staging_directory / name, compress_level=1)
            visualizations.append(
                TargetVisualization(str(output_directory.path / name), ground_truth.files[image_index])
            )
        for number, content in enumerate(render_training_batches(spec, stats, pictures) if augmented else (), 1):
            (staging_directory / (name := f"batch-{number}.jpg")).write_bytes(content)
            batch_files.append(str(output_directory.path / name))
        if (shapes := assigner.get_anchor_shapes()) is not None:
            mean_best_iou = compute_mean_best_iou(torch.tensor(box_sizes), shapes)
            anchors = Anchors(shapes.round(decimals=2).tolist(), mean_best_iou)
            plot_anchors(box_sizes, shapes.numpy()).savefig(staging_directory / "anchors.png")

    requested_settings = requested.to_flat_dict()
    fitted_settings = {
        key: value
        for key, value in spec.config.to_flat_dict().items()
        if value != requested_settings[key] and key != "detector.anchors"
    }
    return InspectionResult(
        detector=requested.detector_name,
        images=len(ground_truth),
        of_images=len(annotated_indices),
        scales=list(assigner.pyramid_scales or [1.0]),
        coverage=Coverage.from_counts(counts),
        by_size={
            SIZE_BIN_NAMES[index]: Coverage.from_counts(counts[size_bins == index]) for index in np.unique(size_bins)
        },
        by_class={
            spec.categories[label].name: Coverage.from_counts(counts[labels == label]) for label in np.unique(labels)
        },
        anchors=anchors,
        fitted=fitted_settings,
        folder=str(output_directory.path),
        pictures=visualizations,
        notes=[*spec.notes, *dataset.manifest.notes],
        batches=batch_files,
    )


def _remove_unrecorded_outputs(directory: Path) -> None:
    """Remove what release 0.1.0, which recorded no checksums, wrote to detlab's own `directory`."""
    if not (directory / RECORDS_DIRECTORY).exists():
        for file in [file for pattern in OUTPUT_PATTERNS for file in directory.glob(pattern)]:
            file.unlink()


def _select_images_to_draw(missed_per_image: np.ndarray, num_images: int) -> list[int]:
    """Return `num_images` image indices: half with the most missed boxes, then the first of the remaining images."""
    worst_indices = np.argsort(-missed_per_image, kind="stable")[: num_images // 2].tolist()
    return list(dict.fromkeys([*worst_indices, *range(len(missed_per_image))]))[:num_images]


def _count_positives(assigner: Assigner, ground_truth: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
    """Return each box's number of positives over all views (G,), and its width and height in input pixels (G, 2)."""
    counts, sizes = [], []
    with progress_bar("Assigning targets", "images") as update:
        for image_index in range(len(ground_truth)):
            views = assigner(ground_truth, image_index)
            counts.append(np.sum([view.count_positives() for view in views], axis=0))
            sizes.append((views[-1].boxes[:, 2:] - views[-1].boxes[:, :2]) / views[-1].scale)
            update(image_index + 1, len(ground_truth))
    return np.concatenate(counts), np.concatenate(sizes)
