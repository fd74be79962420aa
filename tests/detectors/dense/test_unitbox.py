import math
from collections import Counter
from itertools import product

import pytest
import torch

from detlab_detectors.assignment import IGNORED, NEGATIVE, labels_of
from detlab_detectors.boxes import boxes_to_distances
from detlab_detectors.dense.unitbox import UnitBoxOutputs
from detlab_detectors.grid import Grid
from detlab_detectors.losses import one_hot
from detlab_detectors.tensors import pick
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
    make_targets,
)

HEIGHT, WIDTH = 16, 20
GRID = Grid(((HEIGHT, WIDTH),), (4,), torch.device("cpu"))
POINTS = [(4 * column + 2, 4 * row + 2) for row, column in product(range(HEIGHT), range(WIDTH))]


def make_ideal_outputs(detector, outputs, targets):
    matched_gt_index = detector.assign_targets(outputs.grid, targets)
    return outputs._replace(
        logits=torch.where(one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES), 10.0, -10.0),
        distances=boxes_to_distances(outputs.grid.points(), pick(targets.boxes, matched_gt_index)),
    )


CASES = [
    DetectorCase("unitbox", make_ideal_outputs, get_recipe_settings("unitbox", "default")),
    DetectorCase("unitbox", make_ideal_outputs, get_recipe_settings("unitbox", "paper", output_stride=2), "paper"),
]


def make_random_outputs(batch_size):
    generator, shape = torch.Generator().manual_seed(0), (batch_size, len(POINTS))
    logits = 2 * torch.randn(*shape, NUM_CLASSES, generator=generator) - 5
    return UnitBoxOutputs(logits, 1 + 30 * torch.rand(*shape, 4, generator=generator), GRID)


@pytest.mark.parametrize("scale", [1, 10])
def test_box_loss_worked_example_is_scale_invariant(scale):
    detector, grid = build_small_detector("unitbox", positive_scale=1.0), Grid(((1, 1),), (4,), torch.device("cpu"))
    targets = make_targets([2 - 5 * scale, 2 - 10 * scale, 2 + 15 * scale, 2 + 20 * scale])
    outputs = UnitBoxOutputs(torch.zeros(1, 1, NUM_CLASSES), torch.full((1, 1, 4), 10.0 * scale), grid)
    assert detector.losses(outputs, targets, make_noise(targets))["box"].mean().item() == pytest.approx(
        0.84730, abs=1e-5
    )


def test_assignment_64_by_32_box_has_28_positives_and_ignores_its_other_cells():
    matched_gt_index = build_small_detector("unitbox").assign_targets(GRID, make_targets([0, 0, 64, 32]))
    assert Counter(matched_gt_index[0].tolist()) == {0: 28, IGNORED: 16 * 8 - 28, NEGATIVE: len(POINTS) - 16 * 8}


@pytest.mark.parametrize(("box", "expected"), [([5, 5, 11, 11], [(10, 10)]), ([6.5, 6.5, 9.5, 9.5], [])])
def test_assignment_central_cell_is_positive_only_inside_box(box, expected):
    matches = build_small_detector("unitbox").assign_targets(GRID, make_targets(box))[0].tolist()
    assert [point for point, match in zip(POINTS, matches, strict=True) if match == 0] == expected


