import pytest
import torch

from detlab_detectors.anchor_based import clustering
from detlab_detectors.anchor_based.anchors import AnchorConfig
from detlab_detectors.anchor_based.clustering import cluster_box_sizes, compute_mean_best_iou, fit_anchors
from detlab_detectors.boxes import compute_shape_iou
from detlab_detectors.errors import SettingError

PAPER_GROUPS = [[(10, 20), (20, 10)], [(100, 200), (200, 100)]]
PAPER_ANCHORS = (*PAPER_GROUPS[0], *PAPER_GROUPS[1])


def test_cluster_box_sizes_recovers_rare_shapes():
    shapes = torch.tensor([[4.0, 5], [10, 20], [21, 10], [60, 60], [300, 40]])
    sizes = shapes.repeat_interleave(torch.tensor([3, 500, 40, 2, 100]), dim=0)
    torch.testing.assert_close(cluster_box_sizes(sizes, 5), shapes)
    assert compute_mean_best_iou(sizes, shapes) == 1
    assert compute_mean_best_iou(torch.tensor([[10.0, 20]]), torch.tensor([[20.0, 10]])) == pytest.approx(1 - 2 / 3)


def test_cluster_box_sizes_any_global_seed_returns_cluster_means():
    sizes = (torch.rand(300, 2, generator=torch.Generator().manual_seed(0)) * 4 + 1).exp()
    shapes = cluster_box_sizes(sizes, 6)
    cluster = compute_shape_iou(sizes[:, None], shapes).argmax(dim=1)
    torch.testing.assert_close(torch.stack([sizes[cluster == index].mean(dim=0) for index in range(6)]), shapes)
    assert (shapes.prod(dim=1).diff() > 0).all()
    torch.manual_seed(5)
    assert cluster_box_sizes(sizes, 6).equal(shapes)


@pytest.mark.parametrize(("average", "side"), [("mean", 20), ("median", 11)])
def test_fit_anchors_uses_anchor_average_and_skips_empty_boxes(average, side):
    sizes = torch.tensor([[10.0, 10], [11, 11], [39, 39], [0, 30], [0, 0]])
    assert fit_anchors(AnchorConfig(anchor_average=average), [[(1, 1)]], sizes).anchors == ((side, side),)


def test_fit_anchors_too_few_boxes_keeps_paper_shapes():
    sizes = torch.tensor([[8.0, 8], [30, 20], [150, 150], [150, 150]])
    assert fit_anchors(AnchorConfig(), PAPER_GROUPS, sizes).anchors == ((8, 8), (30, 20), *PAPER_GROUPS[1])
    assert fit_anchors(AnchorConfig(), PAPER_GROUPS, torch.zeros(0, 2)).anchors == PAPER_ANCHORS
    assert fit_anchors(AnchorConfig(anchor_source="paper"), PAPER_GROUPS, sizes).anchors == PAPER_ANCHORS


def test_fit_anchors_large_dataset_samples_all_of_it(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_BOXES", 50)
    sizes = torch.tensor([[8.0, 8], [30, 20]]).repeat_interleave(100, dim=0)
    assert fit_anchors(AnchorConfig(), PAPER_GROUPS[:1], sizes).anchors == ((8, 8), (30, 20))


def test_fit_anchors_explicit_anchors_are_kept_or_rejected_by_count():
    config = AnchorConfig(anchors=((1, 2), (3, 4)))
    assert fit_anchors(config, PAPER_GROUPS[:1], torch.rand(50, 2)) == config
    with pytest.raises(SettingError, match="has 2 shapes, but this detector requires 4"):
        fit_anchors(config, PAPER_GROUPS, torch.rand(50, 2))
