"""Writing checkpoints, events and predictions to the run directory from a background thread of rank 0."""

import io
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from detlab.inference.batch_visualization import copy_drawn_images, render_batch_jpeg
from detlab.inference.dataset import predict_shards
from detlab.inference.loading import TrainedModel, restore_detector
from detlab.inference.visualization import draw_detection_grid
from detlab.metrics.coco_results import encode_results
from detlab.metrics.matching import find_operating_point, match_detections
from detlab.metrics.predictions import Predictions
from detlab.metrics.thresholds import find_best_thresholds
from detlab.models.checkpoint import Checkpoint, copy_to_cpu
from detlab.models.spec import ModelSpec
from detlab.models.training_record import TrainingRecord
from detlab.run_store.directory import (
    BEST_CHECKPOINT_FILE,
    COCO_RESULTS_FILE,
    FIRST_BATCH_FILE,
    GROUND_TRUTH_FILE,
    LAST_CHECKPOINT_FILE,
    PREDICTIONS_FILE,
    TEST_GROUND_TRUTH_FILE,
    TEST_PREDICTIONS_FILE,
    TRAINED_ON_COLUMN,
    VISUALIZATION_FILE,
    RunDirectory,
)
from detlab.run_store.events import EndEvent, Event, ValidationEvent
from detlab.training.best_checkpoint import write_best_checkpoint, write_table
from detlab.training.loop import Trainer
from detlab_pipelines.batching.train_batcher import TrainBatch
from detlab_pipelines.ground_truth import GroundTruth, Split
from detlab_pipelines.shards.dataset import Dataset

REMOTE_POLL_SECONDS = 5.0


