import pytest
import torch

from detlab_detectors.anchor_based import auto_anchor
from detlab_detectors.anchor_based.auto_anchor import (
    cluster_standardized_sizes,
    compute_fitness,
    compute_match_scores,
    compute_recall,
    evolve_anchors,
    improve_anchors,
)
from detlab_detectors.anchor_based.yolo import YOLOV3_ANCHORS
from detlab_detectors.anchor_based.yolov5 import YoloV5
from detlab_detectors.contract import Setup

SHAPES = torch.tensor(YOLOV3_ANCHORS).float()
THIN_SIZES = torch.tensor([200.0, 3]) * (1 + torch.rand(40, 2, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def shorten_search(monkeypatch):
    monkeypatch.setattr(auto_anchor, "NUM_RESTARTS", 2)
    monkeypatch.setattr(auto_anchor, "NUM_GENERATIONS", 200)


def test_scores_recall_and_fitness_match_worked_example():
    sizes = torch.tensor([[40.0, 60], [2, 2]])
    assert compute_match_scores(sizes, SHAPES).tolist() == pytest.approx([0.75, 0.15385], abs=1e-5)
    assert (compute_recall(sizes, SHAPES, 4), compute_fitness(sizes, SHAPES, 4)) == pytest.approx((0.5, 0.375))


@pytest.mark.parametrize(("num_matched", "is_kept"), [(99, True), (97, False)])
def test_improve_anchors_keeps_shapes_only_with_sufficient_recall(num_matched, is_kept):
    sizes = torch.cat([torch.tensor([[40.0, 60]]).expand(num_matched, 2), THIN_SIZES[: 100 - num_matched]])
    assert improve_anchors(sizes, SHAPES, 4).equal(SHAPES) == is_kept


@pytest.mark.parametrize("sizes", [[], [[0, 5]], [[1, 1]], [[40, 60], [1, 1]]])
def test_improve_anchors_keeps_shapes_if_recall_cannot_rise(sizes):
    assert improve_anchors(torch.tensor(sizes).view(-1, 2), SHAPES, 4).equal(SHAPES)


def test_cluster_standardized_sizes_gives_both_sides_equal_weight():
    # Without the standardization, the widths alone would decide the clusters.
    sizes = torch.cartesian_prod(torch.tensor([100.0, 190, 200, 210, 300]), torch.tensor([2.0, 4]))
    torch.testing.assert_close(cluster_standardized_sizes(sizes, 2), torch.tensor([[200.0, 2], [200, 4]]))


def test_evolve_anchors_approaches_the_only_box_size():
    sizes = torch.tensor([[30.0, 20]])
    torch.testing.assert_close(evolve_anchors(sizes, torch.tensor([[20.0, 30]]), 4), sizes, rtol=0.02, atol=0)


def test_fit_replaces_paper_anchors_deterministically_unless_disabled_or_given():
    def fit_shapes(**settings):
        config = YoloV5.Config(anchor_source="paper", **settings)
        return torch.tensor(YoloV5.fit(config, Setup(num_classes=1), THIN_SIZES).anchors)

    shapes = fit_shapes()
    assert (compute_recall(THIN_SIZES, SHAPES, 4), compute_recall(THIN_SIZES, shapes, 4)) == (0, 1)
    assert (shapes.prod(dim=1).diff() >= 0).all()
    assert fit_shapes().equal(shapes)
    assert fit_shapes(auto_anchor=False).equal(SHAPES)
    assert fit_shapes(anchors=YOLOV3_ANCHORS).equal(SHAPES)
