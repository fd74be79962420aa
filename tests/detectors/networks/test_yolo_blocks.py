import torch
from torch import nn
from torch.nn import functional as F

from detlab_detectors.networks.yolo_blocks import build_bottleneck, build_elan, build_spp


def build_summing_conv(in_channels, out_channels, kernel):
    """Return a layer whose output channels are each the sum of its input channels."""
    layer = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def test_spp_equals_parallel_pools_of_5_9_and_13():
    features = torch.randn(1, 2, 15, 17, generator=torch.Generator().manual_seed(0))
    pools = [F.max_pool2d(features, size, 1, size // 2) for size in (1, 5, 9, 13)]
    assert build_spp()(features).equal(torch.cat(pools, dim=1))


def test_bottleneck_adds_input_only_if_residual():
    blocks = (build_bottleneck(build_summing_conv, 1, 3, is_residual) for is_residual in (False, True))
    assert [block(torch.ones(1, 1, 1, 1)).item() for block in blocks] == [3, 4]


def test_elan_merges_both_projections_and_every_step():
    block = build_elan(build_summing_conv, 1, 2, 1, num_steps=2, step_depth=2, num_branches=3)
    # Each convolution of the chain doubles its input, and each merged map has two channels.
    assert block(torch.ones(1, 1, 1, 1)).item() == 3 * 2 * (1 + 1 + 4 + 16)
