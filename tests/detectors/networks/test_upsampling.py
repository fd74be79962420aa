import pytest
import torch
from torch.nn import functional as F

from detlab_detectors.contract import Setup
from detlab_detectors.networks.layers import DeformableConv
from detlab_detectors.networks.upsampling import (
    AggregationNeck,
    LateralNeck,
    ResidualNeck,
    TransposedNeck,
    build_learned_upsampling,
)


@pytest.mark.parametrize(("factor", "depthwise"), [(2, False), (2, True), (4, True)])
def test_learned_upsampling_initially_matches_bilinear_in_interior(factor, depthwise):
    maps, inner = torch.rand(1, 3, 5, 6), (..., slice(factor, -factor), slice(factor, -factor))
    expected = F.interpolate(maps, scale_factor=factor, mode="bilinear")
    torch.testing.assert_close(build_learned_upsampling(3, factor, depthwise)(maps)[inner], expected[inner])


def test_deformable_conv_initially_equals_half_of_regular_conv():
    layer, maps = DeformableConv(4, 6), torch.rand(1, 4, 5, 7)
    torch.testing.assert_close(layer(maps), F.conv2d(maps, layer.conv.weight, padding=1) / 2)


@pytest.mark.parametrize("neck_class", [ResidualNeck, LateralNeck, TransposedNeck, AggregationNeck])
def test_deformable_necks_mixed_precision_output_stride_4(neck_class):
    network = neck_class(Setup(num_classes=1, backbone="test_resnet", pretrained=False), 16, "batch", deformable=True)
    images = torch.rand(2, 3, 64, 96).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        (maps,) = network.to(memory_format=torch.channels_last)(images)
    assert maps.shape == (2, 16, 16, 24)
    maps.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad)
