import math

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from detlab_detectors.assignment import labels_of
from detlab_detectors.boxes import boxes_to_distances
from detlab_detectors.contract import Patch, Setup
from detlab_detectors.dense.densebox import DenseBox, DenseBoxConfig, DenseBoxOutputs
from detlab_detectors.grid import Grid
from detlab_detectors.losses import one_hot
from detlab_detectors.tensors import Noise, pick
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
    make_targets,
)

PAPER = get_recipe_settings("densebox", "paper")
PATCH_GRID = Grid(((60, 60),), (4,), torch.device("cpu"))
CENTERED_BOX = [95, 95, 145, 145]


def make_ideal_outputs(detector, outputs, targets):
    matched_gt_index = detector.assign_targets(outputs.grid, targets)
    scores = one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES).float()
    distances = boxes_to_distances(outputs.grid.points(), pick(targets.boxes, matched_gt_index)) / detector.object_size
    return outputs._replace(distances=distances, **{"scores" if outputs.refined is None else "refined": scores})


BOXES = ((18.0, 22.0, 40.0, 50.0), (70.0, 58.0, 100.0, 84.0))
CASES = [
    DetectorCase("densebox", make_ideal_outputs, boxes=BOXES),
    DetectorCase(
        "densebox", make_ideal_outputs, {"landmarks": True, "context": False, "dropout": 0.5}, "landmarks", BOXES
    ),
]


def fit_config(sizes, canvas=(192, 256), **settings):
    box_sizes = torch.as_tensor(sizes, dtype=torch.float32)[:, None].expand(-1, 2)
    return DenseBox.fit(DenseBoxConfig(**settings), Setup(num_classes=1, canvas=canvas), box_sizes)


def test_paper_recipe_needs_384_pixel_crop_and_15_scales():
    needs = DenseBox.needs(fit_config([80], **PAPER), "vgg19")
    assert needs.patch == Patch(side=240, object_size=50, random_share=0.5)
    assert needs.patch.side * 80 / needs.patch.object_size == 384
    assert needs.test_scales == pytest.approx([2 ** (-3 + 0.3 * step) for step in range(15)], abs=1e-4)
    assert needs.extreme_points


def test_paper_variant_has_published_shapes():
    config = fit_config([], **PAPER)
    with torch.device("meta"):
        detector = DenseBox(config, Setup(num_classes=NUM_CLASSES, backbone="vgg19", pretrained=False))
        outputs = detector(torch.zeros(2, 3, 240, 240))
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in detector.backbone.modules()) == 12
    assert detector.score_head[0].weight.shape == (512, 768, 1, 1)
    assert outputs.scores.shape == outputs.refined.shape == (2, 3600, NUM_CLASSES)
    assert outputs.distances.shape == outputs.landmarks.shape == (2, 3600, 4)


def test_fit_pyramid_covers_every_object_size():
    rng = np.random.default_rng(0)
    for _ in range(20):
        sizes = torch.linspace(*np.sort(rng.uniform(12, 200, 2)), 101)
        config = fit_config(sizes)
        ratios = sizes[1:-1, None] * torch.tensor(config.test_scales) / config.object_size
        assert ((ratios >= 0.8) & (ratios <= 1.25)).any(dim=1).all()
        assert len(config.test_scales) <= math.log2(sizes[-1] / sizes[0]) * 2 + 1
    assert fit_config([50] * 9).test_scales == (0.5,)


def test_fit_small_objects_lower_object_size_and_cap_scale():
    assert (fit_config([42]).object_size, fit_config([42]).patch_side) == (25, 128)
    assert fit_config([8]).object_size == round(8 * 2**1.2 * 1.25)  # at the largest scale and tolerance
    assert fit_config([2]).test_scales == pytest.approx([2**1.2], abs=1e-4)
    mixed_sizes = [8] * 2 + [42] * 8
    assert [fit_config(mixed_sizes, undersized_share=share).object_size for share in (0.1, 0.25)] == [23, 25]
    assert max(fit_config(range(1, 300), canvas=(800, 1344)).test_scales) * 1344 <= 2048


def test_config_tolerance_below_pyramid_step_raises():
    with pytest.raises(ValidationError, match=r"size_tolerance=1\.1 .*pyramid_step=1\.41.*detected at no scale"):
        DenseBoxConfig(size_tolerance=1.1)


def test_assignment_centered_object_gives_expected_cell_counts():
    detector = build_small_detector("densebox", object_size=50)
    positive = detector.assign_targets(PATCH_GRID, make_targets(CENTERED_BOX)) >= 0
    negative = detector.find_negatives(PATCH_GRID, positive)
    assert (positive.sum(), (~positive & ~negative).sum()) == (44, 52)

    errors = torch.randperm(3600)[None].float()
    mined = detector.mine_negatives(errors, positive, negative, Noise(torch.tensor([1])).uniform(3600))
    hard_pool = errors >= errors[negative].topk(35).values[-1]
    assert not (mined & ~negative).any()
    assert ((mined & hard_pool).sum(), (mined & ~hard_pool).sum()) == (22, 22)


