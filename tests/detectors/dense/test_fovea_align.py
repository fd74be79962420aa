import math
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from detlab_detectors.dense.fovea_align import FeatureAlignment
from tests.detectors.cases import build_small_detector, get_recipe_settings, make_noise, make_random_targets

WIDTH = 8


def make_alignment():
    torch.manual_seed(0)
    return FeatureAlignment(WIDTH), torch.randn(1, WIDTH, 4, 5)


@torch.no_grad()
def test_alignment_zero_offsets_equal_plain_convolution():
    alignment, features = make_alignment()
    alignment.offsets.weight.zero_()
    expected = F.conv2d(features, alignment.conv.weight, padding=1).relu()
    torch.testing.assert_close(alignment(features, torch.randn(1, 4, 4, 5)), expected)


@torch.no_grad()
def test_alignment_unit_x_offsets_equal_convolution_of_shifted_map():
    alignment, features = make_alignment()
    alignment.offsets.weight.zero_()[1::2, 0] = 1  # dx is the left distance, exp(0)
    expected = F.conv2d(features.roll(-1, dims=-1), alignment.conv.weight, padding=1).relu()
    torch.testing.assert_close(alignment(features, torch.zeros(1, 4, 4, 5))[..., 1:-2], expected[..., 1:-2])


def sample_bilinearly(rows, y, x):
    return sum(
        rows[row][column] * (1 - abs(y - row)) * (1 - abs(x - column))
        for row, column in product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1))
        if 0 <= row < len(rows) and 0 <= column < len(rows[0])
    )


@torch.no_grad()
def test_alignment_matches_reference_loop():
    alignment, features = make_alignment()
    log_distances = 2 * torch.randn(1, 4, 4, 5)
    assert log_distances.max() > math.log(16) > -math.log(16) > log_distances.min()
    maps, expected = features[0].tolist(), torch.zeros(WIDTH, 4, 5)
    for row, column in product(range(4), range(5)):
        distances = log_distances[0, :, row, column].exp().clamp(1 / 16, 16)
        offsets = (alignment.offsets.weight.flatten(1) @ distances).view(4, 3, 3, 2).tolist()
        for channel, tap_y, tap_x in product(range(WIDTH), range(3), range(3)):
            dy, dx = offsets[channel // (WIDTH // 4)][tap_y][tap_x]
            sample = sample_bilinearly(maps[channel], row + tap_y - 1 + dy, column + tap_x - 1 + dx)
            expected[:, row, column] += sample * alignment.conv.weight[:, channel, tap_y, tap_x]
    torch.testing.assert_close(alignment(features, log_distances)[0], expected.relu())


def test_align_recipe_head_has_expected_layer_sizes():
    with torch.device("meta"):
        detector = build_small_detector(
            "foveabox", num_classes=80, **get_recipe_settings("foveabox", "align", width=256)
        )
    counts = {name: sum(map(torch.numel, layer.parameters())) for name, layer in detector.aligned.named_children()}
    del counts["pyramid"]
    assert counts == {  # a normalized convolution has a bias, a gain and a shift per channel
        "box_tower": 4 * (256 * 9 + 3) * 256,
        "boxes": (256 * 9 + 1) * 4,
        "alignment": 4 * 72 + 256 * 9 * 256,
        "class_tower": (256 * 9 + 3) * 1024 + (1024 + 3) * 1024,
        "classes": (1024 * 9 + 1) * 80,
    }


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_class_loss_trains_box_output_through_offsets(dtype):
    detector = build_small_detector("foveabox", align=True, tower_depth=1)
    targets = make_random_targets([3], canvas=(64, 64))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = detector.losses(detector(torch.rand(1, 3, 64, 64)), targets, make_noise(targets))
    (gradient,) = torch.autograd.grad(terms["class"].total, detector.aligned.boxes.bias)
    assert gradient.isfinite().all()
    assert (gradient != 0).all()
