"""Helpers for the tests of the R-CNNs."""

import torch
from torch.nn import functional as F

from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.anchor_based.matching import IouThresholds, match_boxes
from detlab_detectors.assignment import IGNORED, labels_of
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.tensors import Detections, pick
from detlab_detectors.two_stage.base import TwoStageOutputs
from detlab_detectors.two_stage.roi_head import RoiOutputs
from detlab_detectors.two_stage.roi_stage import ROI_STD
from detlab_detectors.two_stage.rpn import suppress_proposals
from tests.detectors.cases import NUM_CLASSES


def make_proposals(boxes, scores):
    return Detections(torch.tensor([boxes]).float(), torch.tensor([scores]), torch.zeros(1, len(boxes)).long())


def register_ideal_output_hook(head, targets, std):
    """Make the next output of the RoI `head` ideal."""

    def replace_roi_outputs(module, inputs, _):
        hook.remove()
        rois = inputs[1]
        matched_gt_index = match_boxes(rois, targets, IouThresholds(0.5, 0.5))
        logits = 20.0 * F.one_hot(labels_of(matched_gt_index, targets) % (NUM_CLASSES + 1), NUM_CLASSES + 1)
        deltas = boxes_to_deltas(rois, pick(targets.boxes, matched_gt_index), std)
        return RoiOutputs(
            logits, deltas[:, :, None] * F.one_hot(pick(targets.labels, matched_gt_index), NUM_CLASSES)[..., None]
        )

    hook = head.register_forward_hook(replace_roi_outputs)


def make_ideal_outputs(detector, outputs, targets):
    """Return ideal RPN outputs. The second stage runs during decoding, so a hook makes its next output ideal."""
    register_ideal_output_hook(detector.roi_head, targets, ROI_STD)
    anchors, matched_gt_index, _ = detector.positives(outputs, targets)
    deltas = boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index)) * (matched_gt_index >= 0)[..., None]
    return outputs._replace(logits=torch.where(matched_gt_index >= 0, 10.0, -10.0), deltas=deltas)


def assert_rpn_matches(detector, reference):
    targets, grid = reference.targets, Grid.of(reference.get_levels("cls"), detector.strides)
    logits, deltas = flatten_maps(reference.get_levels("cls"), 1)[..., 0], flatten_maps(reference.get_levels("reg"), 4)
    outputs = TwoStageOutputs(logits, deltas, [], grid, reference.canvas)

    anchors, matched_gt_index, _ = detector.positives(outputs, targets)
    torch.testing.assert_close(anchors, reference["anchors"], rtol=0, atol=1e-3)
    reference.assert_close("match", matched_gt_index)
    reference.assert_close(
        "reg_target",
        boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index)) * (matched_gt_index >= 0)[..., None],
    )

    terms = detector.compute_rpn_losses(
        outputs, anchors, torch.where(reference["sampled"], matched_gt_index, IGNORED), targets
    )
    for key, name in {"loss_cls": "rpn_class", "loss_box": "rpn_box"}.items():
        assert terms[name].divisor == reference["sampled"].sum()
        reference.assert_loss(key, terms[name].total / reference["normaliser"])  # which adds 1 for the empty image
    reference.assert_detections(
        suppress_proposals(detector.select_pre_nms_proposals(outputs, anchors, reference.sizes, 300), 100)
    )