class Checkpointer:
    """Runs writes in submission order, and none after one has failed.

    The event log therefore never refers to a missing file, and the last checkpoint is never ahead of the event log.
    """

    def __init__(self, run: RunDirectory, spec: ModelSpec, dataset: Dataset, record: TrainingRecord) -> None:
        self.run, self.spec, self.dataset, self.record = run, spec, dataset, record
        self.event_log = run.open_writer()
        self.executor = ThreadPoolExecutor(1, "checkpointer")
        self.latest_write: Future[None] = self.executor.submit(self._remove_partial_files)
        self.checkpoint_write = self.latest_write
        self.last_save_time = self.last_poll_time = time.monotonic()

    def read_stop_request(self, force: bool) -> EndEvent | None:
        """Return the stop request, if any. A remote read blocks training, so it is rate-limited unless `force`."""
        if not (force or self.run.location.is_local or time.monotonic() - self.last_poll_time >= REMOTE_POLL_SECONDS):
            return None
        self.last_poll_time = time.monotonic()
        return self.run.read_stop_request()

    def record_event(self, event: Event) -> None:
        self._submit(lambda: self.event_log.append(event))

    def save_first_batch(self, batch: TrainBatch) -> None:
        pixels, targets = copy_drawn_images(batch)
        file = self.run / FIRST_BATCH_FILE
        self._submit(lambda: file.write_bytes(render_batch_jpeg(pixels, targets, self.spec.categories)))

    def save_best(self, trainer: Trainer, validation: ValidationEvent) -> None:
        """Save the weights and predictions of `validation`, with the confidence thresholds that maximize its F1."""
        latest, ground_truth = trainer.validator.latest, trainer.validator.ground_truth
        assert latest is not None and ground_truth is not None  # noqa: PT018
        weights, predictions, _ = latest

        def write_checkpoint() -> None:
            best_by_class = find_best_thresholds(ground_truth, predictions, self.spec.categories)
            record = replace(
                self.record,
                thresholds={name: point.threshold for name, point in best_by_class.items()},
                overall_threshold=_find_overall_threshold(ground_truth, predictions),
            )
            checkpoint = Checkpoint(self.spec, weights, {"step": validation.step}, {}, record, validation)
            write_best_checkpoint(self.run, checkpoint, predictions.to_table())

        self._submit(write_checkpoint)

    def save_last(self, trainer: Trainer) -> None:
        self.checkpoint_write.result()  # on slow storage, block instead of queueing copies of the weights
        progress = {"loop": trainer.state.model_dump(), "terms": trainer.train_step.term_names}
        training_state = {} if trainer.state.finished else copy_to_cpu(trainer.train_step.state_dict())
        weights = copy_to_cpu(trainer.train_step.ema_model.state_dict())
        checkpoint = Checkpoint(self.spec, weights, progress, training_state, self.record)
        self._submit(self.event_log.flush)
        self._submit(lambda: checkpoint.write(self.run / LAST_CHECKPOINT_FILE))
        self.checkpoint_write, self.last_save_time = self.latest_write, time.monotonic()

    @property
    def is_checkpoint_due(self) -> bool:
        return time.monotonic() - self.last_save_time >= self.spec.config.checkpoint_seconds

    def close(self) -> None:
        try:
            self._submit(self.event_log.flush)
            self.wait_for_writes()
        finally:
            self.executor.shutdown()

    def wait_for_writes(self) -> None:
        self.latest_write.result()

    def write_validation_artifacts(self) -> None:
        """Write the ground truth, COCO results and visualization of the best validation."""
        self.wait_for_writes()
        if not (self.run / PREDICTIONS_FILE).exists():
            return
        table = self._read_ground_truth_table("val")
        categories = [category.with_split_id("val") for category in self.spec.categories]
        predictions = Predictions.from_table(pq.read_table((self.run / PREDICTIONS_FILE).open()))
        write_table(table, self.run / GROUND_TRUTH_FILE)
        ground_truth = GroundTruth.from_table(table)
        (self.run / COCO_RESULTS_FILE).write_bytes(
            encode_results(predictions, ground_truth.image_ids, categories, ground_truth.files)
        )
        image_buffer = io.BytesIO()
        threshold = _find_overall_threshold(ground_truth, predictions)
        draw_detection_grid(self.dataset, "val", predictions, categories, threshold).save(
            image_buffer, "JPEG", quality=88
        )
        (self.run / VISUALIZATION_FILE).write_bytes(image_buffer.getvalue())

    def predict_test_split(self, device: torch.device) -> None:
        """Write predictions for the `test` split, if it is labeled and the run is an entry of a comparison."""
        test_split = self.dataset.manifest.splits.get("test")
        if (
            test_split
            and test_split.boxes
            and self.run.read_info().entry
            and (self.run / BEST_CHECKPOINT_FILE).exists()
        ):
            best = Checkpoint.read(self.run / BEST_CHECKPOINT_FILE)
            model = TrainedModel(self.run.name, None, best.spec, restore_detector(best.spec, best.weights, device))
            write_table(predict_shards(model, self.dataset, "test").to_table(), self.run / TEST_PREDICTIONS_FILE)
            write_table(self._read_ground_truth_table("test"), self.run / TEST_GROUND_TRUTH_FILE)

    def _read_ground_truth_table(self, split: Split) -> pa.Table:
        """Return the ground truth of `split`, with a column that marks the images that the weights were trained on."""
        is_training_image = self.record.find_training_images(self.dataset.read_image_hashes(split))
        return self.dataset.read_ground_truth_table(split).append_column(TRAINED_ON_COLUMN, pa.array(is_training_image))

    def _remove_partial_files(self) -> None:
        """Remove the partial checkpoints and predictions that a killed worker left."""
        prefixes = (BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, PREDICTIONS_FILE)
        for file in self.run.location.list_children():
            if file.name.startswith(prefixes) and file.name.endswith(".partial"):
                file.remove()

    def _submit(self, write: Callable[[], None]) -> None:
        previous_write = self.latest_write
        if previous_write.done():
            previous_write.result()

        def write_after_previous() -> None:
            previous_write.result()
            write()

        self.latest_write = self.executor.submit(write_after_previous)


def _find_overall_threshold(ground_truth: GroundTruth, predictions: Predictions) -> float | None:
    """Return the confidence threshold for all classes that maximizes F1, or None without a true positive."""
    point = find_operating_point(ground_truth, match_detections(ground_truth, predictions, "voc12"))
    return point.threshold if point.recall else None
