import pytest
import torch

from detlab_detectors.anchor_based.sim_ota import assign_sim_ota, compute_class_costs, compute_costs, select_predictions
from tests.detectors.cases import make_targets


def test_compute_costs_matches_worked_example():
    class_costs = compute_class_costs(0.8 * torch.tensor([[[0.8, 0.2]]]))
    costs, iou = compute_costs(torch.tensor([[[0.0, 0, 10, 5]]]), class_costs, make_targets([[0, 0, 10, 10]]), 3)
    assert (costs.item(), iou.item()) == pytest.approx((2.81341, 0.5), abs=1e-5)


@pytest.mark.parametrize(
    ("iou", "eligible", "expected"),
    [
        ([0.8, 0.7, 0.6, 0.3], [1, 1, 1, 1], [0, 0, 1, 1]),
        ([0.8, 0.7, 0.6, 0.3], [1, 1, 0, 1], [0, 0, 0, 1]),
        ([0.1, 0.1, 0.1, 0.1], [1, 1, 1, 0], [0, 0, 1, 0]),
        ([0.8, 0.7, 0.6, 0.3], [0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_select_predictions_count_follows_eligible_iou_sum(iou, eligible, expected):
    costs = torch.tensor([[[4.0, 3, 2, 1]]])
    selected = select_predictions(costs, torch.tensor([[iou]]), torch.tensor([[eligible]]).bool())
    assert selected.int().flatten().tolist() == expected


def test_assign_sim_ota_contested_prediction_goes_to_cheapest_box_that_did_not_select_it():
    # The first two boxes select prediction 0. The third has a higher IoU with it, but selects prediction 1.
    targets = make_targets([[0, 0, 10, 4], [0, 0, 10, 5], [0, 0, 10, 12]])
    pred_boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 12]]])
    matched = assign_sim_ota(pred_boxes, torch.full((1, 2, 1), 0.5), torch.ones(1, 2, dtype=torch.bool), targets, 3)
    assert matched.tolist() == [[2, 2]]
