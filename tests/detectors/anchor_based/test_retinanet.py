import math

import pytest
import torch

from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.anchor_based.retinanet import AnchorOutputs, RetinaNetConfig, assign_anchors
from detlab_detectors.assignment import IGNORED, labels_of
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import one_hot
from detlab_detectors.networks.dense_head import STRIDES
from detlab_detectors.tensors import pick
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_targets,
)
from tests.detectors.reference import Reference

PAPER = get_recipe_settings("retinanet", "paper", width=32)


def make_ideal_outputs(detector, outputs, targets):
    anchors, matched_gt_index, _ = assign_anchors(outputs.grid, targets, detector.values)
    return outputs._replace(
        logits=torch.where(one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES), 10.0, -10.0),
        deltas=boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index)),
    )


CASES = [
    DetectorCase("retinanet", make_ideal_outputs, {"factored_logits": True}),
    DetectorCase("retinanet", make_ideal_outputs, PAPER, "paper"),
]


@pytest.mark.reference
def test_retinanet_matches_reference():
    reference = Reference("retinanet")
    detector, targets = build_small_detector("retinanet", anchor_source="paper", balance=0), reference.targets
    logits, deltas = reference.get_levels("cls"), reference.get_levels("reg")
    outputs = AnchorOutputs(flatten_maps(logits, NUM_CLASSES), flatten_maps(deltas, 4), Grid.of(logits, STRIDES))

    anchors, matched_gt_index, _ = detector.positives(outputs, targets)
    torch.testing.assert_close(anchors, reference["anchors"], rtol=0, atol=1e-3)
    reference.assert_close("match", matched_gt_index)
    reference.assert_close(
        "reg_target",
        boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index)) * (matched_gt_index >= 0)[..., None],
    )

    terms = detector.losses(outputs, targets, make_noise(targets))
    reference.assert_close("normaliser", terms["class"].divisor)
    reference.assert_loss("loss_cls", terms["class"].mean())
    reference.assert_loss("loss_box", terms["box"].mean())
    reference.assert_detections(detector.decode(outputs, reference.sizes))


def test_forward_128x160_gives_3852_anchors_at_prior_probability():
    outputs = build_small_detector("retinanet", **PAPER)(torch.rand(1, 3, 128, 160))
    assert outputs.deltas.shape == (1, 3852, 4)
    torch.testing.assert_close(outputs.logits.sigmoid(), torch.full((1, 3852, NUM_CLASSES), 0.01), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("delta_loss", "loss_per_coordinate"), [("l1", 0.1), ("smooth_l1", 0.5 * 0.1**2 * 9)])
def test_box_loss_known_residual_gives_expected_value(delta_loss, loss_per_coordinate):
    detector, targets = build_small_detector("retinanet", delta_loss=delta_loss), make_targets([20, 30, 70, 90])
    outputs = make_ideal_outputs(detector, detector(torch.rand(1, 3, 128, 160)), targets)
    terms = detector.losses(outputs._replace(deltas=outputs.deltas + 0.1), targets, make_noise(targets))
    assert terms["box"].mean().item() == pytest.approx(4 * loss_per_coordinate, rel=1e-4)


def test_box_loss_default_balance_weights_small_and_large_boxes_equally():
    detector, targets = build_small_detector("retinanet"), make_targets([[20, 30, 70, 90], [110, 20, 122, 32]])
    outputs = make_ideal_outputs(detector, detector(torch.rand(1, 3, 128, 160)), targets)
    matched_gt_index = detector.positives(outputs, targets).owner
    assert (matched_gt_index == 0).sum() > (matched_gt_index == 1).sum() > 0
    for gt_index in (0, 1):
        perturbed = outputs._replace(deltas=outputs.deltas + 0.1 * (matched_gt_index == gt_index)[..., None])
        assert detector.losses(perturbed, targets, make_noise(targets))["box"].mean().item() == pytest.approx(
            0.2, rel=1e-4
        )


def test_assignment_zero_band_ignores_no_anchor():
    images, targets = torch.rand(1, 3, 128, 160), make_targets([20, 30, 70, 90])
    for band, expected in [(0.1, True), (0.0, False)]:
        detector = build_small_detector("retinanet", ignored_band=band)
        assert (detector.positives(detector(images), targets).owner == IGNORED).any() == expected


def test_fit_clusters_matching_level_and_keeps_paper_anchors_elsewhere():
    tall_sizes = torch.tensor([40.0, 160]) + torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
    levels = torch.tensor(build_small_detector("retinanet", box_sizes=tall_sizes).config.anchors).view(5, 9, 2)
    torch.testing.assert_close(levels[1], torch.tensor([40.5, 160.5]).expand(9, 2), rtol=0, atol=0.5)
    assert levels[0, 0].tolist() == pytest.approx([32 * math.sqrt(2), 32 / math.sqrt(2)], abs=1e-3)


def test_factored_logits_add_the_class_logit_and_the_anchor_logit():
    detector = build_small_detector("retinanet", factored_logits=True)
    for layer, biases in ((detector.head.classes, [1, 2, 3]), (detector.head.anchors, range(0, 90, 10))):
        layer.weight.data.zero_()
        layer.bias.data.copy_(torch.tensor(biases))
    cell_logits = detector(torch.rand(1, 3, 128, 160)).logits.view(-1, 9, NUM_CLASSES)
    assert cell_logits.unique(dim=0).tolist() == [[[10 * anchor + label for label in (1, 2, 3)] for anchor in range(9)]]


@pytest.mark.parametrize(("canvas", "expected"), [((128, 160), 0.5), ((448, 640), 0.8), ((800, 1344), 1)])
def test_scaled_levels_shrink_the_anchors_with_the_input(canvas, expected):
    scaled, published = (
        torch.tensor(RetinaNetConfig(scaled_levels=is_scaled).fit_anchors(torch.zeros(0, 2), canvas).anchors)
        for is_scaled in (True, False)
    )
    torch.testing.assert_close(scaled, expected * published, rtol=1e-4, atol=0)
