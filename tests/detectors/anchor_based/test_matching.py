import pytest
import torch

from detlab_detectors import assignment
from detlab_detectors.anchor_based.anchors import build_anchor_shapes, generate_anchors
from detlab_detectors.anchor_based.matching import IouThresholds, match_anchors, match_boxes
from detlab_detectors.assignment import IGNORED, NEGATIVE
from detlab_detectors.grid import Grid
from tests.detectors.cases import make_random_targets, make_targets
from tests.detectors.reference_boxes import compute_reference_iou

GRID = Grid(((8, 10), (4, 5)), (16, 32), torch.device("cpu"))
ANCHORS_PER_CELL = [6, 3]
ANCHORS = generate_anchors(GRID, torch.tensor(build_anchor_shapes([24, 64, 90], [0.5, 1, 2])), ANCHORS_PER_CELL)


def compute_reference_matches(
    anchors, boxes, is_usable, positive_iou, negative_iou, low_quality_iou, single_low_quality_match
):
    ious = [
        {
            anchor_index: compute_reference_iou(anchor, box)
            for anchor_index, anchor in enumerate(anchors)
            if is_usable[anchor_index]
        }
        for box in boxes
    ]
    matched_gt_index = [IGNORED] * len(anchors)
    for anchor_index in (anchor_index for anchor_index in range(len(anchors)) if is_usable[anchor_index]):
        anchor_ious = [row[anchor_index] for row in ious]
        if max(anchor_ious, default=0) >= positive_iou:
            matched_gt_index[anchor_index] = anchor_ious.index(max(anchor_ious))
        elif max(anchor_ious, default=0) < negative_iou:
            matched_gt_index[anchor_index] = NEGATIVE
    for gt_index, row in enumerate(ious):
        best_iou = max(row.values())
        if low_quality_iou is not None and best_iou > 0 and best_iou >= low_quality_iou:
            tied = [anchor_index for anchor_index, iou in row.items() if iou >= best_iou * (1 - 1e-5)]
            for anchor_index in tied[:1] if single_low_quality_match else tied:
                matched_gt_index[anchor_index] = gt_index
    return matched_gt_index


@pytest.mark.parametrize("pair_chunk_size", [assignment.PAIR_CHUNK_SIZE, 1])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("thresholds", "single_low_quality_match", "canvas"),
    [((0.7, 0.3, 0.3), False, None), ((0.7, 0.3, 0), False, (128, 160)), ((0.5, 0.5, 0), True, None)],
)
def test_match_anchors_matches_reference_loop(
    thresholds, single_low_quality_match, canvas, seed, pair_chunk_size, monkeypatch
):
    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", pair_chunk_size)
    targets = make_random_targets([0, 3, 25], seed=seed, max_boxes=28)
    is_usable = [not canvas or (min(x1, y1) >= 0 and x2 < 160 and y2 < 128) for x1, y1, x2, y2 in ANCHORS.tolist()]
    options = {"single_low_quality_match": single_low_quality_match, "canvas": canvas}
    matched_gt_index = match_anchors(ANCHORS, GRID, ANCHORS_PER_CELL, targets, IouThresholds(*thresholds), **options)
    for image_matches, boxes, valid in zip(matched_gt_index.tolist(), targets.boxes, targets.valid, strict=True):
        assert image_matches == compute_reference_matches(
            ANCHORS.tolist(), boxes[valid].tolist(), is_usable, *thresholds, single_low_quality_match
        )


def test_match_boxes_matches_reference_loop():
    boxes, targets = make_random_targets([60, 60], seed=1).boxes, make_random_targets([9, 9])
    expected = [
        compute_reference_matches(image_boxes.tolist(), gt_boxes.tolist(), [True] * 60, 0.4, 0.2, None, False)
        for image_boxes, gt_boxes in zip(boxes, targets.boxes, strict=True)
    ]
    assert match_boxes(boxes, targets, IouThresholds(0.4, 0.2)).tolist() == expected


@pytest.mark.parametrize("pair_chunk_size", [assignment.PAIR_CHUNK_SIZE, 1])
@pytest.mark.parametrize("low_quality_iou", [0, 0.3])
def test_match_boxes_single_low_quality_match_matches_reference_loop(low_quality_iou, pair_chunk_size, monkeypatch):
    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", pair_chunk_size)
    boxes = torch.stack([ANCHORS, ANCHORS + 3, ANCHORS * 1.1, ANCHORS + 900])  # with ties, and without any overlap
    targets, thresholds = make_random_targets([0, 3, 25, 3], max_boxes=28), IouThresholds(0.5, 0.4, low_quality_iou)
    expected = [
        compute_reference_matches(
            image_boxes.tolist(), gt_boxes[valid].tolist(), [True] * len(ANCHORS), *thresholds, True
        )
        for image_boxes, gt_boxes, valid in zip(boxes, targets.boxes, targets.valid, strict=True)
    ]
    assert match_boxes(boxes, targets, thresholds, single_low_quality_match=True).tolist() == expected


def match_one_cell(anchors, box, thresholds, **options):
    grid = Grid(((1, 1),), (16,), torch.device("cpu"))
    return match_anchors(anchors, grid, [len(anchors)], make_targets(box), IouThresholds(*thresholds), **options)


def test_matching_iou_thresholds_are_inclusive():
    anchors, expected = torch.tensor([[0.0, 0, 16, height] for height in (8, 7, 4, 3)]), [0, IGNORED, IGNORED, NEGATIVE]
    assert match_boxes(anchors[None], make_targets([0, 0, 16, 16]), IouThresholds(0.5, 0.25)).tolist() == [expected]
    assert match_one_cell(anchors, [0, 0, 16, 16], (0.5, 0.25, 1)).tolist() == [expected]


def test_match_anchors_small_box_matches_all_tied_anchors():
    anchors, box = ANCHORS[0:6:3], [6.1, 6.3, 9.2, 9.7]
    assert match_one_cell(anchors, box, (0.7, 0.3)).tolist() == [[0, 0]]
    assert match_one_cell(anchors, box, (0.7, 0.3), single_low_quality_match=True).tolist() == [[0, NEGATIVE]]


def test_match_anchors_disjoint_box_matches_none():
    targets = make_targets([900, 900, 950, 950])
    assert (match_anchors(ANCHORS, GRID, ANCHORS_PER_CELL, targets, IouThresholds(0.7, 0.3)) == NEGATIVE).all()
