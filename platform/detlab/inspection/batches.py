"""Images of the first training batches of a run, without training."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import torch

from detlab.distributed import DistributedContext
from detlab.inference.batch_visualization import copy_drawn_images, render_batch_jpeg
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.training.data_loader import iter_batches
from detlab_pipelines.batching.train_batcher import TrainBatch
from detlab_pipelines.stream.rows import read_locally


def render_training_batches(spec: ModelSpec, stats: DatasetStats, num_batches: int) -> Iterator[bytes]:
    """Yield a JPEG of each of the first `num_batches` global batches, or of all if the run has fewer."""
    spec = spec.with_settings(validate_every=spec.config.epochs)
    with closing(iter_batches(spec, stats, DistributedContext(torch.device("cpu")), 0, read_locally, "eager")) as items:
        for batch in islice(items, num_batches):
            if not isinstance(batch, TrainBatch):  # the final validation
                return
            yield render_batch_jpeg(*copy_drawn_images(batch), spec.categories)
