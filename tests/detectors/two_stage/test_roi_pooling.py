import pytest
import torch
import torchvision

from detlab_detectors.two_stage.roi_pooling import assign_roi_levels, roi_align, roi_pool
from tests.detectors.cases import make_random_targets

STRIDES = (4, 8, 16, 32)


@pytest.mark.parametrize("is_compiling", [False, True])
def test_roi_align_values_and_gradients_match_torchvision(is_compiling, monkeypatch):
    torch.manual_seed(0)
    maps = [torch.randn(2, 5, 128 // stride, 160 // stride, requires_grad=True) for stride in STRIDES]
    rois = make_random_targets([40, 38]).boxes
    rois[0, :2] = torch.tensor([[0.0, 0, 160, 128], [159.5, 127.5, 160, 128]])
    levels = torch.randint(4, (2, 40))
    level_features = [
        torchvision.ops.roi_align(level, list(rois), 7, 1 / stride, sampling_ratio=2, aligned=True)
        for level, stride in zip(maps, STRIDES, strict=True)
    ]
    expected = torch.stack(level_features)[levels.flatten(), torch.arange(80)].permute(0, 2, 3, 1)

    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    actual = roi_align(maps, STRIDES, rois, levels, 7)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(features, maps, upstream) for features in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_assign_roi_levels_doubled_size_selects_next_level():
    sides = torch.tensor([0.0, 111, 112, 223, 224, 448, 2000])
    rois = sides[None, :, None] * torch.tensor([0.0, 0, 1, 1])
    assert (assign_roi_levels(rois, 224) + 2).tolist() == [[2, 2, 3, 3, 4, 5, 5]]


def test_roi_pool_returns_cell_maxima_of_correct_image():
    features = torch.arange(2 * 6 * 8.0).view(2, 1, 6, 8)
    rois = torch.tensor([[[14.0, 2, 66, 30]], [[0, 0, 16, 16]]])  # columns 1 to 4 of rows 0 to 2; the first 2 x 2 cells
    assert roi_pool(features, 16, rois, 2)[..., 0].tolist() == [[[10, 12], [18, 20]], [[48, 49], [56, 57]]]


@pytest.mark.slow
def test_roi_operators_onnx_export_matches_eager():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")

    class RoiOperators(torch.nn.Module):
        def forward(self, features, rois):
            return roi_pool(features, 16, rois, 4), roi_align([features], [16], rois, torch.zeros(2, 20), 4)

    inputs = torch.randn(2, 5, 8, 10, generator=torch.Generator().manual_seed(0)), make_random_targets([20, 18]).boxes
    exported = torch.onnx.export(RoiOperators().eval(), inputs, dynamo=True, verbose=False)
    torch.testing.assert_close(tuple(exported(*inputs)), RoiOperators()(*inputs))
