import pytest
import torch

from detlab.inference.profiler import count_flops
from detlab_detectors.tensors import View
from detlab_pipelines.batching import eval_batcher
from tests.detectors.cases import build_small_detector


def test_count_flops_counts_one_image_over_all_views():
    detector, sizes, conv_flops = build_small_detector("fcos").eval(), torch.tensor([[64, 96]] * 3), []
    images = torch.rand(3, 3, 64, 96)
    hooks = [
        layer.register_forward_hook(
            lambda conv, _, output: conv_flops.append(2 * output.numel() * conv.weight[0].numel())
        )
        for layer in detector.modules()
        if isinstance(layer, torch.nn.Conv2d)
    ]
    detector(images[:1])
    for hook in hooks:
        hook.remove()

    views = [View(images, sizes, flipped) for flipped in (False, True)]
    flops = count_flops(detector, eval_batcher.EvalBatch([0, 1, 2], sizes, views))
    assert flops == pytest.approx(2 * sum(conv_flops), rel=0.01)
