import pytest
import torch

from detlab_detectors.networks import pyramid
from detlab_detectors.networks.group_norm import GroupNorm


def compute_output_and_gradients(layer, features):
    output = layer(features)
    return output, torch.autograd.grad(output, [features, *layer.parameters()], features.detach().sin())


@pytest.mark.parametrize("size", [(9, 13), (1, 1)], ids=str)
def test_tower_compiled_form_matches_eager_values_and_gradients(monkeypatch, size):
    torch.manual_seed(0)
    tower, features = pyramid.Tower(32, depth=2, group_norm=True), torch.randn(3, 32, *size, requires_grad=True)
    for parameter in tower.parameters():
        parameter.data.normal_(0.02, 0.3)
    expected = compute_output_and_gradients(tower, features)
    monkeypatch.setattr(pyramid, "is_compiling_kernels", lambda: True)
    torch.testing.assert_close(compute_output_and_gradients(tower, features), expected, rtol=1e-3, atol=1e-4)


def test_normalize_by_moments_constant_map_returns_bias():
    norm = GroupNorm(2, 16)
    norm.bias.data.fill_(0.5)
    output = norm.normalize_by_moments(torch.full((1, 16, 7, 9), 37.3))
    torch.testing.assert_close(output, torch.full_like(output, 0.5), rtol=0, atol=0.01)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("size", [(9, 13), (1, 1)], ids=str)
def test_cpu_backward_matches_pytorch_gradients(size, layout, dtype, tolerance):
    torch.manual_seed(0)
    norm, reference = GroupNorm(4, 32), torch.nn.GroupNorm(4, 32).double()
    for parameter in norm.parameters():
        parameter.data.normal_()
    reference.load_state_dict(norm.state_dict())
    features = (torch.randn(3, 32, *size) + 1).to(dtype, memory_format=layout).requires_grad_()
    output, gradients = compute_output_and_gradients(norm, features)
    expected_output, expected_gradients = compute_output_and_gradients(reference, features.double())
    for actual, expected in zip([output, *gradients], [expected_output, *expected_gradients], strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()
