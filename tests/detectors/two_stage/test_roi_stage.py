"""The RoI stage on given proposals, without a detector."""

import math

import pytest
import torch

from detlab_detectors.assignment import IGNORED, NEGATIVE
from detlab_detectors.two_stage.roi_head import RoiOutputs
from detlab_detectors.two_stage.roi_stage import RoiConfig, RoiStage, SampledRois
from tests.detectors.cases import NUM_CLASSES, make_noise, make_targets
from tests.detectors.two_stage.cases import make_proposals

STAGE = RoiStage(RoiConfig(), num_rois=8, positive_iou=0.5, positive_fraction=0.5)
SIZES = torch.tensor([[128, 160]])


def make_roi_outputs(deltas):
    """Return uniform logits, and `deltas` (R, 4) for every class."""
    deltas = torch.tensor(deltas).float()[None, :, None].repeat(1, 1, NUM_CLASSES, 1)
    return RoiOutputs(torch.zeros(1, deltas.shape[1], NUM_CLASSES + 1), deltas)


def test_sample_rois_includes_ground_truth_and_ignores_padding():
    targets = make_targets([10, 10, 50, 50])
    proposals = make_proposals([[10, 10, 50, 30], [10, 10, 50, 29], [11, 11, 50, 50]], [0.9, 0.8, 0.0])
    rois = STAGE.sample_rois(proposals, targets, make_noise(targets))
    order = rois.proposal_index[0].argsort()
    assert rois.boxes[0, order].tolist() == [[10, 10, 50, 30], [10, 10, 50, 29], [11, 11, 50, 50], [10, 10, 50, 50]]
    assert rois.matched_gt_index[0, order].tolist() == [0, NEGATIVE, IGNORED, 0]


def test_decode_candidates_padded_proposal_gives_no_detection():
    proposals = make_proposals([[10, 10, 50, 30], [60, 10, 90, 30]], [0.9, 0.0])
    boxes, scores, _ = STAGE.decode_candidates(make_roi_outputs([[0] * 4] * 2), proposals, SIZES)
    assert boxes[scores > 0].tolist() == [[10, 10, 50, 30]] * NUM_CLASSES
    assert scores[scores > 0].tolist() == pytest.approx([0.9 / (NUM_CLASSES + 1)] * NUM_CLASSES)


def test_refine_proposals_clips_detaches_and_pads_empty_or_nan_boxes():
    proposals = make_proposals([[100, 10, 140, 30]] * 3, [0.9, 0.8, 0.7])
    outputs = make_roi_outputs([[10, 0, 0, 5 * math.log(2)], [20, 0, 0, 0], [math.nan, 0, 0, 0]])
    outputs.deltas.requires_grad_()
    boxes, scores, _ = STAGE.refine_proposals(outputs, proposals, SIZES)
    torch.testing.assert_close(boxes[0], torch.tensor([[140.0, 0, 160, 40], [0, 0, 0, 0], [0, 0, 0, 0]]))
    assert scores[0].tolist() == pytest.approx([0.9, 0, 0])
    assert not boxes.requires_grad


def test_refine_proposals_uses_deltas_of_most_probable_foreground_class():
    outputs = RoiOutputs(torch.tensor([[[0.0, 1, 0, 5]]]), 5 * torch.eye(NUM_CLASSES, 4)[None, None])
    boxes, _, _ = STAGE.refine_proposals(outputs, make_proposals([[10, 10, 50, 30]], [1.0]), SIZES)
    assert boxes.tolist() == [[[10, 20, 50, 40]]]


def test_refine_sampled_proposals_keeps_indices_and_drops_ground_truth_and_unsampled():
    proposals = make_proposals([[left, 0, left + 10, 10] for left in (0, 20, 40, 60)], [0.9, 0.8, 0.7, 0.6])
    boxes = torch.cat([proposals.boxes, torch.tensor([[[1.0, 0, 10, 10], [80, 80, 90, 90]]])], dim=1)
    indices = torch.tensor([[4, 3, 0, 5, 1]])
    rois = SampledRois(boxes[0, indices], torch.tensor([[0, NEGATIVE, 0, 1, IGNORED]]), indices)
    outputs = make_roi_outputs([[0, shift, 0, 0] for shift in range(1, 6)])
    boxes, scores, _ = STAGE.refine_sampled_proposals(outputs, rois, proposals, SIZES)
    torch.testing.assert_close(boxes[0], torch.tensor([[0.0, 3, 10, 13], [0, 0, 0, 0], [0, 0, 0, 0], [60, 2, 70, 12]]))
    assert scores[0].tolist() == pytest.approx([0.9, 0, 0, 0.6])
