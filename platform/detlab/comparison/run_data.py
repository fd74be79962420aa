"""The stored ground truth and predictions of the compared runs, mapped to common image and class indices."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from detlab.comparison.selection import RunSelection, SourceFinder
from detlab.comparison.sources import RunSource
from detlab.comparison.training_overlap import OverlapFinder
from detlab.config.legacy_settings import upgrade_config
from detlab.errors import DamagedRunError, UsageError, summarize_error
from detlab.metrics.detection_limits import count_detections_per_class
from detlab.metrics.predictions import Predictions
from detlab.run_store.data_record import DataRecord
from detlab.run_store.directory import (
    GROUND_TRUTH_FILE,
    PREDICTIONS_FILE,
    TEST_GROUND_TRUTH_FILE,
    TEST_PREDICTIONS_FILE,
)
from detlab.run_store.events import RunMetadata, RunSummary
from detlab_pipelines.credentials import strip_config_credentials
from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import GroundTruth, Split
from detlab_pipelines.name_matching import UNMATCHED, match_class_names, match_images

SPLIT_FILES: dict[Split, tuple[str, str]] = {
    "val": (GROUND_TRUTH_FILE, PREDICTIONS_FILE),
    "test": (TEST_GROUND_TRUTH_FILE, TEST_PREDICTIONS_FILE),
}
LOCATION_OPTIONS = ("images",)  # like `paths`, they say where the data is, not how it is read


@dataclass(frozen=True)
class RunData:
    """One run's results. Predictions are loaded on demand, since a search may have hundreds of runs."""

    source: RunSource
    summary: RunSummary
    dataset: DataRecord | None  # None for a run of release 0.1.0
    predictions_file: Path
    image_map: np.ndarray  # from the run's image index to the common one; UNMATCHED for an excluded image
    label_map: np.ndarray  # from the run's label to the common one
    max_detections: int = 0  # its limit, or its largest number of detections per image and class if that is higher

    @cached_property
    def config(self) -> dict[str, Any]:
        return strip_config_credentials(upgrade_config(self.summary.started.config))

    @property
    def metadata(self) -> RunMetadata:
        return self.summary.started.facts

    @property
    def data_options(self) -> dict[str, Any]:
        """The recorded options by which the data was read. Empty if they are unknown."""
        options = (self.dataset.options if self.dataset else None) or {}
        return {key: value for key, value in options.items() if key not in LOCATION_OPTIONS}

    def load_predictions(self) -> Predictions:
        with _convert_read_errors(self.source, self.predictions_file):
            stored = Predictions.from_table(_read_table(self.predictions_file))
            if len(stored) and min(stored.image_index.min(), stored.labels.min()) < 0:
                raise IndexError("an image index or a label is negative")
            mapped = replace(
                stored, image_index=self.image_map[stored.image_index], labels=self.label_map[stored.labels]
            )
        return mapped.take(mapped.image_index != UNMATCHED) if (self.image_map == UNMATCHED).any() else mapped


@dataclass(frozen=True)
class ComparisonData:
    split: Split
    ground_truth: GroundTruth
    classes: list[str]
    runs: list[RunData]
    omissions: list[str]  # sentences about the excluded runs and images

    @classmethod
    def fetch(cls, selection: RunSelection, finder: SourceFinder, download_directory: Path) -> ComparisonData:
        """Load the results of the selected runs, and reject runs whose images or ground truth differ.

        Images and classes follow the oldest run's order, whatever the order of the runs. Damaged runs are excluded,
        and so are the images that any run was trained on.
        """
        has_test_files = all(source.file_names >= {*SPLIT_FILES["test"]} for source in selection.runs)
        split: Split = "test" if has_test_files else "val"
        overlap_finder = OverlapFinder(split, finder, download_directory)
        reference: tuple[RunData, GroundTruth] | None = None
        classes: list[str] = []
        runs_by_id: dict[str, RunData] = {}
        trained_images: dict[str, np.ndarray] = {}  # common image indices, by run id
        damage = list(selection.damage)
        for source in sorted(selection.runs, key=lambda source: (source.created_ms, source.id)):
            try:
                run, table, ground_truth, classes = _load_run(source, split, classes, download_directory)
            except DamagedRunError as error:
                damage.append(error)
                continue
            reference = reference or (run, ground_truth)
            runs_by_id[source.id] = run = _align_run(run, ground_truth, *reference, split)
            is_trained = overlap_finder.find_trained_images(source, run.summary.started, table)
            trained_images[source.id] = run.image_map[is_trained]
        if reference is None:
            raise damage[0]

        omissions = [*selection.omissions, *(f"{error} It is excluded." for error in damage)]
        if names := overlap_finder.unverified_names:
            omissions.append(
                f"The training images of {format_names(names)}, or of the checkpoints that they started from, are "
                f"unknown. The scores are inflated if those include {split} images."
            )
        runs = [runs_by_id[source.id] for source in selection.runs if source.id in runs_by_id]
        data = cls(split, reference[1], classes, runs, omissions)
        if not data.ground_truth.is_evaluated.any():
            raise UsageError(f"The {split} split has no ground-truth objects to evaluate, so runs cannot be ranked.")
        return _exclude_trained_images(data, trained_images)


