import io
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from detlab_pipelines.batching.large_images import decode_for_scales
from tests.pipelines.batching.batches import CPU, build_batch, build_row, measure_red_box
from tests.pipelines.datasets import encode_image


@pytest.mark.parametrize(
    ("size", "stored_size", "image_format", "scale", "expected"),
    [
        ((1600, 2000), (1600, 2000), "JPEG", 0.05, (200, 250)),
        ((1600, 2000), (1600, 2000), "JPEG", 0.02, (64, 80)),
        ((1600, 2000), (1600, 2000), "PNG", 0.05, (160, 200)),
        ((1600, 2000), (1600, 2000), "JPEG", 0.3, (1600, 2000)),
        ((1600, 2000), (80, 100), "JPEG", 0.05, (80, 100)),
        ((800, 1000), (800, 1000), "JPEG", 0.05, (800, 1000)),
    ],
)
def test_decode_for_scales_reduces_only_large_images(size, stored_size, image_format, scale, expected):
    large, small = (Image.new("L", shape[::-1], level) for shape, level in ((stored_size, 200), ((6, 8), 50)))
    encoded, sizes = [encode_image(large, image_format), encode_image(small)], np.array([size, (6, 8)])
    images = decode_for_scales(encoded, sizes, np.full((2, 2), scale), CPU, warnings.warn)
    assert [image.shape for image in images] == [(3, *expected), (3, 6, 8)]
    assert [image.unique().tolist() for image in images] == [[200], [50]]


@pytest.mark.parametrize("size", [(1600, 2400), (1603, 2401)])
def test_train_batcher_reduced_jpeg_aligns_boxes_with_pixels(size):
    row = build_row(0, [(1203, 805, 2001, 1400)], size)
    row["image"] = encode_image(Image.open(io.BytesIO(row["image"])), "JPEG", quality=95, subsampling=0)
    batch = build_batch([row], color=0, scale=(0.7, 0.7))
    torch.testing.assert_close(measure_red_box(batch.images[0]), batch.targets.boxes[0, 0], rtol=0, atol=0.5)
