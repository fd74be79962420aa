"""The checks that every training command runs before it starts a worker."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from detlab.config.migration import RecipeLookup
from detlab.config.resolver import Settings, get_detector_recipes, resolve_config
from detlab.config.schema import TrainConfig
from detlab.data import Data, open_dataset, upload_dataset
from detlab.errors import UsageError
from detlab.inference.loading import find_checkpoint
from detlab.models.dataset_stats import DatasetStats
from detlab.models.fine_tuning import load_initial_weights
from detlab.models.spec import ModelSpec
from detlab.models.training_record import TrainingRecord
from detlab.run_store.lease import check_run_name
from detlab.run_store.storage import check_writable, get_run_directory, get_storage_root
from detlab.runtime.session import open_ray_session
from detlab.tracking.run_resolver import AmbiguousRunError, make_reference_absolute
from detlab.tracking.store import get_tracking_uri
from detlab.training.initial_weights import is_local_cluster
from detlab.training.run_request import RunInputs, RunRequest, find_fine_tuned_config, select_inputs
from detlab_pipelines.batching.custom_transform import import_transform
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.shards.manifest import MANIFEST_FILE


def resolve_train_config(
    detector: str | None,
    recipe: str,
    file: str | Path | None,
    settings: Settings,
    get_recipes: RecipeLookup = get_detector_recipes,
    storage: str | Path | None = None,
) -> TrainConfig:
    return make_paths_absolute(resolve_config(detector, recipe, file, settings, get_recipes), storage)


def prepare_run(
    request: RunRequest, data: Data, workers: int | None, storage: str | Path | None, stack: ExitStack
) -> RunInputs:
    """Open the storage and the data, and validate the configs. Checks that do not read the data come first."""
    name, configs = request.name, request.configs
    check_run_name(name)
    for config in configs:
        check_batch(config, workers or 1)
    root = get_storage_root(storage)
    if (
        name
        and (run := get_run_directory(root, name)).exists()
        and run.read_info().kind == "train"
        and run.read_history().is_complete
    ):
        # A complete run needs only the inputs that identify it.
        return select_inputs(request, root, DatasetStats.from_dataset(open_dataset(data, root)))
    check_writable(root)
    is_remote_cluster = not is_local_cluster()
    if (modules := _list_custom_module_files(configs)) or is_remote_cluster:
        stack.enter_context(open_ray_session(modules))
    if is_remote_cluster:
        from detlab.runtime import node_checks

        node_checks.check_storage(root)
        node_checks.check_tracking(get_tracking_uri())
    stats = DatasetStats.from_dataset(open_dataset(data, root))
    inputs = select_inputs(request, root, stats)
    for spec in inputs.specs:
        check_model(spec)
        check_init(spec, stats.dataset, storage)
    if is_remote_cluster:
        if stats.dataset.folder.is_local and not root.is_local:
            stats = replace(stats, dataset=upload_dataset(stats.dataset, root))
        if stats.dataset.folder.root != root.root:
            node_checks.check_file(stats.dataset.folder / MANIFEST_FILE)
    return replace(inputs, stats=stats)


def _import_custom_code(config: TrainConfig) -> list[str]:
    """Import the detector and the custom transform of `config`, and return the names of their modules."""
    if transform := config.augment.transform:
        import_transform(transform)
    return [config.detector_class.__module__, *([transform.partition(":")[0]] if transform else [])]


def _list_custom_module_files(configs: Sequence[TrainConfig]) -> list[str]:
    """Return the source files of single-file detectors and transforms. A package must be installed on every node."""
    modules = {sys.modules[name] for config in configs for name in _import_custom_code(config)}
    return sorted(module.__file__ for module in modules if module.__file__ and not module.__package__)


def check_model(spec: ModelSpec) -> None:
    """Build the detector once, which also downloads its pretrained weights so that no worker has to."""
    spec.build_detector()


def check_init(spec: ModelSpec, dataset: Dataset, storage: str | Path | None) -> None:
    """Raise `UsageError` unless `init` denotes one checkpoint that fits `spec` and has not seen the held-out images."""
    if (init := spec.config.init) is None:
        return
    try:
        source = find_checkpoint(init, storage).checkpoint
    except UsageError as error:
        # A resumed run no longer needs its `init` checkpoint.
        if not isinstance(error, AmbiguousRunError) and find_fine_tuned_config(get_storage_root(storage), init):
            return
        raise
    load_initial_weights(source, spec, spec.build_detector(for_training=False))
    _check_held_out_images(init, source.record, dataset)


def _check_held_out_images(init: str, record: TrainingRecord, dataset: Dataset) -> None:
    """Reject val and test images that `init` was trained on. The data's own leaks are among its warnings."""
    for split in dataset.manifest.splits:
        if split == "train" or not len(record.image_hashes):
            continue
        image_hashes = dataset.read_image_hashes(split)
        if not len(seen_hashes := image_hashes[record.find_training_images(image_hashes)]):
            continue
        if seen_count := np.isin(seen_hashes, dataset.read_image_hashes("train"), invert=True).sum():
            command = f" It was created by: {record.command}" if record.command else ""
            raise UsageError(
                f"init={init} was trained on {seen_count:,} of the {len(image_hashes):,} {split} images, so their "
                f"score would be inflated. Use the data options of that run, or a {split} split without its training "
                f"images.{command}"
            )


def check_batch(config: TrainConfig, workers: int) -> None:
    if config.batch_size < workers * config.accumulate:
        raise UsageError(
            f"batch_size={config.batch_size} must be at least workers ({workers}) x accumulate ({config.accumulate}), "
            "because it is the total over all workers. Raise batch_size, or lower --workers or accumulate."
        )


def make_paths_absolute(config: TrainConfig, storage: str | Path | None) -> TrainConfig:
    """Make the `pretrained` and `init` paths absolute, because workers have a different working directory."""
    if isinstance(config.pretrained, str) and "://" not in config.pretrained:
        config = config.model_copy(update={"pretrained": str(Path(config.pretrained).expanduser().resolve())})
    if config.init:
        config = config.model_copy(update={"init": make_reference_absolute(config.init, storage)})
    return config