def _load_run(
    source: RunSource, split: Split, classes: list[str], download_directory: Path
) -> tuple[RunData, pa.Table, GroundTruth, list[str]]:
    """Return the run, its ground truth as stored and with common labels, and `classes` extended by its own."""
    summary = source.read_summary(download_directory)
    if not (names := summary.started.classes):
        raise UsageError(f"The run '{source.name}' has no class names in its summary.")
    classes = classes + [
        name for name, label in zip(names, match_class_names(names, classes), strict=True) if label == UNMATCHED
    ]
    label_map = np.array(match_class_names(names, classes))
    ground_truth_file, predictions_file = (source.fetch_file(name, download_directory) for name in SPLIT_FILES[split])
    with _convert_read_errors(source, ground_truth_file):
        ground_truth = GroundTruth.from_table(table := _read_table(ground_truth_file))
        ground_truth = replace(ground_truth, labels=label_map[ground_truth.labels])
    dataset = source.read_info(download_directory).dataset
    run = RunData(source, summary, dataset, predictions_file, np.arange(len(ground_truth)), label_map)
    counts = count_detections_per_class(run.load_predictions(), len(ground_truth))
    run = replace(run, max_detections=int(counts.max(initial=run.config["detector.max_detections"])))
    return run, table, ground_truth, classes


def _read_table(file: Path) -> pa.Table:
    return pq.ParquetFile(file, page_checksum_verification=True).read()


@contextmanager
def _convert_read_errors(source: RunSource, file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        message = f"The run '{source.name}' is damaged: {file.name} is corrupt ({summarize_error(error)})."
        raise DamagedRunError(message) from error


def _align_run(
    run: RunData, ground_truth: GroundTruth, reference_run: RunData, reference: GroundTruth, split: Split
) -> RunData:
    """Return `run` with the image indices of `reference`. Raise `UsageError` unless the two splits are equal."""
    if run is reference_run:
        return run
    try:
        image_map = np.array(
            match_images(ground_truth.files, reference.files, ground_truth.image_ids, reference.image_ids)
        )
    except DataError:
        image_map = np.full(len(ground_truth), UNMATCHED)
    if difference := _describe_difference(reference, ground_truth, image_map):
        options = format_option_differences(reference_run, run)
        cause = f" Their data options differ: {options}." if options else ""
        raise UsageError(
            f"'{reference_run.source.name}' and '{run.source.name}' were evaluated on different data, so they cannot "
            f"be ranked: their {split} splits {difference}.{cause} "
            "Run `detlab evaluate RUN --data PATH` to evaluate each on the same images, which neither was trained on."
        )
    return replace(run, image_map=image_map)


def format_option_differences(a: RunData, b: RunData) -> str:
    """Return the data options in which the runs are known to differ, or an empty string."""
    return ", ".join(
        f"{key} {json.dumps(value, ensure_ascii=False)} against {json.dumps(b.data_options[key], ensure_ascii=False)}"
        for key, value in a.data_options.items()
        if b.data_options.get(key, value) != value
    )


def _describe_difference(a: GroundTruth, b: GroundTruth, image_map: np.ndarray) -> str | None:
    """`image_map` has the index in `a` of each image of `b`."""
    if len(a) != len(b):
        return f"have {len(a):,} and {len(b):,} images"
    if (image_map == UNMATCHED).any() or not np.array_equal(a.sizes[image_map], b.sizes):
        return "contain different images"
    if len(a.labels) != len(b.labels):
        return f"have {len(a.labels):,} and {len(b.labels):,} boxes"
    is_equal = np.array_equal(_sort_annotations(a, a.image_index), _sort_annotations(b, image_map[b.image_index]))
    return None if is_equal else "differ in their boxes or classes"


def _sort_annotations(ground_truth: GroundTruth, image_index: np.ndarray) -> np.ndarray:
    attributes = [ground_truth.crowd, ground_truth.difficult, ground_truth.area]
    rows = np.column_stack([image_index, ground_truth.labels, ground_truth.boxes, *attributes])
    return rows[np.lexsort(rows.T)]


def _exclude_trained_images(data: ComparisonData, trained_images: dict[str, np.ndarray]) -> ComparisonData:
    """Return `data` without the union of `trained_images`, so that all runs are scored on the same unseen images."""
    image_count = len(data.ground_truth)
    kept_indices = np.setdiff1d(np.arange(image_count), np.concatenate(list(trained_images.values())))
    if len(kept_indices) == image_count:
        return data
    names = format_names(run.source.name for run in data.runs if len(trained_images[run.source.id]))
    cause = f"{image_count - len(kept_indices):,} of the {image_count:,} {data.split} images were used to train {names}"
    if not (ground_truth := data.ground_truth.take(kept_indices)).is_evaluated.any():
        raise UsageError(f"{cause}. No unseen image with an object remains, so those runs cannot be ranked.")
    index_map = np.full(image_count, UNMATCHED)
    index_map[kept_indices] = np.arange(len(kept_indices))
    runs = [replace(run, image_map=index_map[run.image_map]) for run in data.runs]
    omissions = [*data.omissions, f"{cause}. They are excluded for all runs."]
    return replace(data, ground_truth=ground_truth, runs=runs, omissions=omissions)
