import pytest
import torch

from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.tensors import Detections, pick
from detlab_detectors.two_stage.roi_head import RoiOutputs
from detlab_detectors.two_stage.roi_pooling import assign_roi_levels
from detlab_detectors.two_stage.roi_stage import ROI_STD
from tests.detectors.cases import NUM_CLASSES, DetectorCase, build_small_detector, get_recipe_settings
from tests.detectors.reference import Reference
from tests.detectors.two_stage.cases import assert_rpn_matches, make_ideal_outputs

PAPER = get_recipe_settings("faster-rcnn", "paper", canvas=(800, 1344))
CASES = [
    DetectorCase("faster-rcnn", make_ideal_outputs),
    DetectorCase("faster-rcnn", make_ideal_outputs, {"class_agnostic": True}, "class-agnostic"),
]


@pytest.mark.reference
def test_rpn_matches_reference():
    assert_rpn_matches(build_small_detector("faster-rcnn", **{**PAPER, "width": 8}), Reference("rpn_fpn"))


@pytest.mark.reference
def test_second_stage_matches_reference():
    reference, detector = Reference("roi_head"), build_small_detector("faster-rcnn", **{**PAPER, "width": 8})
    rois, targets = reference["rois"], reference.targets
    outputs = RoiOutputs(reference["cls"], reference["reg"].unflatten(-1, (NUM_CLASSES, 4)))

    stage = detector.build_roi_stage()
    matched_gt_index = stage.match_rois(rois, targets)
    deltas = boxes_to_deltas(rois, pick(targets.boxes, matched_gt_index), ROI_STD)
    reference.assert_close("match", matched_gt_index)
    reference.assert_close("reg_target", deltas * (matched_gt_index >= 0)[..., None])
    reference.assert_close("roi_level", assign_roi_levels(rois, detector.values.size_on_p4) + 2)

    terms = stage.compute_losses(outputs, rois, matched_gt_index, targets)
    reference.assert_loss("loss_cls", terms["class"].mean())
    reference.assert_loss("loss_box", terms["box"].mean())
    proposals = Detections(rois, torch.ones(matched_gt_index.shape), torch.zeros_like(matched_gt_index))
    reference.assert_detections(
        detector.suppress_duplicates(stage.decode_candidates(outputs, proposals, reference.sizes))
    )


def test_paper_variant_has_published_shapes():
    with torch.device("meta"):
        detector = build_small_detector(
            "faster-rcnn", **PAPER, backbone="resnet50", num_classes=80, anchors=[(8, 8)] * 15
        )
        outputs = detector(torch.empty(1, 3, 800, 1344))
    assert outputs.grid.shapes == ((200, 336), (100, 168), (50, 84), (25, 42), (13, 21))
    assert outputs.deltas.shape == (1, 268569, 4)
    linear_shapes = [layer.weight.shape for layer in detector.roi_head.modules() if isinstance(layer, torch.nn.Linear)]
    assert linear_shapes == [(1024, 12544), (1024, 1024), (81, 1024), (320, 1024)]


def test_fit_small_input_keeps_paper_anchor_sizes():
    config = build_small_detector("faster-rcnn", canvas=(256, 320)).config
    assert config.anchors[1::3] == tuple((side, side) for side in (32, 64, 128, 256, 512))


def test_roi_head_class_agnostic_gives_every_class_the_same_deltas():
    head = build_small_detector("faster-rcnn", class_agnostic=True, width=8).roi_head
    features = torch.randn(6, 7, 7, 8)
    deltas = head(features, torch.zeros(2, 3, 4)).deltas
    assert deltas.equal(head.boxes(head.hidden(features)).view(2, 3, 1, 4).expand(2, 3, NUM_CLASSES, 4))
