"""Drawing detections on images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from detlab.console import progress_bar
from detlab.inference.image_rows import NUM_READER_THREADS, filter_readable
from detlab.inference.inputs import ImageSource
from detlab.inference.thresholds import DEFAULT_DISPLAY_THRESHOLD
from detlab.metrics.predictions import Predictions
from detlab_pipelines.drawing import draw_boxes
from detlab_pipelines.ground_truth import Category, Split
from detlab_pipelines.images import decode_upright_rgb
from detlab_pipelines.shards.dataset import Dataset

TILE_SIZE, GRID_COLUMNS, GRID_ROWS = 420, 3, 2
MAX_IMAGE_SIDE = 2048


def draw_detections(
    image: Image.Image, original_width: int, predictions: Predictions, categories: Sequence[Category]
) -> Image.Image:
    """Return `image` with `predictions` drawn on it. Boxes are rescaled from `original_width` to `image.width`."""
    captions = [
        f"{categories[label].name} {score:.2f}"
        for label, score in zip(predictions.labels, predictions.scores, strict=True)
    ]
    return draw_boxes(image, predictions.boxes * image.width / original_width, predictions.labels, captions)


def draw_detection_grid(
    dataset: Dataset,
    split: Split,
    predictions: Predictions,
    categories: Sequence[Category],
    threshold: float | None = None,
) -> Image.Image:
    """Return a grid of the first images of `split`, with the detections that score at least `threshold`."""
    threshold = DEFAULT_DISPLAY_THRESHOLD if threshold is None else threshold
    num_images = min(GRID_COLUMNS * GRID_ROWS, dataset.manifest.splits[split].images)
    tiles = []
    for index, row in enumerate(dataset.read(split, np.arange(num_images)).select(["image", "width"]).to_pylist()):
        displayed = predictions.take((predictions.image_index == index) & (predictions.scores >= threshold))
        thumbnail = ImageOps.contain(decode_upright_rgb(row["image"], min_side=TILE_SIZE), (TILE_SIZE, TILE_SIZE))
        tiles.append(draw_detections(thumbnail, row["width"], displayed, categories))
    return tile_images(tiles, GRID_COLUMNS)


def tile_images(tiles: Sequence[Image.Image], num_columns: int) -> Image.Image:
    """Arrange `tiles` in a row-major grid with a 2-pixel margin around each cell."""
    width, height = (max(sides) + 4 for sides in zip(*(tile.size for tile in tiles), strict=True))
    grid = Image.new("RGB", (width * min(num_columns, len(tiles)), height * -(-len(tiles) // num_columns)), "white")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % num_columns * width + 2, index // num_columns * height + 2))
    return grid


def write_visualizations(
    images: ImageSource,
    files: Sequence[str],
    predictions: Predictions,
    categories: Sequence[Category],
    output_directory: Path,
) -> None:
    """Write one annotated JPEG per readable image. `predictions` must be sorted by image index.

    Each file name starts with the 1-based image number, because the stems of `files` can repeat.
    """

    def write_image(window_predictions: Predictions, row: dict[str, Any]) -> None:
        image = decode_upright_rgb(row["image"], min_side=MAX_IMAGE_SIDE)
        image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        # Reversed, so that the highest score is drawn last, on top.
        displayed = window_predictions.take(np.flatnonzero(window_predictions.image_index == row["index"])[::-1])
        prefix = str(row["index"] + 1).zfill(len(str(len(files))))
        file_name = f"{prefix}-{PurePosixPath(files[row['index']]).stem[:60]}.jpg"
        draw_detections(image, row["width"], displayed, categories).save(output_directory / file_name, quality=90)

    output_directory.mkdir(exist_ok=True)
    with progress_bar("Drawing", "images") as update_progress, ThreadPoolExecutor(NUM_READER_THREADS) as executor:
        for start, stop in images.split_windows():
            window_predictions = predictions.take(np.arange(*np.searchsorted(predictions.image_index, (start, stop))))
            rows = filter_readable(images.read(start, stop)).to_pylist()
            list(executor.map(partial(write_image, window_predictions), rows))
            update_progress(stop, len(images))
