import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detlab.models.hardware import enter_autocast

CPU = torch.device("cpu")


def run_forward_backward(layer, inputs, grad_output):
    """Return the output of `layer`, the gradient of `inputs`, and the gradient of each parameter."""
    inputs = inputs.detach().requires_grad_()
    output = layer(inputs)
    return output, *torch.autograd.grad(output, [inputs, *layer.parameters()], grad_output)


def count_flops(layer, inputs, precision="fp32", compiled=False):
    with enter_autocast(CPU, precision, compiled), FlopCounterMode(display=False) as counter:
        layer(inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("seed", range(8))
def test_winograd_outputs_and_gradients_match_float64_direct_convolution(seed):
    torch.manual_seed(seed)
    batch_size, height, width = [(48, 1, 3), (3, 13, 18), (1, 77, 70), (5, 32, 40)][seed % 4]
    in_channels, out_channels = torch.randint(128, 150, (2,)).tolist()
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=seed % 3 > 0)
    inputs, grad_output = (
        torch.randn(batch_size, in_channels, height, width),
        torch.randn(batch_size, out_channels, height, width),
    )
    if seed >= 4:
        layer, inputs = (
            layer.to(memory_format=torch.channels_last),
            inputs.contiguous(memory_format=torch.channels_last),
        )

    with enter_autocast(CPU, "fp32"):
        results = run_forward_backward(layer, inputs, grad_output)
    assert "_WinogradConv2d" in results[0].grad_fn.name()
    for actual, expected in zip(
        results, run_forward_backward(layer.double(), inputs.double(), grad_output.double()), strict=True
    ):
        assert (actual - expected).norm() / expected.norm() < 1e-5


def test_winograd_needs_under_a_third_of_the_flops():
    layer, inputs = nn.Conv2d(256, 256, 3, padding=1), torch.zeros(4, 256, 32, 40)
    direct_flops = 2 * 9 * 256 * inputs.numel()
    assert count_flops(layer, inputs, compiled=True) == direct_flops
    assert count_flops(layer, inputs) < direct_flops / 3


@pytest.mark.parametrize(
    "overrides",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 1}, {"out_channels": 8}],
)
def test_winograd_skips_unsupported_convolutions(overrides):
    layer = nn.Conv2d(**{"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1} | overrides)
    inputs = torch.randn(2, 256, 24, 24)
    with enter_autocast(CPU, "fp32"):
        output = layer(inputs)
    assert torch.equal(output, layer(inputs))
