"""Batched inference over all test-time views. Boxes are in the original image's pixel coordinates."""

import threading
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlab.config.resolver import Settings
from detlab.config.schema import Precision, flatten_settings
from detlab.errors import UsageError
from detlab.metrics.predictions import Predictions
from detlab.models.cuda_graphs import CapturedGraph, CaptureError, HostSyncGuard, copy_static_inputs
from detlab.models.hardware import disable_cudnn_benchmark, enter_autocast
from detlab.models.spec import ModelSpec
from detlab_detectors.contract import AnyDetector
from detlab_detectors.tensors import Detections, View
from detlab_detectors.tta import predict_with_tta
from detlab_pipelines.batching.eval_batcher import EvalBatch
from detlab_pipelines.stream.sampler import EVAL_WINDOW_IMAGES

_REPLAY_LOCK = threading.Lock()  # a graph's static inputs and outputs serve one caller at a time


def extract_batch_size(batch_size: int | None, settings: Settings | None) -> tuple[int | None, dict[str, Any]]:
    """Return the batch size, which may also be given as a setting, and the other `settings` by dotted key."""
    other_settings = dict(flatten_settings(settings or {}))
    if (size := other_settings.pop("batch_size", batch_size)) is None:
        return None, other_settings
    if type(size) is not int or size < 1:
        raise UsageError(f"batch_size must be an integer of at least 1, not {size!r}.")
    return min(size, EVAL_WINDOW_IMAGES), other_settings  # a batch never spans windows


def predict_batch(detector: AnyDetector, batch: EvalBatch, precision: Precision) -> Predictions:
    """Run `detector` on `batch` in eager mode."""
    return _remove_padding(_run_detector(detector, precision, batch.views, batch.original_sizes), batch.indices)


class InferenceEngine:
    """Runs `detector` on the batches of `batcher`. On a GPU it replays one CUDA graph per canvas.

    A partial batch reuses the graph of a full one, because cuDNN would plan the convolutions again for each new shape.
    """

    def __init__(self, spec: ModelSpec, detector: AnyDetector, batch_size: int | None = None) -> None:
        self.detector, self.precision, self.device = detector, spec.config.precision, detector.images_seen.device
        self.batcher = spec.build_eval_batcher(self.device, batch_size)
        self.graphs: dict[Any, CapturedGraph] = {}
        self.uses_cuda_graphs = self.device.type == "cuda"

    def __call__(self, batch: EvalBatch) -> Predictions:
        if self.uses_cuda_graphs:
            with _REPLAY_LOCK, torch.cuda.device(self.device), suppress(CaptureError):
                graph = self._get_or_capture_graph(batch)
                return _remove_padding(graph(batch.views, batch.original_sizes), batch.indices)
            self.uses_cuda_graphs = False  # a custom detector may synchronize with the host
        return predict_batch(self.detector, batch, self.precision)

    def _get_or_capture_graph(self, batch: EvalBatch) -> CapturedGraph:
        batch_size = self.batcher.batch_size if len(batch.indices) > 1 else 1
        key = batch_size, *(view.images.shape[1:] for view in batch.views)
        if key not in self.graphs:
            run_detector = partial(_run_detector, self.detector, self.precision)
            inputs = copy_static_inputs((batch.views, batch.original_sizes), batch_size)
            with HostSyncGuard():
                run_detector(*inputs)
            self.graphs[key] = CapturedGraph(run_detector, *inputs, shared_pool_graphs=self.graphs.values())
        return self.graphs[key]


@torch.no_grad()
def _run_detector(detector: AnyDetector, precision: Precision, views: list[View], original_sizes: Tensor) -> Detections:
    with enter_autocast(original_sizes.device, precision), disable_cudnn_benchmark():
        return predict_with_tta(detector, views, original_sizes)


def _remove_padding(detections: Detections, image_indices: list[int]) -> Predictions:
    """Flatten the first `len(image_indices)` rows of `detections`, and drop the entries with a score of 0."""
    boxes, scores, labels = (tensor[: len(image_indices)].cpu().numpy() for tensor in detections)
    row, column = np.nonzero(scores > 0)
    return Predictions(np.array(image_indices)[row], boxes[row, column], scores[row, column], labels[row, column])
