import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from detlab_detectors.anchor_based import ssd_maps
from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.anchor_based.ssd import STD, Ssd, SsdConfig, SsdOutputs
from detlab_detectors.assignment import labels_of
from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.settings import Values
from detlab_detectors.tensors import pick
from tests.detectors.cases import NUM_CLASSES, DetectorCase, build_small_detector, make_noise, make_random_targets
from tests.detectors.reference import Reference


def make_ideal_outputs(detector, outputs, targets):
    anchors, matched_gt_index, _ = detector.positives(outputs, targets)
    logits = 20.0 * F.one_hot(labels_of(matched_gt_index, targets) % (NUM_CLASSES + 1), NUM_CLASSES + 1)
    return outputs._replace(logits=logits, deltas=boxes_to_deltas(anchors, pick(targets.boxes, matched_gt_index), STD))


CASES = [DetectorCase("ssd", make_ideal_outputs)]


def build_vgg_ssd(side):
    """Return the published network on the meta device, its outputs, and its default boxes on the CPU."""
    setup = Setup(num_classes=20, canvas=(side, side), backbone="vgg16", pretrained=False)
    config = Ssd.fit(SsdConfig(anchor_source="paper"), setup, torch.zeros(0, 2))
    with torch.device("meta"):
        detector = Ssd(config, setup)
        outputs = detector(torch.empty(1, 3, side, side))
    detector.values = Values(config)
    return (
        detector,
        outputs,
        detector.generate_anchors(Grid(outputs.grid.shapes, outputs.grid.strides, torch.device("cpu"))),
    )


@pytest.mark.reference
def test_ssd_matches_reference():
    reference = Reference("ssd")
    detector, targets = (
        build_small_detector("ssd", max_detections=200, sizes=(13, 26, 51, 77, 102, 128)),
        reference.targets,
    )
    grid = Grid.of(reference.get_levels("cls"), detector.layout.strides)
    logits, deltas = (
        flatten_maps(reference.get_levels("cls"), NUM_CLASSES + 1),
        flatten_maps(reference.get_levels("reg"), 4),
    )
    outputs = SsdOutputs(logits, deltas, grid)

    anchors, matched_gt_index, _ = detector.positives(outputs, targets)
    torch.testing.assert_close(anchors, reference["anchors"], rtol=0, atol=1e-3)
    reference.assert_close("match", matched_gt_index)
    reference.assert_close(
        "reg_target", make_ideal_outputs(detector, outputs, targets).deltas * (matched_gt_index >= 0)[..., None]
    )

    terms = detector.losses(outputs, targets, make_noise(targets))
    for key, name in {"loss_cls": "class", "loss_box": "box"}.items():
        assert terms[name].divisor == reference["num_pos"]
        reference.assert_loss(key, terms[name].total / reference["normaliser"])  # which adds 1 for the empty image
    reference.assert_detections(detector.decode(outputs, reference.sizes))


@pytest.mark.reference
def test_ssd300_has_published_maps_and_default_boxes():
    detector, outputs, anchors = build_vgg_ssd(300)
    assert outputs.grid.shapes == tuple((side, side) for side in (38, 19, 10, 5, 3, 1))
    assert detector.maps.channels == [512, 1024, 512, 256, 256, 256]
    assert outputs.logits.shape == (1, 8732, 21)
    torch.testing.assert_close(anchors, Reference("blocks")["ssd300_voc_anchors"], rtol=0, atol=1e-3)


def test_ssd512_has_published_maps():
    _, outputs, anchors = build_vgg_ssd(512)
    assert outputs.grid.shapes == tuple((side, side) for side in (64, 32, 16, 8, 4, 2, 1))
    assert outputs.deltas.shape[1:] == anchors.shape == (24564, 4)


def test_fc_layers_pretrained_are_subsampled_from_classifier(monkeypatch):
    units, taps = torch.arange(4096.0), torch.arange(49.0).view(7, 7)
    fc1 = SimpleNamespace(weight=taps.expand(4096, 512, 7, 7), bias=units)
    fc2 = SimpleNamespace(weight=units.view(1, -1, 1, 1).expand(4096, -1, 1, 1), bias=-units)
    classifier = SimpleNamespace(pre_logits=SimpleNamespace(fc1=fc1, fc2=fc2))
    monkeypatch.setattr(ssd_maps, "create_network", lambda setup: classifier)
    setup = Setup(num_classes=1, backbone="vgg16")
    _, fc6, _, fc7, _ = ssd_maps.build_convolutional_fc_layers(setup, torch.nn.Identity(), dilation=6)
    assert fc6.weight[5, 9].tolist() == [[0, 3, 6], [21, 24, 27], [42, 45, 48]]
    assert fc6.bias.tolist() == fc7.weight[5].flatten().tolist() == (-fc7.bias).tolist() == list(range(0, 4096, 4))


@torch.no_grad()
def test_mining_keeps_three_negatives_per_positive_and_none_in_empty_image():
    detector, targets = build_small_detector("ssd"), make_random_targets([4, 0])
    outputs = detector(torch.rand(2, 3, 128, 160))
    term = detector.losses(outputs._replace(logits=outputs.logits * 0), targets, make_noise(targets))["class"]
    assert term.mean().item() == pytest.approx((1 + 3) * math.log(NUM_CLASSES + 1))


@torch.no_grad()
def test_ssd_resnet_backbone_accepts_any_size():
    detector = build_small_detector("ssd", canvas=(32, 224))
    outputs = detector(torch.rand(1, 3, 32, 224))
    assert outputs.grid.shapes == ((4, 28), (2, 14), (1, 7), (1, 4), (1, 2))
    assert detector.generate_anchors(outputs.grid).shape == outputs.deltas.shape[1:]


def test_ssd_invalid_sizes_raise():
    with pytest.raises(SettingError, match="300x300 or 512x512, not 128x160"):
        build_small_detector("ssd", backbone="vgg16")
    with pytest.raises(SettingError, match="has 2 sizes, but this SSD variant requires 6"):
        build_small_detector("ssd", sizes=(10, 20))
