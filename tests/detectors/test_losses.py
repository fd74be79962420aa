import math

import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from detlab_detectors.losses import (
    bce_loss,
    focal,
    giou_loss,
    iou_loss,
    masked_sum,
    one_hot,
    prior_logit,
    smooth_l1_loss,
    sum_focal_losses,
)


def test_focal_zero_logits_gives_expected_values():
    losses = focal(torch.zeros(2), torch.tensor([True, False]), 0.25, 2.0)
    assert losses.tolist() == pytest.approx([0.043322, 0.129965], abs=1e-6)


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.4, 1.5), (0.5, 0.0)])
def test_focal_matches_torchvision(alpha, gamma):
    logits, positive = torch.linspace(-9, 9, 60), torch.arange(60) % 2 == 0
    expected = sigmoid_focal_loss(logits, positive.float(), alpha, gamma)
    torch.testing.assert_close(focal(logits, positive, torch.tensor(alpha), torch.tensor(gamma)), expected)


def test_focal_saturated_logits_give_correct_gradient():
    logits = torch.tensor([200.0, -200, 200, -200], requires_grad=True)
    focal(logits, torch.tensor([True, True, False, False]), 0.25, 0.5).sum().backward()
    assert logits.grad.tolist() == pytest.approx([0, -0.25, 0.75, 0])


def test_prior_logit_gives_expected_values():
    assert (prior_logit(0.01), prior_logit(0.1)) == pytest.approx((-4.595, -2.197), abs=1e-3)


def test_bce_loss_accepts_soft_and_boolean_targets():
    logits = torch.tensor([math.log(3)])
    assert bce_loss(logits, torch.tensor([True])).item() == pytest.approx(-math.log(0.75))
    assert bce_loss(logits, torch.tensor([0.2])).item() == pytest.approx(-0.2 * math.log(0.75) - 0.8 * math.log(0.25))


@pytest.mark.parametrize(("beta", "expected"), [(1.0, [1.5, 0, 0.125]), (0.25, [1.875, 0, 0.375]), (0.0, [2, 0, 0.5])])
def test_smooth_l1_loss_each_beta_gives_expected_values(beta, expected):
    assert smooth_l1_loss(torch.tensor([-2.0, 0, 0.5]), beta).tolist() == expected


def test_iou_losses_known_boxes_give_expected_values():
    gt_box, pred_boxes = (
        torch.tensor([0.0, 0, 10, 10]),
        torch.tensor([[0.0, 0, 10, 10], [5, 0, 15, 10], [30, 0, 40, 10]]),
    )
    assert iou_loss(pred_boxes, gt_box).tolist() == pytest.approx([0, math.log(3), -math.log(1e-6)])
    assert giou_loss(pred_boxes, gt_box).tolist() == pytest.approx([0, 2 / 3, 1.5])


@pytest.mark.parametrize("loss", [iou_loss, giou_loss])
def test_masked_sum_padding_gives_zero_gradient(loss):
    pred_boxes = torch.tensor([[0.0, 0, 0, 0], [3, 3, 9, 9]], requires_grad=True)
    masked_sum(loss(pred_boxes, torch.zeros(4)), torch.tensor([False, False])).backward()
    assert pred_boxes.grad.equal(torch.zeros(2, 4))


def test_one_hot_negative_label_is_all_false():
    assert one_hot(torch.tensor([2, -1, 0]), 3).int().tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.4, 1.5), (0.5, 0.0), (0.9, 0.5)])
def test_sum_focal_losses_value_and_gradient_match_focal(alpha, gamma):
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 50, 7, generator=rng) * 4
    logits[:, :4] = torch.tensor([-200.0, -30, 30, 200])[:, None]
    logits.requires_grad_()
    labels, weights = torch.randint(-2, 7, (2, 50), generator=rng), torch.rand(2, 50, generator=rng)
    actual = sum_focal_losses(logits, labels, torch.tensor(alpha), torch.tensor(gamma))
    expected = focal(logits, one_hot(labels, 7), alpha, gamma).sum(dim=-1)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(losses, logits, weights)[0] for losses in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)
