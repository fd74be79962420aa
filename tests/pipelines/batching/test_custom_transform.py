import random
import re

import numpy as np
import pytest
import torch

from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.errors import DataError
from tests.pipelines.batching.batches import build_batch, build_row, measure_red_box

NO_AUGMENTATION = {"flip": 0, "scale": (1, 1), "color": 0}
EXTREMES = [30, 10, 20, 15, 70, 50, 80, 45]
ROWS = [build_row(index, [(20, 10, 80, 50)], (96, 192), extremes=EXTREMES) for index in range(3)]
NOT_A_FUNCTION = 3


def crop_left_half(image, boxes, labels, seed):
    return image[:, :, :48], boxes, labels


def add_noise(image, boxes, labels, seed):
    image[:, 0, :4] = torch.tensor([random.randrange(256), np.random.randint(256), torch.randint(256, ()), seed % 256])
    return image, boxes, labels


def duplicate_as_crowd(image, boxes, labels, seed):
    return image, boxes.repeat(6, 1), torch.cat([labels.repeat(5), labels * 0 - 1])


def raise_error(image, boxes, labels, seed):
    raise KeyError("p")


def test_custom_transform_crop_is_resized_and_its_boxes_clipped():
    batch = build_batch(ROWS, transform=f"{__name__}:crop_left_half", **NO_AUGMENTATION | {"scale": (0.5, 0.5)})
    for image, boxes in zip(batch.images, batch.targets.boxes, strict=True):
        assert (boxes[0, 2:] - boxes[0, :2]).tolist() == pytest.approx([28, 40], abs=0.01)
        torch.testing.assert_close(measure_red_box(image), boxes[0], rtol=0, atol=0.2)


def test_custom_transform_randomness_depends_on_epoch_and_image_only():
    def build_noise(rows, epoch=0):
        return build_batch(rows, epoch=epoch, transform=f"{__name__}:add_noise", **NO_AUGMENTATION).images[:, 0, 0, :4]

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    noise = build_noise(ROWS)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    torch.rand(1), random.random(), np.random.rand()
    assert noise[2].equal(build_noise(ROWS[2:])[0])
    assert (noise[0] != noise[1]).all()
    assert (noise != build_noise(ROWS, epoch=1)).all()


def test_custom_transform_of_pixels_leaves_targets_unchanged():
    expected, actual = build_batch(ROWS), build_batch(ROWS, transform=f"{__name__}:add_noise")
    torch.testing.assert_close(actual.targets, expected.targets, rtol=0, atol=0)


def test_custom_transform_may_add_boxes_and_regions_beyond_capacity():
    targets = build_batch(
        ROWS, transform=f"{__name__}:duplicate_as_crowd", box_counts=(1, 4), **NO_AUGMENTATION
    ).targets
    assert targets.valid.tolist() == [[True] * 5 + [False] * 3] * 3
    assert targets.ignore_regions.tolist() == [[[20, 10, 80, 50]]] * 3
    assert targets.extremes[0, 0].tolist() == [[50, 10], [20, 30], [50, 50], [80, 30]]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image, *_: image, "it must return three tensors"),
        (lambda image, boxes, labels, _: (image / 255, boxes, labels), "and is (3, 96, 192) torch.float32"),
        (lambda image, boxes, labels, _: (image.permute(1, 2, 0), boxes, labels), "and is (96, 192, 3) torch.uint8"),
        (lambda image, boxes, labels, _: (image, boxes[:0], labels), "they are (0, 4) and (1,)"),
        (lambda image, boxes, labels, _: (image, boxes.flip(1), labels), "and is [50.0, 80.0, 10.0, 20.0]"),
        (lambda image, boxes, labels, _: (image, boxes, labels + 3), "from -1 to 3, and are [4]"),
    ],
)
def test_custom_transform_invalid_result_names_image_and_cause(function, cause, monkeypatch):
    monkeypatch.setitem(globals(), "transform", function)
    with pytest.raises(DataError, match=rf"transform on the image 0\.png: .*{re.escape(cause)}"):
        build_batch(ROWS, transform=f"{__name__}:transform")


def test_custom_transform_exception_names_image():
    with pytest.raises(KeyError, match=r"raise_error, on the image 0\.png"):
        build_batch(ROWS, transform=f"{__name__}:raise_error")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent_module:blur", "No module named 'absent_module'"),
        (f"{__name__}:absent", "has no attribute 'absent'"),
        (f"{__name__}:NOT_A_FUNCTION", "not a function"),
    ],
)
def test_custom_transform_unknown_name_is_rejected(name, message):
    with pytest.raises(DataError, match=message):
        build_batch(ROWS, transform=name)


@pytest.mark.parametrize("name", ["blur", "mine.py:blur", "my/file:blur", ":blur"])
def test_augment_config_rejects_malformed_transform_name(name):
    with pytest.raises(ValueError, match="must be module:function"):
        AugmentConfig(transform=name)


def test_example_transform_keeps_boxes_on_pixels():
    rows = [build_row(index, [(60, 30, 120, 70)], (96, 192)) for index in range(24)]
    batch = build_batch(rows, transform="examples.photo_transform:transform", **NO_AUGMENTATION)
    boxes = batch.targets.boxes[:, 0]
    assert 2 <= (boxes != torch.tensor([60, 30, 120, 70])).any(dim=1).sum() <= 15
    torch.testing.assert_close(torch.stack(list(map(measure_red_box, batch.images))), boxes, rtol=0, atol=2)
