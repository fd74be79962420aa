import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from detlab_pipelines.batching import train_batcher
from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.batching.composition import Composition
from detlab_pipelines.batching.crops import CropTransform
from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.batching.layout import UNBOUNDED, SampleLayout, Tile
from detlab_pipelines.batching.mosaic import place_mosaic_tiles
from detlab_pipelines.batching.rotation import compute_margin
from tests.pipelines.batching.batches import build_batch, build_row

COLORS = ("red", "lime", "blue")  # the boxes of label i are drawn in channel i
NO_FLIPS = np.zeros(2, bool)


def build_instances(*boxes):
    count = len(boxes)
    boxes = np.array(boxes, float).reshape(-1, 4)
    return Instances.from_boxes(np.zeros(count, int), boxes, np.zeros(count, int), np.zeros(count, bool))


def build_layout(tiles, degrees=(0, 0, 0)):
    return SampleLayout(tiles, [], 0, np.array(degrees), np.zeros(4), 0)


def build_colored_rows(seed, num_groups=6):
    """Return groups of four rows: three with one box of its own color, and one without a box."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(4 * num_groups):
        size, label = rng.integers(110, 220, 2), index % 4
        corner = rng.integers(0, size[::-1] - 70)
        boxes = [[*corner, *(corner + rng.integers(40, 70, 2))]][: label < 3]
        rows.append(build_row(index, boxes, tuple(size.tolist()), color=COLORS[label % 3], label=label))
    return rows


def measure_color(image, channel):
    """Return (H, W): how far `channel` exceeds the lowest channel, which removes the gray padding."""
    return image[channel] - image.amin(dim=0)


def find_enclosing_box(mask):
    rows, columns = mask.nonzero().T
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()


@pytest.mark.parametrize(("zoom", "expected"), [(0.5, [[0, 160, 40, 210]]), (1, [])])
def test_mosaic_matches_worked_example(zoom, expected):
    sizes, canvas = np.tile([480, 640], (4, 1)), (640, 640)
    crops, quadrants = place_mosaic_tiles(sizes, np.ones((4, 2)), canvas, np.array([600, 700]) / 1280, zoom)
    tiles = [Tile(row, crops[row], quadrants[row], NO_FLIPS) for row in range(4)]
    composition = Composition([build_layout(tiles)], sizes, canvas, np.zeros(2, int))
    per_image = [build_instances((20, 100, 120, 200)), *[build_instances()] * 3]
    np.testing.assert_allclose(composition.transform_instances(per_image, False).boxes, np.reshape(expected, (-1, 4)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("options", [{}, {"scale": (0.4, 1.6), "translate": 0.2, "vertical_flip": 0.5}])
def test_mosaic_boxes_follow_pixels(seed, options):
    batch, num_checked = build_batch(build_colored_rows(seed), mosaic=1, color=0, **options), 0
    for image, boxes, labels, is_valid in zip(batch.images, *batch.targets[:3], strict=True):
        assert len(labels[is_valid].unique()) == is_valid.sum()  # no image appears twice
        for box, label in zip(boxes[is_valid], labels[is_valid], strict=True):
            torch.testing.assert_close(find_enclosing_box(measure_color(image, label) > 0.5), box, rtol=0, atol=0.75)
            num_checked += 1
    assert num_checked >= 12


def test_mosaic_drops_only_mostly_hidden_boxes():
    rows = [build_row(index, [(48, 16, 144, 80)], (96, 192), color=COLORS[index % 4 % 3]) for index in range(16)]
    batch = build_batch(rows, mosaic=1, color=0, scale=(1, 1))
    colored_areas = (batch.images.amax(dim=1) - batch.images.amin(dim=1)).sum(dim=(1, 2))
    box_areas = (batch.targets.boxes[..., 2:] - batch.targets.boxes[..., :2]).prod(dim=-1)
    assert box_areas[batch.targets.valid].min() >= 96 * 64 / 4
    num_dropped = 4 - batch.targets.valid.sum(dim=1)
    assert (colored_areas - box_areas.sum(dim=1) <= num_dropped * 96 * 64 / 4 + 1).all()


def test_mixup_blends_two_images_and_keeps_both_boxes():
    rows = [
        build_row(index, [(60 * index, 0, 60 * index + 40, 40)], (160, 192), color=COLORS[index], label=index)
        for index in range(3)
    ]
    batch = build_batch(rows, mixup=1, color=0, flip=0, scale=(1, 1))
    for index, (image, boxes, labels) in enumerate(zip(batch.images, *batch.targets[:2], strict=True)):
        assert labels[0] == index != labels[1]
        assert boxes.tolist() == [[60 * label, 0, 60 * label + 40, 40] for label in labels.tolist()]
        weights = torch.stack([image[label, 20, 60 * label + 20] for label in labels])
        assert weights.sum() == pytest.approx(1)
        assert 0.3 < weights[0] < 0.7


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options", [{"rotate": 180}, {"shear": 20}, {"rotate": 25, "shear": 10, "mosaic": 1, "scale": (0.4, 0.7)}]
)
def test_rotation_boxes_follow_pixels(seed, options):
    batch, num_unclipped = build_batch(build_colored_rows(seed), color=0, **options), 0
    for image, boxes, labels, is_valid in zip(batch.images, *batch.targets[:3], strict=True):
        for box, label in zip(boxes[is_valid], labels[is_valid], strict=True):
            if not (mask := measure_color(image, label) > 0.3).any():
                continue
            measured = find_enclosing_box(mask)
            assert torch.cat([measured[:2] - box[:2], box[2:] - measured[2:]]).min() > -1
            if (box[:2] > 0).all() and (box[2:] < torch.tensor([192, 160])).all():
                torch.testing.assert_close(measured, box, rtol=0, atol=1.25)
                num_unclipped += 1
    assert num_unclipped >= 5


def test_rotation_by_90_degrees_matches_rot90():
    image = Image.effect_noise((64, 64), 60).convert("RGB")
    ImageDraw.Draw(image).rectangle((8, 4, 39, 19), "red")
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)
    layout = build_layout([Tile(0, CropTransform(np.ones(2), np.zeros(2)), UNBOUNDED, NO_FLIPS)], (90, 0, 0))
    margin = compute_margin(AugmentConfig(rotate=90), (64, 64))
    composition = Composition([layout], np.array([[64, 64]]), (64, 64), margin)
    expected = pixels.rot90(-1, (1, 2)).permute(1, 2, 0).float()
    torch.testing.assert_close(composition.render_images([pixels])[0], expected, rtol=0, atol=0.01)
    boxes = composition.transform_instances([build_instances((8, 4, 40, 20))], False).boxes
    np.testing.assert_allclose(boxes, [[44, 8, 60, 40]])


def test_rotation_of_large_image_leaves_no_padding():
    rows = [build_row(index, [(0, 0, 192, 192)], (192, 192)) for index in range(8)]
    batch = build_batch(rows, color=0, scale=(40, 40), rotate=180, shear=15)
    assert batch.images[:, 0].min() > 0.99


def test_mosaic_and_mixup_decode_each_image_once(monkeypatch):
    counts, decode = [], train_batcher.decode_for_scales
    monkeypatch.setattr(
        train_batcher, "decode_for_scales", lambda encoded, *rest: counts.append(len(encoded)) or decode(encoded, *rest)
    )
    build_batch(build_colored_rows(0, num_groups=2), mosaic=1, mixup=1)
    assert counts == [8]


def test_mosaic_keeps_ignore_regions_of_every_tile():
    rows = [build_row(index, [(0, 0, 192, 160)], (160, 192), crowd=True) for index in range(4)]
    regions = build_batch(rows, mosaic=1, scale=(1, 1)).targets.ignore_regions
    areas = (regions[..., 2:] - regions[..., :2]).prod(dim=-1)
    assert areas.sum(dim=1).tolist() == [160 * 192] * 4


@pytest.mark.gpu
def test_all_augmentations_on_gpu_match_cpu():
    options = {"mosaic": 0.5, "mixup": 0.5, "rotate": 20, "shear": 5, "vertical_flip": 0.5, "translate": 0.1}
    expected = build_batch(build_colored_rows(0), **options)
    actual = build_batch(build_colored_rows(0), device=torch.device("cuda"), **options)
    torch.testing.assert_close(actual.images.cpu(), expected.images, rtol=0, atol=3 / 255)
    assert actual.targets.boxes.cpu().equal(expected.targets.boxes)
