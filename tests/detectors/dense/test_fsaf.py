import math

import pytest
import torch

from detlab_detectors.anchor_based.retinanet import AnchorOutputs
from detlab_detectors.assignment import labels_of
from detlab_detectors.boxes import boxes_to_distances, get_box_sizes, scale_boxes
from detlab_detectors.dense.fsaf import FsafOutputs, find_overlapping_cells, get_cell_levels
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import focal, iou_loss, one_hot
from detlab_detectors.networks.dense_head import STRIDES
from detlab_detectors.tensors import pick
from tests.detectors.anchor_based import test_retinanet
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
    make_targets,
)
from tests.detectors.reference import Reference

GRID = Grid(((16, 20), (8, 10), (4, 5), (2, 3), (1, 2)), STRIDES, torch.device("cpu"))
NUM_CELLS = sum(GRID.level_sizes)


def make_assigned_outputs(outputs, targets, matched_gt_index):
    return outputs._replace(
        logits=torch.where(one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES), 10.0, -10.0),
        distances=boxes_to_distances(outputs.grid.points(), pick(targets.boxes, matched_gt_index)),
    )


def make_ideal_outputs(detector, outputs, targets):
    anchor_outputs = outputs.anchor_outputs and test_retinanet.make_ideal_outputs(
        detector, outputs.anchor_outputs, targets
    )
    return make_assigned_outputs(outputs, targets, detector.assign_targets(outputs, targets).matched_gt_index)._replace(
        anchor_outputs=anchor_outputs
    )


CASES = [
    DetectorCase("fsaf", make_ideal_outputs),
    DetectorCase("fsaf", make_ideal_outputs, get_recipe_settings("fsaf", "paper", width=32), "paper"),
    DetectorCase("fsaf", make_ideal_outputs, {"selection": "heuristic"}, "heuristic"),
]


def make_random_outputs():
    rng = torch.Generator().manual_seed(0)
    distances = (0.1 + torch.rand(1, NUM_CELLS, 4, generator=rng)) * 2 * GRID.expand_per_level(STRIDES)[:, None]
    return FsafOutputs(torch.randn(1, NUM_CELLS, NUM_CLASSES, generator=rng), distances, GRID)


@pytest.mark.reference
@pytest.mark.parametrize(("file", "ring"), [("fsaf", 0.3), ("fsaf_no_ring", 0.0)])
def test_fsaf_matches_reference(file, ring):
    reference = Reference(file)
    detector, targets = build_small_detector("fsaf", norm="none", ring=ring), reference.targets
    grid = Grid.of(reference.get_levels("cls"), STRIDES)
    raw = flatten_maps(reference.get_levels("reg"), 4)[..., [1, 0, 3, 2]]  # it stores top, left, bottom, right
    outputs = FsafOutputs(flatten_maps(reference.get_levels("cls"), NUM_CLASSES), detector.to_pixels(raw, grid), grid)

    candidate_index, ignored = detector.assign_candidates(grid, targets)
    reference.assert_close("candidate", candidate_index)
    level_losses = detector.compute_level_losses(outputs, targets, candidate_index, ignored)[targets.valid]
    torch.testing.assert_close(level_losses.double(), reference["level_loss"].double(), rtol=1e-4, atol=0)
    level, matched_gt_index, ignored = detector.assign_targets(outputs, targets)
    reference.assert_close("best_level", level[targets.valid])
    reference.assert_close("label", labels_of(matched_gt_index, targets))
    assert (~ignored).equal(reference["cls_weight"].bool())

    terms = detector.losses(outputs, targets, make_noise(targets))
    reference.assert_loss("loss_cls", terms["class"].mean())
    reference.assert_loss("loss_box", terms["box"].mean())
    reference.assert_detections(detector.decode(outputs, reference.sizes))


def test_assign_candidates_128x96_box_gives_expected_regions():
    detector, targets = build_small_detector("fsaf", norm="none"), make_targets([0, 0, 128, 96])
    assert (get_box_sizes(scale_boxes(targets.boxes[0, 0], detector.config.effective)) / 8).tolist() == pytest.approx(
        [3.2, 2.4]
    )
    candidate_index, ignored = (part[0, : 16 * 20] for part in detector.assign_candidates(GRID, targets))
    assert (candidate_index == 0).sum() == 4 * 4  # the cells that a 3.2 x 2.4 region overlaps
    assert ignored.sum(dim=0).tolist() == [8 * 6 - 4 * 4, 0, 0]
    assert detector.to_pixels(torch.full((1, NUM_CELLS, 4), 2.0), GRID)[0, 0, 0] == 64


@pytest.mark.parametrize("norm", ["none", "group"])
def test_forward_initial_distances_are_one_stride(norm):
    distances = build_small_detector("fsaf", norm=norm)(torch.rand(1, 3, 128, 160)).distances
    assert (distances / GRID.expand_per_level(STRIDES)[:, None]).mean().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("level", range(5))
