"""Input validation and resource planning for `tune` and `study`, before any trial is launched."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detlab.config.resolver import apply_overrides
from detlab.config.schema import TrainConfig
from detlab.console import print_status
from detlab.errors import UsageError
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.runtime.session import open_ray_session
from detlab.training.preflight import check_batch, check_init, check_model
from detlab.tuning.space import ParameterSpace
from detlab_pipelines.shards.dataset import Dataset

if TYPE_CHECKING:
    from detlab.runtime.resources import Allocation

LEARNING_RATE_KEYS = ("lr", "base_lr")


def check_counts(minimum: int, **counts: int | None) -> None:
    """Raise `UsageError` if any of `counts`, keyed by option name, is below `minimum`."""
    for option, count in counts.items():
        if count is not None and count < minimum:
            raise UsageError(f"--{option.replace('_', '-')} {count} must be at least {minimum}.")


def check_scorable(dataset: Dataset) -> None:
    """Raise an input error unless `dataset` has a `val` split with ground truth boxes."""
    dataset.get_shards("val")
    if not dataset.manifest.splits["val"].boxes:
        raise UsageError("The val split has no ground truth boxes, so trials cannot be ranked.")


def get_fitted_defaults(spec: ModelSpec) -> dict[str, Any]:
    """Return the effective flat config of `spec`: with the values fitted to the data, and with `lr` resolved."""
    return spec.config.to_flat_dict() | {"lr": spec.config.peak_lr}


def preserves_graph(config: TrainConfig, key: str) -> bool:
    """Return whether trials that differ only in the dotted `key` run the same compiled code."""
    field_name = key.removeprefix("detector.")
    is_detector_key = field_name != key
    return key in LEARNING_RATE_KEYS or (
        is_detector_key and config.detector_class.Config.get_kind(field_name) != "shape"
    )


def check_space(
    space: ParameterSpace, config: TrainConfig, stats: DatasetStats, num_workers: int, storage: str | Path | None
) -> None:
    """Check the batch and the model at each boundary value that changes the graph. This downloads backbone weights."""
    for setting in space.iter_boundary_values():
        if not all(preserves_graph(config, key) for key in setting):
            check_batch(variant := apply_overrides(config, setting), num_workers)
            check_model(spec := ModelSpec.from_dataset(variant, stats))
            check_init(spec, stats.dataset, storage)


def plan_allocation(
    stack: ExitStack, num_runs: int, workers: int | None, parallel: int | None, per_gpu: int
) -> Allocation:
    """Connect to Ray until `stack` closes, then print and return the resource allocation for `num_runs` runs."""
    stack.enter_context(open_ray_session())
    # Importing Ray is slow, so it is deferred until the input is validated.
    from detlab.runtime.resources import allocate_resources, describe_nodes, list_cluster_nodes

    nodes = list_cluster_nodes()
    allocation = allocate_resources(nodes, workers or 1, min(num_runs, parallel or num_runs), per_gpu)
    print_status(f"{describe_nodes(nodes)}. Up to {num_runs:,} runs, {allocation}.")
    return allocation
