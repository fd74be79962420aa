import torch
from torch import nn

from detlab_detectors.networks.reparameterization import FoldableLayer, ImplicitConv, RepConv, fold_layers
from tests.detectors.cases import build_small_detector


@torch.no_grad()
def test_implicit_conv_matches_worked_example():
    layer = ImplicitConv(nn.Conv2d(1, 1, 1))
    for parameter, value in (
        (layer.conv.weight, 2),
        (layer.conv.bias, 1),
        (layer.shift.weight, 0.5),
        (layer.scale.weight, 3),
    ):
        parameter.fill_(value)
    folded = layer.fold()
    assert (folded.weight.item(), folded.bias.item()) == (6, 6)
    assert layer(torch.full((1, 1, 1, 1), 4.0)).item() == 3 * (2 * (4 + 0.5) + 1)


def test_implicit_conv_shifts_input_and_scales_output():
    torch.manual_seed(0)
    layer, features = ImplicitConv(nn.Conv2d(4, 6, 1)), torch.randn(2, 4, 3, 3)
    expected = layer.conv(features + layer.shift.weight[:, None, None]) * layer.scale.weight[:, None, None]
    torch.testing.assert_close(layer(features), expected)


@torch.no_grad()
def test_fold_layers_keeps_outputs_and_the_original_detector():
    detector = build_small_detector("yolov7", variant="base", norm="batch", width=64, neck_depth=1).eval()
    for norm in (layer for layer in detector.neck.outputs.modules() if isinstance(layer, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.01, 1)
    folded, stages = fold_layers(detector), [torch.randn(2, size, 4, 4) for size in (16, 32, 64)]
    assert not any(isinstance(layer, FoldableLayer) for layer in folded.modules())
    for layer, folded_layer, features in zip(detector.neck.outputs, folded.neck.outputs, stages, strict=True):
        assert isinstance(layer, RepConv)
        torch.testing.assert_close(folded_layer(features), layer(features))
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(folded(images).raw, detector(images).raw)


def test_fold_layers_without_foldable_layers_makes_no_copy():
    network = nn.Sequential(nn.Conv2d(1, 1, 1))
    assert fold_layers(network) is network