def test_online_selection_picks_level_with_lowest_loss(level):
    detector, targets, noisy = build_small_detector("fsaf"), make_targets([2, 2, 126, 122]), make_random_outputs()
    ideal, on_level = (
        make_assigned_outputs(noisy, targets, detector.assign_effective_regions(GRID, targets)),
        (get_cell_levels(GRID) == level)[:, None],
    )
    outputs = FsafOutputs(ideal.logits.where(on_level, noisy.logits), ideal.distances.where(on_level, 1), GRID)
    selection = detector.assign_targets(outputs, targets)
    assert selection.level.item() == level
    assert get_cell_levels(GRID)[selection.matched_gt_index[0] == 0].unique().tolist() == [level]


@pytest.mark.parametrize("range_scale", [1.0, 0.5])
def test_heuristic_selection_picks_level_by_size(range_scale):
    detector, sides = (
        build_small_detector("fsaf", selection="heuristic", range_scale=range_scale),
        [9, 111, 112, 224, 5000],
    )
    targets = make_targets([[0, 0, side * range_scale, side * range_scale] for side in sides])
    assert detector.assign_targets(make_random_outputs(), targets).level[0].tolist() == [0, 0, 1, 2, 4]


def test_nested_same_class_box_keeps_positives_only_with_paper_ignoring():
    targets = make_targets([[0, 0, 128, 128], [32, 32, 48, 48]])
    for ignoring, expected in [("all_levels", False), ("paper", True)]:
        selection = build_small_detector("fsaf", ignoring=ignoring).assign_targets(make_random_outputs(), targets)
        assert (selection.matched_gt_index == 1).any() == (selection.level[0, 1] >= 0) == expected


def test_paper_ignoring_matches_reference_loop():
    detector, targets, outputs = (
        build_small_detector("fsaf", ignoring="paper"),
        make_random_targets([25]),
        make_random_outputs(),
    )
    boxes, labels, levels = targets.boxes[0], targets.labels[0].tolist(), get_cell_levels(GRID).tolist()
    effective, ring = (
        find_overlapping_cells(GRID, scale_boxes(targets.boxes, fraction))[0].tolist() for fraction in (0.2, 0.5)
    )
    matched_gt_index, ignored, samples = [-1] * NUM_CELLS, torch.zeros(NUM_CELLS, NUM_CLASSES, dtype=torch.bool), {}
    for cell, (x, y) in enumerate(GRID.points().tolist()):
        matches = [
            ((x2 - x1) * (y2 - y1), gt_index)
            for gt_index, (x1, y1, x2, y2) in enumerate(boxes.tolist())
            if effective[gt_index][cell] and x1 < x < x2 and y1 < y < y2
        ]
        if matches:
            gt_index, (left, top, right, bottom) = min(matches)[1], outputs.distances[0, cell].tolist()
            loss = focal(outputs.logits[0, cell], torch.arange(NUM_CLASSES) == labels[gt_index], 0.25, 2).sum()
            loss += iou_loss(torch.tensor([x - left, y - top, x + right, y + bottom]), boxes[gt_index])
            samples.setdefault(gt_index, {}).setdefault(levels[cell], {})[cell] = loss.item()
    for gt_index, by_level in samples.items():
        _, best_level = min((math.fsum(cells.values()) / len(cells), level) for level, cells in by_level.items())
        for cell in range(NUM_CELLS):
            if cell in by_level[best_level]:
                matched_gt_index[cell] = gt_index
            if ring[gt_index][cell] and abs(levels[cell] - best_level) <= 1:
                ignored[cell, labels[gt_index]] = True
    for cell, gt_index in enumerate(matched_gt_index):
        if gt_index >= 0:
            ignored[cell, labels[gt_index]] = False

    selection = detector.assign_targets(outputs, targets)
    assert selection.matched_gt_index[0].tolist() == matched_gt_index
    assert selection.ignored[0].equal(ignored)


@torch.no_grad()
def test_joint_loss_is_retinanet_plus_half_anchor_free():
    joint, targets = build_small_detector("fsaf", joint=True), make_random_targets([9])
    outputs = joint(torch.rand(1, 3, 128, 160))

    def compute_loss(detector, detector_outputs):
        return detector.total_loss(detector.losses(detector_outputs, targets, make_noise(targets))).item()

    anchor_loss = compute_loss(build_small_detector("retinanet"), outputs.anchor_outputs)
    anchor_free_loss = compute_loss(build_small_detector("fsaf"), outputs._replace(anchor_outputs=None))
    assert compute_loss(joint, outputs) == pytest.approx(anchor_loss + 0.5 * anchor_free_loss)


def test_joint_decode_suppresses_both_branches_together():
    detector, shared_box = build_small_detector("fsaf", joint=True), [18, 22, 62, 78]
    only_free, only_anchored = [70, 58, 124, 104], [90, 5, 140, 45]
    anchor_outputs = test_retinanet.make_ideal_outputs(
        detector, AnchorOutputs(None, None, GRID), make_targets([shared_box, only_anchored])
    )
    outputs = make_ideal_outputs(detector, make_random_outputs(), make_targets([shared_box, only_free]))._replace(
        anchor_outputs=anchor_outputs
    )
    boxes, scores, _ = detector.decode(outputs, torch.tensor([[128, 160]]))
    assert sorted(boxes[scores > 0].round().tolist()) == [shared_box, only_free, only_anchored]
