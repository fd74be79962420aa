"""Opening a dataset as a trained model's run did, and checking that a split is held out from its training."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from detlab.data import Data, open_dataset
from detlab.errors import UsageError
from detlab.inference.loading import TrainedModel
from detlab.models.training_record import TrainingRecord
from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import FindingKind, format_names
from detlab_pipelines.ground_truth import Split
from detlab_pipelines.shards.dataset import Dataset, open_prepared
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath

# Published splits share a few duplicates: up to this fraction of a split, or in a small one up to this count.
MAX_DUPLICATE_FRACTION = 0.1
SMALL_SPLIT_MAX_DUPLICATES = 5
# These options do not depend on a dataset's files or classes.
_PORTABLE_OPTIONS = ("max_side",)


def open_model_dataset(model: TrainedModel, data: Data | None, root: StoragePath) -> Dataset:
    """Open `data` with the model's recorded options, or the data of the model's run if it is None."""
    if data is None:
        if dataset := open_recorded_dataset(model, root):
            return dataset
        paths = model.record.data.paths if model.record.data else []
        cause = f"was trained on {format_names(paths)}, which is missing" if paths else "does not record its data"
        raise UsageError(f"{model.name} {cause}. Specify --data PATH.")
    return open_with_recorded_options(model.record, Source.from_data(data), root)


def open_with_recorded_options(record: TrainingRecord, source: Source, root: StoragePath) -> Dataset:
    """Open `source`. If it is the recorded data or a copy, the recorded options apply unless `source` sets them."""
    if (recorded := _get_recorded_source(record)) is None or open_prepared(source):
        return open_dataset(source, root)

    options = recorded.model_dump(exclude_defaults=True)
    given_options = source.model_dump(exclude_unset=True)
    options["images"] = [path for path in recorded.images if Path(path).is_dir()]
    as_recorded = Source.model_validate(options | given_options)
    as_given = Source.model_validate(
        {name: options[name] for name in _PORTABLE_OPTIONS if name in options} | given_options
    )
    if _resolve_paths(source) == _resolve_paths(recorded) or as_recorded.model_dump() == as_given.model_dump():
        return open_dataset(as_recorded, root)
    # Only the images tell a copy of the run's data from other data, to which the recorded options do not apply.
    try:
        dataset = open_dataset(as_given, root)
    except DataError:
        with suppress(DataError):
            if _has_training_images(record, dataset := open_dataset(as_recorded, root)):
                return dataset
        raise
    with suppress(DataError):
        if _has_training_images(record, dataset):
            return open_dataset(as_recorded, root)
    return dataset


def open_recorded_dataset(model: TrainedModel, root: StoragePath) -> Dataset | None:
    """Open the data of the model's run: the shards that it was given, else its source, else the cached shards."""
    shards, source = _open_training_shards(model), _get_recorded_source(model.record)
    is_cached = shards is None or str(shards.folder.parent) == str(root / "shards")
    if source and is_cached and all(Path(path).exists() for path in source.paths):
        return open_dataset(source, root)
    return shards


def check_held_out(model: TrainedModel, dataset: Dataset, split: Split) -> list[str]:
    """Raise UsageError if `model` was trained on the images of val or test. Return a note for a few duplicates."""
    if split == "train" or not len(training_hashes := _read_training_hashes(model, dataset)):
        return []
    image_hashes = dataset.read_image_hashes(split)
    if not (seen_count := int((is_seen := np.isin(image_hashes, training_hashes)).sum())):
        return []
    files = np.array(dataset.read_ground_truth_table(split)["file"].to_pylist())[is_seen]
    finding = f"{model.name} was trained on {seen_count:,} of the {len(is_seen):,} {split} images"
    are_duplicates = (
        "train" not in dataset.manifest.splits
        or any(note.startswith(FindingKind.LEAK.heading) for note in dataset.manifest.notes)  # left out of its train
        or np.isin(image_hashes[is_seen], dataset.read_image_hashes("train")).all()
    )
    max_duplicates = max(MAX_DUPLICATE_FRACTION * len(is_seen), min(SMALL_SPLIT_MAX_DUPLICATES, len(is_seen) / 3))
    if are_duplicates and seen_count <= max_duplicates:
        return [f"{finding}, which the data has in both splits: {format_names(files, 3)}."]
    shards = _open_training_shards(model)
    has_other_shards = shards is not None and shards.manifest.fingerprint != dataset.manifest.fingerprint
    hint = f", or pass --data {model.data} for the run's own split" if has_other_shards else ""
    raise UsageError(
        f"{finding} ({format_names(files, 3)}), so the score would be inflated. Remove those images from {split}"
        f"{hint}. To score training images, use --split train."
    )


def _get_recorded_source(record: TrainingRecord) -> Source | None:
    return record.data.source if record.data else None


def _open_training_shards(model: TrainedModel) -> Dataset | None:
    try:
        return Dataset.open(model.data) if model.data else None
    except DataError:
        return None


def _read_training_hashes(model: TrainedModel, dataset: Dataset) -> np.ndarray:
    """Return the hashes of the training images. A checkpoint of release 0.1.0 has none, but its run's shards do."""
    if model.record.data or (shards := _open_training_shards(model)) is None:
        return model.record.image_hashes
    is_training_data = shards.manifest.fingerprint == dataset.manifest.fingerprint  # saves reading every training image
    return model.record.image_hashes if is_training_data else shards.read_image_hashes("train")


def _has_training_images(record: TrainingRecord, dataset: Dataset) -> bool:
    """Return whether `dataset` contains most of the training images of `record`."""
    assert record.data is not None
    seen_count = sum(
        record.find_training_images(dataset.read_image_hashes(split)).sum() for split in dataset.manifest.splits
    )
    return bool(seen_count > record.data.train_image_count / 2)


def _resolve_paths(source: Source) -> set[Path]:
    return {Path(path).expanduser().resolve() for path in source.paths}
