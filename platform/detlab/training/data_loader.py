"""Building one rank's stream of training and validation batches for a whole run."""

import warnings
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from detlab.config.schema import Execution
from detlab.distributed import DistributedContext
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.training.execution import list_box_capacities
from detlab.training.validation import get_validation_batch_size
from detlab_pipelines.batching.augment import PatchSampling
from detlab_pipelines.batching.decoding import FallbackCallback
from detlab_pipelines.batching.instances import TargetCapacity
from detlab_pipelines.batching.prefetch import prefetch_batches
from detlab_pipelines.batching.train_batcher import TrainBatcher
from detlab_pipelines.stream.rows import EvalRows, ReadExecutor, TrainRows, stream_rows
from detlab_pipelines.stream.sampler import BatchSampler


def build_batch_sampler(spec: ModelSpec, stats: DatasetStats) -> BatchSampler:
    config = spec.config
    return BatchSampler(
        row_group_starts=stats.dataset.get_row_group_starts("train"),
        canvas_indices=np.zeros(len(stats.sizes), np.int64)
        if spec.needs.patch
        else spec.layout.get_canvas_indices(stats.sizes),
        batch_size=config.batch_size,
        num_epochs=config.epochs,
        seed=config.seed,
        num_val_images=stats.dataset.manifest.splits["val"].images,
        validate_every=config.validate_every,
        repeat_factors=stats.compute_repeat_factors(config.repeat_threshold) if config.repeat_threshold else None,
        num_mixed_epochs=config.epochs - config.augment.unmixed_epochs if config.augment.max_tiles > 1 else 0,
    )


def build_train_batcher(
    spec: ModelSpec, stats: DatasetStats, dist_context: DistributedContext, execution: Execution
) -> TrainBatcher:
    patches = None
    if patch := spec.needs.patch:
        relative_sizes = np.sqrt(stats.box_sizes.prod(axis=1)) / stats.sizes[stats.box_images].max(axis=1)
        size_quantiles = tuple(np.quantile(relative_sizes, np.linspace(0.01, 0.99, 50)).tolist())
        patches = PatchSampling(patch.side, patch.object_size, patch.random_share, size_quantiles)
    max_tiles = spec.config.augment.max_tiles
    max_regions = stats.max_regions * max_tiles if spec.config.ignore_crowd else None
    capacity = TargetCapacity(list_box_capacities(execution, stats.max_boxes * max_tiles), max_regions)
    return TrainBatcher(
        canvas_spec=spec.layout,
        augment=spec.config.augment,
        num_classes=len(spec.categories),
        seed=spec.config.seed,
        device=dist_context.device,
        patches=patches,
        capacity=capacity if execution != "eager" else TargetCapacity(),
        ignore_crowd=spec.config.ignore_crowd,
    )


def iter_batches(
    spec: ModelSpec,
    stats: DatasetStats,
    dist_context: DistributedContext,
    first_step: int,
    executor: ReadExecutor,
    execution: Execution,
    on_fallback: FallbackCallback = warnings.warn,
) -> Generator[Any]:
    """Yield this rank's batches from `first_step` on. A `ValidationEnd` follows each validation's batches."""
    train_batcher = replace(build_train_batcher(spec, stats, dist_context, execution), on_fallback=on_fallback)
    eval_batcher = replace(
        spec.build_eval_batcher(dist_context.device, get_validation_batch_size(spec, dist_context)),
        on_fallback=on_fallback,
    )

    def build_batches() -> Generator[Any]:
        for rows in stream:
            if isinstance(rows, TrainRows):
                yield train_batcher(rows)
            elif isinstance(rows, EvalRows):
                yield from eval_batcher(rows.table)
            else:
                yield rows  # a ValidationEnd

    with closing(
        stream_rows(stats.dataset, build_batch_sampler(spec, stats), dist_context.rank_info, first_step, executor)
    ) as stream:
        yield from prefetch_batches(build_batches(), dist_context.device)
