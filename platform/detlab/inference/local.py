"""Inference on windows of image rows in the current process."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from detlab.console import progress_bar
from detlab.inference.engine import InferenceEngine
from detlab.inference.image_rows import filter_readable
from detlab.metrics.predictions import Predictions
from detlab_pipelines.batching.prefetch import prefetch_batches


class WindowPredictions(NamedTuple):
    images: pa.Table  # columns `index`, `height`, `width`, `error` and `loss`
    predictions: Predictions


def predict_rows(engine: InferenceEngine, rows: pa.Table) -> WindowPredictions:
    """Run `engine` on the readable images of `rows`."""
    batches = prefetch_batches(engine.batcher(filter_readable(rows)), engine.device)
    batch_predictions = [engine(batch) for batch in batches]
    return WindowPredictions(rows.drop_columns("image"), Predictions.concatenate(batch_predictions))


def predict_locally(
    engine: InferenceEngine, window_readers: Iterable[Callable[[], pa.Table]]
) -> Iterator[WindowPredictions]:
    """Yield the predictions of each window in order. A thread reads the next window during inference."""
    with ThreadPoolExecutor(1, "read-ahead") as executor:
        futures = map(executor.submit, window_readers)
        future = next(futures, None)
        while future:
            rows, future = future.result(), next(futures, None)
            yield predict_rows(engine, rows)


def merge_windows(windows: Iterable[WindowPredictions], num_images: int) -> WindowPredictions:
    """Concatenate `windows`, sorted by image index, and show a progress bar over `num_images`."""
    completed, num_processed = [], 0
    with progress_bar("Predicting", "images") as update_progress:
        for window in windows:
            completed.append(window)
            num_processed += len(window.images)
            update_progress(num_processed, num_images)
    predictions = Predictions.concatenate([window.predictions for window in completed])
    images = pa.concat_tables(window.images for window in completed).sort_by("index")
    return WindowPredictions(images, predictions.take(np.argsort(predictions.image_index, kind="stable")))