def compute_reference_match(x, y, boxes, positive_scale, ignored_scale):
    candidates, is_in_ring = [], False
    for gt_index, (x1, y1, x2, y2) in enumerate(boxes):
        center_x, center_y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        is_in_box = x1 < x < x2 and y1 < y < y2
        is_in_ellipse = math.hypot((x - center_x) / width, (y - center_y) / height) <= positive_scale / 2
        if is_in_ellipse or (is_in_box and (center_x // 4, center_y // 4) == (x // 4, y // 4)):
            candidates.append((width * height, gt_index))
        is_in_ring |= max(abs(x - center_x) / width, abs(y - center_y) / height) < ignored_scale / 2
    return min(candidates)[1] if candidates else IGNORED if is_in_ring else NEGATIVE


def compute_reference_box_loss(x, y, distances, box):
    left, top, right, bottom = distances
    gt_left, gt_top, gt_right, gt_bottom = x - box[0], y - box[1], box[2] - x, box[3] - y
    intersection = (min(left, gt_left) + min(right, gt_right)) * (min(top, gt_top) + min(bottom, gt_bottom))
    union = (left + right) * (top + bottom) + (gt_left + gt_right) * (gt_top + gt_bottom) - intersection
    return -math.log(intersection / union)


def compute_reference_class_loss(logits, label):
    return sum(math.log1p(math.exp(-logit if index == label else logit)) for index, logit in enumerate(logits))


@pytest.mark.parametrize(("positive_scale", "ignored_scale", "balance"), [(0.5, 1.0, 0.0), (0.3, 0.7, 1.0)])
def test_assignment_and_losses_match_reference_loop(positive_scale, ignored_scale, balance):
    detector = build_small_detector(
        "unitbox", positive_scale=positive_scale, ignored_scale=ignored_scale, balance=balance
    )
    targets, outputs = make_random_targets([12, 0, 2], canvas=(64, 80)), make_random_outputs(3)
    class_total = box_total = num_selected = num_positives = 0
    for image, matches in enumerate(detector.assign_targets(GRID, targets).tolist()):
        boxes, labels = targets.boxes[image, targets.valid[image]].tolist(), targets.labels[image].tolist()
        assert matches == [compute_reference_match(x, y, boxes, positive_scale, ignored_scale) for x, y in POINTS]
        counts, negative_losses = Counter(match for match in matches if match >= 0), []
        cells = zip(POINTS, matches, outputs.logits[image].tolist(), outputs.distances[image].tolist(), strict=True)
        for (x, y), match, logits, distances in cells:
            if match >= 0:
                weight = counts.total() / len(counts) / counts[match] if balance else 1
                class_total += weight * compute_reference_class_loss(logits, labels[match])
                box_total += weight * compute_reference_box_loss(x, y, distances, boxes[match])
            elif match == NEGATIVE:
                negative_losses.append(compute_reference_class_loss(logits, None))
        hard_losses = sorted(negative_losses, reverse=True)[: max(16, 3 * counts.total())]
        class_total += sum(hard_losses)
        num_positives += counts.total()
        num_selected += counts.total() + len(hard_losses)

    terms = detector.losses(outputs, targets, make_noise(targets))
    assert [field.item() for field in terms["class"]] == pytest.approx([class_total, num_selected], rel=1e-5)
    assert [field.item() for field in terms["box"]] == pytest.approx([box_total, num_positives], rel=1e-5)


def test_candidates_match_reference_loop():
    outputs, expected = make_random_outputs(1), []
    heatmap = outputs.logits[0].sigmoid().view(HEIGHT, WIDTH, NUM_CLASSES)
    for row, column, label in product(range(HEIGHT), range(WIDTH), range(NUM_CLASSES)):
        score = heatmap[row, column, label].item()
        if score > 0.05 and score == heatmap[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2, label].max():
            x, y = POINTS[row * WIDTH + column]
            left, top, right, bottom = outputs.distances[0, row * WIDTH + column].tolist()
            expected.append([score, label, max(0, x - left), max(0, y - top), min(80, x + right), min(64, y + bottom)])

    candidates = build_small_detector("unitbox").candidates(outputs, torch.tensor([[64, 80]]))
    boxes, scores, labels = (tensor[candidates.scores > 0] for tensor in candidates)
    actual = torch.column_stack([scores, labels, boxes])[scores.argsort()]
    torch.testing.assert_close(actual, torch.tensor(sorted(expected)))


@torch.no_grad()
@pytest.mark.parametrize(
    ("activation", "expected"), [("exp", [16 / math.e, 16, 16 * math.e, 8192]), ("relu", [0, 0, 16, 1600])]
)
def test_forward_applies_distance_activation(activation, expected):
    detector = build_small_detector("unitbox", distances=activation)
    detector.box_branch[-1].weight.zero_()
    detector.box_branch[-1].bias.copy_(torch.tensor([-1, 0, 1, 100]))
    distances = detector(torch.rand(1, 3, 64, 96)).distances
    torch.testing.assert_close(distances, torch.tensor(expected).float().expand(1, 16 * 24, 4))


def test_paper_recipe_reads_vgg_stages_4_and_5_and_predicts_every_pixel():
    with torch.device("meta"):
        detector = build_small_detector("unitbox", backbone="vgg16", **get_recipe_settings("unitbox", "paper"))
        outputs = detector(torch.empty(1, 3, 64, 96))
    assert detector.network.strides == (8, 16)
    assert outputs.logits.shape == (1, 64 * 96, NUM_CLASSES)
    assert sum(map(torch.numel, detector.parameters())) == 14_714_688 + (512 * 9 + 1) * (NUM_CLASSES + 4)
