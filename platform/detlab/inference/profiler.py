"""Inference FLOPs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from detlab.models.hardware import disable_cudnn_benchmark
from detlab_detectors.contract import AnyDetector
from detlab_detectors.tensors import View
from detlab_detectors.tta import predict_with_tta
from detlab_pipelines.batching.eval_batcher import EvalBatch


def count_flops(detector: AnyDetector, batch: EvalBatch) -> int:
    """Count convolution and matmul FLOPs over all views of the first image of `batch`. A multiply-add counts as 2."""
    views = [View(images[:1], sizes[:1], flipped) for images, sizes, flipped in batch.views]
    with torch.no_grad(), disable_cudnn_benchmark(), FlopCounterMode(display=False) as counter:
        predict_with_tta(detector, views, batch.original_sizes[:1])
    return counter.get_total_flops()
