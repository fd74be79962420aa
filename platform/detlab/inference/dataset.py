"""Inference on a split of a sharded dataset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.console import progress_bar
from detlab.data import Data
from detlab.inference.class_mapping import ClassMapping
from detlab.inference.engine import InferenceEngine, extract_batch_size
from detlab.inference.inputs import ShardImages
from detlab.inference.loading import TrainedModel, load_model, restore_detector
from detlab.inference.recorded_data import check_held_out, open_model_dataset
from detlab.metrics.coco import COCO_MAX_DETECTIONS
from detlab.metrics.predictions import Predictions
from detlab.models.hardware import get_default_device
from detlab.run_store.storage import get_storage_root
from detlab_pipelines.batching.eval_batcher import EvalBatch, EvalBatcher
from detlab_pipelines.batching.prefetch import prefetch_batches
from detlab_pipelines.ground_truth import Category, GroundTruth, Split
from detlab_pipelines.shards.dataset import Dataset


class SplitPredictions(NamedTuple):
    model: TrainedModel
    categories: list[Category]  # with the ids that the split uses
    ground_truth: GroundTruth
    predictions: Predictions
    notes: list[str]


def predict_split(
    run: RunReference,
    data: Data | None,
    split: Split,
    settings: Settings | None,
    storage: str | Path | None,
    batch_size: int | None = None,
) -> SplitPredictions:
    """Run the model of `run` on `split` of `data`, which defaults to the run's own data."""
    batch_size, settings = extract_batch_size(batch_size, settings)
    model = load_model(run, get_default_device(), settings, storage)
    dataset = open_model_dataset(model, data, get_storage_root(storage))
    classes = ClassMapping.from_model(model, dataset.manifest.categories)
    ground_truth = classes.map_ground_truth(GroundTruth.from_table(dataset.read_ground_truth_table(split)))
    notes = [*dataset.manifest.notes, *classes.notes, *check_held_out(model, dataset, split)]
    model, limit_notes = fit_detection_limit(model, ground_truth, settings)
    predictions = classes.map_predictions(_predict_model_labels(model, dataset, split, batch_size))
    categories = [category.with_split_id(split) for category in classes.categories]
    return SplitPredictions(model, categories, ground_truth, predictions, [*model.spec.notes, *notes, *limit_notes])


def fit_detection_limit(
    model: TrainedModel, ground_truth: GroundTruth, settings: Settings
) -> tuple[TrainedModel, list[str]]:
    """Raise `max_detections` if an image has more objects, unless the flat `settings` set it. Return a note if so."""
    max_objects = int(ground_truth.take_boxes(~ground_truth.crowd).count_boxes().max(initial=0))
    limit = model.detector.config.detection_limit
    # A limit below COCO's can only be the user's choice.
    if "detector.max_detections" in settings or not COCO_MAX_DETECTIONS <= limit < max_objects:
        return model, []
    unfitted_config = model.spec.config.detector_config.model_copy(update={"max_detections": None})
    config = model.spec.config.with_detector_config(unfitted_config.fit_max_detections(max_objects))
    spec = model.spec.model_copy(update={"config": config})
    detector = restore_detector(spec, model.detector.state_dict(), model.detector.images_seen.device)
    note = f"Images have up to {max_objects:,} objects, so max_detections is {detector.config.detection_limit:,}."
    return replace(model, spec=spec, detector=detector), [note]


def predict_shards(model: TrainedModel, dataset: Dataset, split: Split) -> Predictions:
    """Return the predictions of `model` on `split` of its own training data, whose labels it shares."""
    return ClassMapping.from_model(model, dataset.manifest.categories).map_predictions(
        _predict_model_labels(model, dataset, split)
    )


def iter_shard_batches(batcher: EvalBatcher, dataset: Dataset, split: Split) -> Iterator[EvalBatch]:
    """Yield the prefetched batches of `split`, and show a progress bar."""
    images, num_processed = ShardImages(dataset, split), 0
    batches = (batch for window in images.split_windows() for batch in batcher(images.read(*window)))
    with progress_bar("Predicting", "images") as update_progress:
        for batch in prefetch_batches(batches, batcher.device):
            yield batch
            num_processed += len(batch.indices)
            update_progress(num_processed, len(images))


def _predict_model_labels(
    model: TrainedModel, dataset: Dataset, split: Split, batch_size: int | None = None
) -> Predictions:
    engine = InferenceEngine(model.spec, model.detector, batch_size)
    return Predictions.concatenate([engine(batch) for batch in iter_shard_batches(engine.batcher, dataset, split)])
