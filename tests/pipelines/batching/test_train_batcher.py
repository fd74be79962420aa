import numpy as np
import pytest
import torch

from detlab_pipelines.batching.augment import PatchSampling
from detlab_pipelines.batching.canvas import CanvasSpec
from tests.pipelines.batching.batches import LETTERBOX, build_batch, build_row, measure_red_box

WARP = CanvasSpec(resize="warp", multiple=32, canvases=((160, 160),))
NO_AUGMENTATION = {"flip": 0, "scale": (1, 1), "color": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"scale": (0.4, 2.5)},
        {"scale": (0.4, 2.5), "canvas_spec": WARP},
        {"crop": "min_iou", "canvas_spec": WARP},
        {"crop": "min_iou"},
        {"patches": PatchSampling(96, 40, 0.3, (0.1, 0.3))},
        {"scale": (0.4, 2.5), "vertical_flip": 0.5, "translate": 0.3},
    ],
    ids=["letterbox", "warp", "min-iou-warp", "min-iou", "patches", "translate"],
)
def test_train_batcher_any_crop_aligns_boxes_with_pixels(options):
    rng, rows = np.random.default_rng(0), []
    for index in range(40):
        size = rng.integers(90, 260, 2)
        corner = rng.integers(0, size[::-1] - 45)
        box = [*corner, *(corner + rng.integers(25, 45, 2))]
        rows.append(build_row(index, [box], tuple(size.tolist()), downscale=1 + index % 2))
    batch = build_batch(rows, color=0, **options)
    has_box = batch.targets.valid[:, 0]
    assert has_box.sum() >= 20
    for image, boxes in zip(batch.images[has_box], batch.targets.boxes[has_box], strict=True):
        torch.testing.assert_close(measure_red_box(image), boxes[0], rtol=0, atol=0.2)


def test_train_batcher_flip_swaps_left_and_right_extremes():
    rows = [build_row(0, [(20, 10, 80, 50)], (96, 192), extremes=[30, 10, 20, 15, 70, 50, 80, 45])]
    assert build_batch(rows, **NO_AUGMENTATION).targets.extremes[0, 0].tolist() == [
        [30, 10],
        [20, 15],
        [70, 50],
        [80, 45],
    ]
    flipped = build_batch(rows, **NO_AUGMENTATION | {"flip": 1}).targets
    assert flipped.boxes[0, 0].tolist() == [112, 10, 172, 50]
    assert flipped.extremes[0, 0].tolist() == [[162, 10], [112, 45], [122, 50], [172, 15]]


def test_train_batcher_without_mask_uses_side_midpoints():
    targets = build_batch([build_row(0, [(20, 10, 80, 50)], (96, 192))], **NO_AUGMENTATION).targets
    assert targets.extremes[0, 0].tolist() == [[50, 10], [20, 30], [50, 50], [80, 30]]


def test_train_batcher_crop_leaves_valid_boxes_and_extremes():
    boxes = [(x, y, x + 12, y + 12) for x in range(0, 188, 13) for y in range(0, 108, 13)]
    targets = build_batch([build_row(index, boxes) for index in range(8)], scale=(2, 3)).targets
    corners, points = targets.boxes[targets.valid].view(-1, 2, 2), targets.extremes[targets.valid]
    assert 0 < len(corners) < 8 * len(boxes)
    assert (corners[:, 1] > corners[:, 0]).all()
    assert ((points >= corners[:, :1]) & (points <= corners[:, 1:])).all()
    assert (targets.boxes[~targets.valid] == 0).all()


def test_train_batcher_keeps_all_boxes_except_crowds():
    many_boxes = [(x, y, x + 4, y + 4) for x in range(0, 129, 3) for y in range(0, 15, 5)]
    rows = [build_row(0, many_boxes), build_row(1, []), build_row(2, [(5, 5, 50, 50)], crowd=True)]
    assert build_batch(rows, **NO_AUGMENTATION).targets.valid.sum(dim=1).tolist() == [129, 0, 0]
    assert build_batch(rows[1:2]).targets.boxes.shape == (1, 1, 4)
    assert build_batch(rows, box_counts=(16, 200, 900)).targets.boxes.shape == (3, 200, 4)
    assert build_batch(rows[1:], box_counts=(16, 200, 900)).targets.boxes.shape == (2, 16, 4)


