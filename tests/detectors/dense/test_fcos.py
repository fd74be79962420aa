import pytest
import torch

from detlab_detectors.assignment import labels_of
from detlab_detectors.boxes import boxes_to_distances
from detlab_detectors.dense.fcos import FcosOutputs, compute_centerness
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

PAPER = get_recipe_settings("fcos", "paper", width=32)


def make_ideal_outputs(detector, outputs, targets):
    matched_gt_index = detector.assign_targets(outputs.grid, targets)
    return outputs._replace(
        logits=torch.where(one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES), 10.0, -10.0),
        distances=boxes_to_distances(outputs.grid.points(), pick(targets.boxes, matched_gt_index)),
        centerness=None if outputs.centerness is None else torch.full_like(outputs.centerness, 10),
    )


CASES = [
    DetectorCase("fcos", make_ideal_outputs),
    DetectorCase("fcos", make_ideal_outputs, PAPER, "paper"),
    DetectorCase("fcos", make_ideal_outputs, {"centerness": "none"}, "no-centerness"),
    DetectorCase("fcos", make_ideal_outputs, {"centerness": "from_distances"}, "computed-centerness"),
]


@pytest.mark.reference
@pytest.mark.parametrize(("file", "settings"), [("fcos", PAPER), ("fcos_improved", {"range_scale": 1.0})])
def test_fcos_matches_reference(file, settings):
    reference = Reference(file)
    detector, targets = build_small_detector("fcos", **settings), reference.targets
    grid = Grid.of(reference.get_levels("cls"), STRIDES)
    outputs = FcosOutputs(
        flatten_maps(reference.get_levels("cls"), NUM_CLASSES),
        detector.to_pixels(flatten_maps(reference.get_levels("reg"), 4), grid),
        flatten_maps(reference.get_levels("ctr"), 1)[..., 0],
        grid,
    )

    matched_gt_index = detector.assign_targets(grid, targets)
    distances = (
        boxes_to_distances(grid.points(), pick(targets.boxes, matched_gt_index)) * (matched_gt_index >= 0)[..., None]
    )
    reference.assert_close("points", grid.points())
    reference.assert_close("label", labels_of(matched_gt_index, targets))
    reference.assert_close("reg_target", distances)
    reference.assert_close("ctr_target", compute_centerness(distances))

    terms = detector.losses(outputs, targets, make_noise(targets))
    for key, name in {"loss_cls": "class", "loss_box": "box", "loss_ctr": "centerness"}.items():
        reference.assert_loss(key, terms[name].mean())
    reference.assert_detections(detector.decode(outputs, reference.sizes))


def test_assignment_selects_level_by_largest_distance():
    grid = Grid(((16, 20), (8, 10), (4, 5), (2, 3), (1, 2)), STRIDES, torch.device("cpu"))
    targets, cell = make_targets([4, 4, 104, 64]), 16 * 20 + 1 * 10 + 1
    distances = boxes_to_distances(grid.points()[cell], targets.boxes[0, 0])
    assert distances.tolist() == [20, 20, 80, 40]
    assert compute_centerness(distances).item() == pytest.approx(0.35355, abs=1e-5)
    assert compute_centerness(torch.tensor([7.0, 3, 7, 3])) == 1

    detector = build_small_detector("fcos", **PAPER)
    assert detector.assign_targets(grid, targets)[0, cell] == 0
    assert (detector.assign_targets(grid, make_targets([5, 5, 7, 7])) == -1).all()


def test_range_scale_follows_input_size_unless_set():
    assert build_small_detector("fcos", canvas=(384, 512)).config.range_scale == 0.64
    assert build_small_detector("fcos", canvas=(800, 1344)).config.range_scale == 1
    assert build_small_detector("fcos", range_scale=0.7).config.range_scale == 0.7
