import pytest
import torch
from torch import nn

from detlab_detectors.keypoint.pooling import CascadePool, EdgePool, LinePool, pool_cummax
from tests.detectors.reference import Reference

parametrize_requires_grad = pytest.mark.parametrize("requires_grad", [True, False])


def remove_convolutions(module):
    """Replace the convolutions of `module` with identities, and return it."""
    for name, child in module.named_children():
        setattr(module, name, remove_convolutions(child) if isinstance(child, EdgePool) else nn.Identity())
    return module


@pytest.mark.reference
@parametrize_requires_grad
@pytest.mark.parametrize("side", ["top", "left", "bottom", "right"])
def test_pool_cummax_matches_reference(side, requires_grad):
    reference = Reference("blocks")
    reference.assert_close(f"pool_{side}", pool_cummax(reference["pool_in"].requires_grad_(requires_grad), side))


@parametrize_requires_grad
def test_pool_cummax_left_takes_maxima_from_right(requires_grad):
    rows = torch.tensor([[2.0, 1, 3, 0, 2], [3, 1, 3, 2, 0]], requires_grad=requires_grad)
    assert pool_cummax(rows, "left").tolist() == [[3, 3, 3, 2, 2], [3, 3, 3, 2, 0]]


def test_corner_pooling_top_left_sums_maxima_right_and_below():
    maps = torch.randn(10, 10, generator=torch.Generator().manual_seed(0))
    assert (pool_cummax(maps, "top") + pool_cummax(maps, "left"))[1, 0] == maps[1].max() + maps[1:, 0].max()


def test_center_pooling_sums_row_and_column_maxima():
    maps = torch.tensor([[1.0, 0, 2], [0, 3, 1], [4, 0, 0]])
    rows, columns = (remove_convolutions(LinePool(16, "group", dim))(maps) for dim in (-1, -2))
    assert (rows + columns).tolist() == [[6, 5, 4], [7, 6, 5], [8, 7, 6]]


def test_cascade_pooling_combines_edge_and_inward_maxima():
    maps = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    expected = [[max(maps[k, x] + maps[k, x:].max() for k in range(y, 5)) for x in range(6)] for y in range(5)]
    torch.testing.assert_close(
        remove_convolutions(CascadePool(16, "group", "top", "left"))(maps), torch.tensor(expected)
    )


def test_edge_pool_exported_graph_has_no_cummax():
    module, features = EdgePool(16, "group", "top"), torch.rand(1, 16, 7, 5)
    exported = torch.export.export(module, (features,))
    assert "cummax" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(features), module(features))