def test_train_batcher_patch_scales_object_to_object_size():
    rows = [build_row(index, [(60, 20, 140, 100)]) for index in range(6)]
    batch = build_batch(rows, patches=PatchSampling(240, 50, 0, (0.4,)), **NO_AUGMENTATION)
    boxes = batch.targets.boxes[:, 0]
    assert batch.images.shape[-2:] == (240, 240)
    assert ((boxes[:, 2:] - boxes[:, :2] - 50).abs() < 0.5).all()
    assert (((boxes[:, 2:] + boxes[:, :2]) / 2 - 120).abs() <= 25).all()


def test_train_batcher_randomness_depends_on_epoch_and_image_only():
    rows = [build_row(index, [(60, 20, 140, 100)]) for index in range(3)]
    full_batch, single, next_epoch = build_batch(rows), build_batch(rows[2:]), build_batch(rows, epoch=1)
    torch.testing.assert_close(full_batch.images[2], single.images[0], rtol=0, atol=1e-6)
    assert full_batch.noise.seeds[2] == single.noise.seeds[0]
    assert len({*full_batch.noise.seeds.tolist(), *next_epoch.noise.seeds.tolist()}) == 6
    assert not full_batch.targets.boxes[2].equal(next_epoch.targets.boxes[2])


def test_train_batcher_crowd_boxes_become_distinct_ignore_regions():
    rows = [build_row(0, [(20, 10, 80, 50)] * 3 + [(0, 0, 9, 9)], (96, 192), crowd=True), build_row(1, [(1, 1, 9, 9)])]
    regions = build_batch(rows, **NO_AUGMENTATION | {"flip": 1}).targets.ignore_regions
    assert regions.tolist() == [[[112, 10, 172, 50], [183, 0, 192, 9]], [[0] * 4] * 2]
    assert build_batch(rows[1:]).targets.ignore_regions.shape == (1, 0, 4)
    assert build_batch(rows, ignore_crowd=False).targets.ignore_regions.shape == (2, 0, 4)


def test_train_batcher_mostly_cropped_crowd_box_stays_an_ignore_region():
    rows = [build_row(index, [(0, 0, 200, 120)], crowd=True) for index in range(4)]
    regions = build_batch(rows, scale=(3, 3)).targets.ignore_regions
    assert regions.tolist() == [[[0, 0, 192, 160]]] * 4


@pytest.mark.parametrize("augment", [NO_AUGMENTATION, {"scale": (0.999, 1.001)}], ids=["plain", "jitter"])
def test_train_batcher_image_taller_than_canvas_is_cropped_at_evaluation_scale(augment):
    rows = [build_row(index, [(20, 176, 60, 208)], (384, 216)) for index in range(16)]
    boxes = build_batch(rows, **augment).targets.boxes[:, 0]
    assert LETTERBOX.compute_eval_sizes(np.array([384, 216]))[0] == (192, 108)
    torch.testing.assert_close(boxes[:, 2:] - boxes[:, :2], torch.tensor([20.0, 16]).expand(16, 2), rtol=0, atol=0.2)
    assert boxes[:, 1].max() - boxes[:, 1].min() > 16  # every part of the image is trained on


def test_train_batcher_vertical_flip_swaps_top_and_bottom_extremes():
    rows = [build_row(0, [(20, 10, 80, 50)], (96, 192), extremes=[30, 10, 20, 15, 70, 50, 80, 45])]
    flipped = build_batch(rows, **NO_AUGMENTATION, vertical_flip=1).targets
    assert flipped.boxes[0, 0].tolist() == [20, 46, 80, 86]
    assert flipped.extremes[0, 0].tolist() == [[70, 46], [20, 81], [30, 86], [80, 51]]


def test_train_batcher_translate_shifts_by_up_to_that_fraction_of_canvas():
    rows = [build_row(index, [(80, 40, 100, 60)], (96, 192)) for index in range(60)]
    offsets = build_batch(rows, **NO_AUGMENTATION, translate=0.25).targets.boxes[:, 0, :2] - torch.tensor([80, 40])
    fractions = offsets / torch.tensor([192, 160])
    assert fractions.abs().max() <= 0.25
    assert (fractions.amax(dim=0) > 0.2).all()
    assert (fractions.amin(dim=0) < -0.2).all()
