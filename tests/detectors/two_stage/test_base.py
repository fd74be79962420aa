import math

import pytest
import torch

from detlab_detectors.tensors import Detections
from detlab_detectors.two_stage import base
from detlab_detectors.two_stage.base import TwoStageOutputs
from detlab_detectors.two_stage.roi_head import RoiOutputs
from detlab_detectors.two_stage.rpn import PreNmsProposals, apply_nms_in_rounds, suppress_proposals
from tests.detectors.cases import NUM_CLASSES, build_small_detector, make_noise, make_random_targets, make_targets
from tests.detectors.two_stage.cases import make_proposals

parametrize_variants = pytest.mark.parametrize("name", ["faster-rcnn", "faster-rcnn-c4"])


@pytest.mark.parametrize(("power", "factors"), [(0.0, [1, 1]), (0.5, [0.9, 0.1]), (1.0, [0.81, 0.01])])
@torch.no_grad()
def test_candidates_low_objectness_lowers_scores(power, factors, monkeypatch):
    roi_outputs = RoiOutputs(torch.zeros(1, 2, NUM_CLASSES + 1), torch.zeros(1, 2, NUM_CLASSES, 4))
    proposals = make_proposals([[10, 10, 50, 30], [60, 10, 90, 30]], [0.81, 0.01])
    detector = build_small_detector("faster-rcnn", objectness_power=power, score_threshold=0)
    detector.roi_head.register_forward_hook(lambda *_: roi_outputs)
    monkeypatch.setattr(base, "suppress_proposals", lambda *_: proposals)
    boxes, scores, _ = detector.candidates(detector(torch.rand(1, 3, 64, 96)), torch.tensor([[64, 96]]))
    for left, factor in zip((10, 60), factors, strict=True):
        assert scores[boxes[..., 0] == left].tolist() == pytest.approx([factor / (NUM_CLASSES + 1)] * NUM_CLASSES)


@pytest.mark.parametrize(("rpn_balance", "weight"), [(0.0, 1), (1.0, 2)])
def test_rpn_losses_balance_upweights_box_with_fewer_anchors(rpn_balance, weight):
    targets, matched_gt_index = make_targets([[0, 0, 40, 40], [60, 60, 70, 70]]), torch.tensor([[0, 0, 0, 1]])
    deltas = torch.zeros(1, 4, 4).index_fill(1, torch.tensor(3), 0.25)
    outputs = TwoStageOutputs(torch.tensor([[30.0, 30, 30, 0]]), deltas, [], None, (128, 160))
    detector = build_small_detector("faster-rcnn", rpn_balance=rpn_balance)
    terms = detector.compute_rpn_losses(outputs, targets.boxes[0, matched_gt_index[0]], matched_gt_index, targets)
    assert terms["rpn_class"].total.item() == pytest.approx(weight * math.log(2))
    assert terms["rpn_box"].total.item() == pytest.approx(weight)


@torch.no_grad()
def test_losses_nan_deltas_give_nan_loss_without_index_error():
    detector, targets = build_small_detector("faster-rcnn"), make_targets([10, 10, 50, 50])
    outputs = detector(torch.rand(1, 3, 64, 64))
    terms = detector.losses(outputs._replace(deltas=outputs.deltas * torch.nan), targets, make_noise(targets))
    assert terms["rpn_box"].total.isnan()
    assert terms["class"].divisor == 1


@parametrize_variants
def test_both_stages_run_on_meta_tensors(name):
    detector = build_small_detector(name).to("meta")
    targets = make_random_targets([3, 9]).to("meta")
    outputs = detector(torch.empty(2, 3, 128, 160, device="meta"))
    rpn_terms, pre_nms = detector.run_first_stage(outputs, targets, make_noise(targets))
    proposals = Detections(pre_nms.boxes, pre_nms.scores, pre_nms.scores.long()).select_top(
        detector.config.train_proposals
    )
    roi_terms = detector.run_second_stage(outputs, proposals, targets, make_noise(targets))
    detector.total_loss(rpn_terms | roi_terms).backward()
    assert all(parameter.grad.is_meta for parameter in detector.parameters() if parameter.requires_grad)


@parametrize_variants
@pytest.mark.parametrize("block_size", [None, 170])
@torch.no_grad()
def test_nms_in_rounds_matches_exact_nms(name, block_size):
    detector, targets = build_small_detector(name), make_random_targets([3, 9])
    _, pre_nms = detector.run_first_stage(detector(torch.rand(2, 3, 128, 160)), targets, make_noise(targets))
    exact = suppress_proposals(pre_nms, 10_000).scores
    in_rounds = apply_nms_in_rounds(pre_nms, block_size=block_size).sort(descending=True).values
    assert 0 < exact.count_nonzero() < pre_nms.scores.count_nonzero()
    assert in_rounds.equal(exact)


def test_nms_in_rounds_long_chain_keeps_unresolved_boxes():
    lefts = torch.arange(12.0)  # each box suppresses only the next
    boxes = torch.stack([lefts, lefts * 0, lefts + 10, lefts * 0 + 10], dim=-1)
    pre_nms = PreNmsProposals(boxes[None], 1 - lefts[None] / 20, (12,))
    assert apply_nms_in_rounds(pre_nms, num_rounds=4).nonzero()[:, 1].tolist() == [0, 2, 4, 5, 6, 7, 8, 9, 10, 11]
    assert apply_nms_in_rounds(pre_nms).nonzero()[:, 1].tolist() == [0, 2, 4, 6, 8, 10]
    assert apply_nms_in_rounds(pre_nms, num_rounds=4, block_size=3).nonzero()[:, 1].tolist() == [0, 2, 4, 6, 8, 10]


def test_candidates_on_a_cpu_skip_only_proposals_that_cannot_reach_the_threshold():
    detector = build_small_detector("faster-rcnn", objectness_power=1.0, score_threshold=0.1).eval()
    roi_counts, sizes = [], torch.tensor([[128, 160]] * 2)
    detector.roi_head.register_forward_pre_hook(lambda _, inputs: roi_counts.append(inputs[1].shape[1]))
    with torch.no_grad():
        outputs = detector(torch.rand(2, 3, 128, 160))
        outputs = outputs._replace(logits=3 * torch.randn_like(outputs.logits) - 8)
        actual = detector.candidates(outputs, sizes)
        pre_nms = detector.select_pre_nms_proposals(outputs, detector.generate_anchors(outputs.grid), sizes, 1000)
        proposals = suppress_proposals(pre_nms, 1000)
        expected = detector.decode_proposals(outputs.maps, proposals, sizes)
    assert roi_counts == [(proposals.scores > 0.1).sum(dim=1).max(), 1000]
    assert roi_counts[0] < 200
    assert (expected.scores > 0).sum() > 20
    torch.testing.assert_close(actual.select_top(100).scores, expected.select_top(100).scores)