def test_losses_out_of_range_objects_are_background():
    detector, targets = (
        build_small_detector("densebox", object_size=50),
        make_targets([[0, 0, 39, 39], [90, 90, 153, 153]]),
    )
    outputs = DenseBoxOutputs(torch.full((1, 3600, NUM_CLASSES), 0.5), torch.zeros(1, 3600, 4), PATCH_GRID)
    total, divisor = detector.losses(outputs, targets, make_noise(targets))["class"]
    assert (total, divisor) == (16 * NUM_CLASSES * 0.25, 16)


def test_decode_scores_above_one_keep_order():
    scores = torch.zeros(1, 3600, NUM_CLASSES)
    scores[0, [100, 1000, 2000], 0] = torch.tensor([1.1, 0.5, 1.3])
    outputs = DenseBoxOutputs(scores, torch.full((1, 3600, 4), 0.1), PATCH_GRID)
    detected_scores = build_small_detector("densebox").decode(outputs, torch.tensor([[240, 240]])).scores[0]
    assert detected_scores.tolist() == pytest.approx([0.9951, 0.9687, 0.4993], abs=1e-4)


def compute_reference_term(scores, positive_channels, random_priority, columns):
    """Return the summed error and the number of selected cells. `positive_channels` maps cells to channels."""
    errors = [
        sum((s - (positive_channels.get(cell) == k)) ** 2 for k, s in enumerate(row)) for cell, row in enumerate(scores)
    ]
    positions = [divmod(cell, columns) for cell in range(len(scores))]
    negatives = [
        cell
        for cell, position in enumerate(positions)
        if all(math.dist(position, positions[other]) > 2 for other in positive_channels)
    ]
    negatives.sort(key=lambda cell: -errors[cell])
    pool_size, max_count = round(0.01 * len(negatives)), max(len(positive_channels), 16)
    hard = sorted(negatives[:pool_size], key=lambda cell: -random_priority[cell])[: max_count // 2]
    easy = sorted(negatives[pool_size:], key=lambda cell: -random_priority[cell])[: max_count - len(hard)]
    selected = [*positive_channels, *hard, *easy]
    return np.array([sum(errors[cell] for cell in selected), len(selected)])


def test_losses_match_reference_loop():
    detector, targets = build_small_detector("densebox", landmarks=True), make_random_targets([40], min_size=12)
    targets = targets._replace(extremes=targets.extremes + torch.randn_like(targets.extremes))
    grid, noise = Grid(((32, 40),), (4,), torch.device("cpu")), make_noise(targets)
    scores, refined, distances, landmarks = torch.randn(1, 1280, 14).split([NUM_CLASSES, NUM_CLASSES, 4, 4], dim=-1)
    points, boxes = grid.points().tolist(), targets.boxes[0].tolist()
    sizes = [math.sqrt((x2 - x1) * (y2 - y1)) for x1, y1, x2, y2 in boxes]
    valid_indices = [gt_index for gt_index, size in enumerate(sizes) if 0.8 <= size / 25 <= 1.25]
    assert len(valid_indices) > 3

    classes, box_total = {}, 0
    for cell, (x, y) in enumerate(points):
        center_distances = {
            gt_index: math.dist((x, y), np.add(boxes[gt_index][:2], boxes[gt_index][2:]) / 2)
            for gt_index in valid_indices
        }
        if matches := [gt_index for gt_index in valid_indices if center_distances[gt_index] <= 0.3 * sizes[gt_index]]:
            gt_index = min(matches, key=center_distances.get)
            x1, y1, x2, y2 = boxes[gt_index]
            classes[cell] = targets.labels[0, gt_index].item()
            box_total += math.dist(distances[0, cell].tolist(), np.array([x - x1, y - y1, x2 - x, y2 - y]) / 25) ** 2

    def compute_term(maps, positive_channels, stream):
        return compute_reference_term(
            maps[0].tolist(), positive_channels, noise.uniform(1280, stream)[0].tolist(), columns=40
        )

    expected = {"class": compute_term(scores, classes, 0), "refine": compute_term(refined, classes, 1), "landmark": 0}
    expected["box"] = box_total, expected["class"][1]
    for index in range(4):
        landmark_points = targets.extremes[0, valid_indices, index].tolist()
        disks = {
            cell: 0
            for cell, point in enumerate(points)
            if any(math.dist(point, landmark) <= 4 for landmark in landmark_points)
        }
        expected["landmark"] += compute_term(landmarks[..., index, None], disks, 2 + index)

    terms = detector.losses(DenseBoxOutputs(scores, distances, grid, landmarks, refined), targets, noise)
    for name, parts in expected.items():
        assert [part.item() for part in terms[name]] == pytest.approx(list(parts), rel=1e-5), name
