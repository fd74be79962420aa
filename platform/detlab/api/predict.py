"""`detlab.predict`: batch inference on image files or shards."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import torch

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.inference.class_mapping import ClassMapping
from detlab.inference.engine import InferenceEngine, extract_batch_size
from detlab.inference.image_rows import filter_readable, list_conversion_losses, list_read_errors
from detlab.inference.inputs import FileImages, ImagePaths, ImageSource, ShardImages, open_images
from detlab.inference.loading import load_model
from detlab.inference.local import merge_windows, predict_locally
from detlab.inference.thresholds import (
    Threshold,
    count_limited_images,
    filter_by_score,
    get_stored_thresholds,
    resolve_display_thresholds,
    resolve_score_thresholds,
)
from detlab.inference.visualization import write_visualizations
from detlab.metrics.coco_results import (
    INDEX_FILE,
    RESULTS_FILE,
    ImageIndex,
    IndexedImage,
    assign_integer_ids,
    encode_results,
)
from detlab.metrics.detection_limits import LIMIT_HINT
from detlab.models.hardware import get_default_device
from detlab.outputs import reserve_output_directory
from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Category, SourceId, Split

MIN_IMAGES_FOR_RAY = 2000  # fewer images take less time than Ray's startup
VISUALIZATION_DIRECTORY = "pictures"


@dataclass(frozen=True)
class PredictResult:
    name: str
    run_id: str | None
    images: int  # number of readable images, counting each frame
    detections: int
    per_class: dict[str, int]
    unreadable: list[str]  # one message per skipped file or frame, with the cause
    images_per_second: float  # including image reading and Ray's startup
    results: str  # path of the COCO results file
    index: str  # path of the COCO file that lists the images
    pictures: str | None  # directory of the visualizations
    thresholds: dict[str, float]  # the best-F1 thresholds that the checkpoint stores, by class name
    notes: list[str]


def predict(
    run: RunReference,
    images: ImagePaths,
    *,
    out: str | Path,
    threshold: Threshold | None = None,
    pictures: bool = False,
    split: Split | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    follow_links: bool = False,
    storage: str | Path | None = None,
    settings: Settings | None = None,
) -> PredictResult:
    """Run inference on images, and write the detections in COCO results format.

    Every frame of a file is an image. A file that is not a readable image is skipped and reported in the result.

    Args:
        run: A run's name, MLflow id, checkpoint path or result, or a `models:/` URI.
        images: Image files, directories of images, or one shard directory.
        out: Local output directory.
        threshold: Confidence threshold: one score, "best" for the run's best-F1 thresholds, scores by class name, or a
            file saved by `evaluate`.
        pictures: Whether to also draw the detections on each image.
        split: The split to read if `images` is a shard directory. Defaults to `val`.
        workers: Number of Ray Data workers. If None, Ray is used only for many images on several GPUs or a cluster.
        batch_size: Images per batch, which affects only speed and memory.
        follow_links: Whether to follow symbolic links that point outside the given directories.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides of test-time augmentation and decoding settings, by dotted key.

    Returns:
        The image and detection counts, the read errors, the throughput and the output paths.
    """
    batch_size, settings = extract_batch_size(batch_size, settings)
    output_directory = reserve_output_directory("predict", out, list_output_patterns(pictures))
    source = open_images(images, split, output_directory.list_previous_files(), follow_links)
    use_ray = workers is not None or should_use_ray(len(source))
    model = load_model(run, torch.device("cpu") if use_ray else get_default_device(), settings, storage)
    score_thresholds = resolve_score_thresholds(threshold, model)
    categories, notes = [category.with_split_id("val") for category in model.spec.categories], list(model.spec.notes)
    classes = None
    if isinstance(source, ShardImages):
        classes = ClassMapping.from_model(model, source.dataset.manifest.categories)
        categories = [category.with_split_id(source.split) for category in classes.categories]
        notes += source.dataset.manifest.notes + classes.notes

    start_time = time.perf_counter()
    if use_ray:
        from detlab.inference.ray_data import predict_on_ray

        windows = predict_on_ray(model, source, workers, batch_size)
    else:
        readers = (partial(source.read, *window) for window in source.split_windows())
        windows = predict_locally(InferenceEngine(model.spec, model.detector, batch_size), readers)
    image_table, model_detections = merge_windows(
        (window._replace(predictions=filter_by_score(window.predictions, score_thresholds)) for window in windows),
        len(source),
    )
    detections = classes.map_predictions(model_detections) if classes else model_detections
    elapsed_seconds = time.perf_counter() - start_time
    image_ids, files = source.get_ids_and_files()
    index = _build_image_index(source, image_table, image_ids, files, categories)
    if not index.images:
        raise DataError(f"No image is readable. {index.unreadable[0]}")

    with output_directory.replace_files() as staging_directory:
        (staging_directory / RESULTS_FILE).write_bytes(encode_results(detections, image_ids, categories, files))
        (staging_directory / INDEX_FILE).write_bytes(msgspec.json.encode(index))
        if pictures:
            displayed = filter_by_score(model_detections, resolve_display_thresholds(threshold, model))
            displayed = classes.map_predictions(displayed) if classes else displayed
            write_visualizations(source, files, displayed, categories, staging_directory / VISUALIZATION_DIRECTORY)

    limit = model.detector.config.detection_limit
    if limited_count := count_limited_images(model_detections, model):
        notes.append(
            f"{limited_count:,} of {len(index.images):,} images reach max_detections={limit:,} with confident "
            f"detections, so objects may be missing. {LIMIT_HINT}"
        )
    if index.converted:
        notes.append(f"Channels were dropped or merged: {format_names(index.converted, 3)}.")
    if index.ignored:
        names = format_names((Path(file).name for file in index.ignored), 3)
        notes.append(f"Annotation files and hidden files are not predicted: {names}.")
    class_counts = np.bincount(detections.labels, minlength=len(categories)).tolist()
    return PredictResult(
        name=model.name,
        run_id=model.run_id,
        images=len(index.images),
        detections=len(detections),
        per_class={category.name: count for category, count in zip(categories, class_counts, strict=True)},
        unreadable=index.unreadable,
        images_per_second=len(index.images) / elapsed_seconds,
        results=str(output_directory.path / RESULTS_FILE),
        index=str(output_directory.path / INDEX_FILE),
        pictures=str(output_directory.path / VISUALIZATION_DIRECTORY) if pictures else None,
        thresholds=get_stored_thresholds(model),
        notes=notes,
    )


def list_output_patterns(pictures: bool) -> list[str]:
    """Return the glob patterns of the files that `predict` writes to its output directory."""
    return [RESULTS_FILE, INDEX_FILE, *([f"{VISUALIZATION_DIRECTORY}/*.jpg"] if pictures else [])]


def should_use_ray(num_images: int) -> bool:
    """Return whether Ray is faster. On a single local device, it only adds startup time and a copy of each image."""
    has_cluster = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    return num_images >= MIN_IMAGES_FOR_RAY and (has_cluster or torch.cuda.device_count() > 1)


def _build_image_index(
    source: ImageSource,
    image_table: pa.Table,
    image_ids: Sequence[SourceId],
    files: list[str],
    categories: list[Category],
) -> ImageIndex:
    listing = source if isinstance(source, FileImages) else FileImages([])
    images = [
        IndexedImage(
            image_ids[row["index"]], files[row["index"]], row["height"], row["width"], listing.frames.get(row["index"])
        )
        for row in filter_readable(image_table).to_pylist()
    ]
    return ImageIndex(
        images=images,
        categories=[
            {"id": id, "name": category.name}
            for id, category in zip(assign_integer_ids(categories), categories, strict=True)
        ],
        unreadable=list_read_errors(image_table) + listing.skipped,
        unreadable_files=sorted(set(files) - {image.file_name for image in images}),
        converted=list_conversion_losses(image_table),
        ignored=listing.ignored,
    )
