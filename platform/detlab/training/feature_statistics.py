"""Measuring the statistics that normalize a backbone's outputs, once, before the first step."""

from collections.abc import Iterator

import numpy as np
import torch

from detlab.distributed import DistributedContext
from detlab.models.hardware import disable_cudnn_benchmark
from detlab.models.spec import ModelSpec
from detlab_detectors.contract import AnyDetector
from detlab_detectors.networks.backbone import Backbone
from detlab_pipelines.batching.eval_batcher import EvalBatcher
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.stream.sampler import split_eval_windows

NUM_CALIBRATION_IMAGES = 32
CALIBRATION_BATCH_SIZE = 4


def calibrate_feature_norms(
    detector: AnyDetector, spec: ModelSpec, dataset: Dataset, dist_context: DistributedContext
) -> None:
    """Set every backbone's feature statistics from the first images of the shuffled train split.

    Rank 0 measures and broadcasts them, so they depend neither on the batch size nor on the number of workers.
    """
    for backbone in detector.to(dist_context.device).modules():
        if isinstance(backbone, Backbone) and backbone.feature_norms:
            if dist_context.is_main_process:
                with torch.no_grad(), disable_cudnn_benchmark():
                    backbone.calibrate_norms(_iter_calibration_batches(spec, dataset, dist_context.device))
            dist_context.broadcast_tensors(backbone.feature_norms.buffers())


def _iter_calibration_batches(spec: ModelSpec, dataset: Dataset, device: torch.device) -> Iterator[torch.Tensor]:
    batcher = EvalBatcher(canvas_spec=spec.layout, batch_size=CALIBRATION_BATCH_SIZE, device=device)
    images = slice(0, min(NUM_CALIBRATION_IMAGES, dataset.manifest.splits["train"].images))
    for window in split_eval_windows(images, dataset.estimate_image_bytes("train")):
        yield from (batch.views[0].images for batch in batcher(dataset.read("train", np.arange(*window))))
