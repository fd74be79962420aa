import pytest
import torch

from detlab_detectors.anchor_based.yolo import YOLOV3_ANCHORS, YOLOV4_ANCHORS
from detlab_detectors.assignment import NEGATIVE
from detlab_detectors.networks.branches import Sum
from tests.detectors.anchor_based.ratio_yolo_cases import (
    assert_losses_match_reference,
    load_reference,
    make_ideal_outputs,
)
from tests.detectors.anchor_based.yolo_cases import build_paper_detector, count_parameters
from tests.detectors.cases import DetectorCase

CASES = [DetectorCase("yolov7", make_ideal_outputs, {"width": 64, "neck_depth": 1})]


@pytest.mark.reference
def test_candidates_matches_and_losses_match_reference():
    reference, detector, outputs = load_reference("yolov7")
    locations, is_candidate = detector.find_candidates(outputs, reference.targets)
    expected_mask = reference["candidate_mask"].bool()
    assert torch.zeros_like(expected_mask).scatter(1, locations, is_candidate).equal(expected_mask)
    assert (reference["match"] >= NEGATIVE).all()
    assert detector.positives(outputs, reference.targets).owner.equal(reference["match"])
    assert_losses_match_reference(reference, detector, outputs)


@pytest.mark.parametrize(
    ("recipe", "expected_count", "expected_anchors"),
    [("paper-tiny", 6_228_762, YOLOV3_ANCHORS), ("paper", 37_622_682, YOLOV4_ANCHORS)],
)
def test_paper_recipes_have_published_parameter_counts_and_anchors(recipe, expected_count, expected_anchors):
    detector = build_paper_detector("yolov7", recipe, variant=None)
    assert count_parameters(detector) == expected_count
    assert detector.config.anchors == expected_anchors
    assert detector(torch.empty(1, 3, 640, 640, device="meta")).raw.shape == (1, 25200, 85)


def test_e_elan_doubles_all_eight_blocks():
    detector = build_paper_detector("yolov7", "paper-tiny", num_elan_branches=2)
    blocks = [layer for layer in detector.modules() if isinstance(layer, Sum)]
    assert [len(block.branches) for block in blocks] == [2] * 8
    assert count_parameters(detector) == 6_228_762 + sum(count_parameters(block.branches[0]) for block in blocks)
