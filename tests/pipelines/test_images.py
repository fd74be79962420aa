import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from detlab_pipelines.drawing import draw_boxes, get_label_color
from detlab_pipelines.images import ImageError, decode_upright_rgb, standardize_image
from tests.pipelines.datasets import encode_image, generate_image

IMAGE = generate_image(np.random.default_rng(0), 48, 64)
GRAY = IMAGE.convert("L")
HIGH_QUALITY = {"quality": 98, "subsampling": 0}


def build_half_transparent():
    rgba = IMAGE.convert("RGBA")
    rgba.paste((9, 9, 9, 0), (0, 0, 32, 48))
    expected = IMAGE.copy()
    expected.paste("white", (0, 0, 32, 48))
    return encode_image(rgba, "PNG"), expected


def encode_uint16(scale, offset=0, format="PNG"):
    return encode_image(Image.fromarray(np.asarray(ImageOps.autocontrast(GRAY), np.uint16) * scale + offset), format)


CASES = {
    "gray": (encode_image(GRAY, **HIGH_QUALITY), GRAY),
    "cmyk": (encode_image(IMAGE.convert("CMYK"), **HIGH_QUALITY), IMAGE),
    "jpeg coded as rgb": (encode_image(IMAGE, keep_rgb=True, **HIGH_QUALITY), IMAGE),
    "progressive": (encode_image(IMAGE, progressive=True, **HIGH_QUALITY), IMAGE),
    "jpeg with stray bytes": (encode_image(IMAGE, **HIGH_QUALITY)[:-2] + bytes(range(1, 30)) + b"\xff\xd9", IMAGE),
    "png": (encode_image(IMAGE, "PNG"), IMAGE),
    "rgba": build_half_transparent(),
    "palette": (encode_image(IMAGE.quantize(), "PNG"), IMAGE.quantize()),
    "1-bit": (encode_image(GRAY.convert("1"), "PNG"), GRAY.convert("1")),
    "16-bit": (encode_uint16(257), ImageOps.autocontrast(GRAY)),
    "12-bit": (encode_uint16(16), ImageOps.autocontrast(GRAY)),
    "thermal": (encode_uint16(4, 29_000, "TIFF"), ImageOps.autocontrast(GRAY)),
    "float": (encode_image(Image.fromarray(np.asarray(GRAY, np.float32) / 255), "TIFF"), GRAY),
    "bmp": (encode_image(IMAGE, "BMP"), IMAGE),
    "webp": (encode_image(IMAGE, "WEBP", lossless=True), IMAGE),
    **{
        f"rotated {format}": (encode_image(IMAGE.rotate(90, expand=True), format, orientation=6, **options), IMAGE)
        for format, options in {"JPEG": HIGH_QUALITY, "PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}.items()
    },
}


def decode_for_training(stored):
    import torch

    from detlab_pipelines.batching.decoding import decode_images

    return decode_images([stored], torch.device("cpu"))[0].permute(1, 2, 0).numpy()


def compute_mean_error(pixels, expected):
    return np.abs(np.asarray(pixels, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("case", CASES)
def test_standardize_image_any_mode_decodes_to_expected_pixels(case):
    content, expected = CASES[case]
    stored, height, width = standardize_image(content)
    pixels = decode_for_training(stored)
    assert (height, width, pixels.dtype) == (48, 64, np.uint8)
    assert compute_mean_error(pixels, expected) < 2
    assert compute_mean_error(decode_upright_rgb(content), expected) < 2
    assert standardize_image(stored)[0] is stored


@pytest.mark.parametrize("orientation", range(10))
def test_decode_upright_rgb_any_orientation_matches_pillow(orientation):
    content = encode_image(IMAGE, orientation=orientation)
    assert (
        compute_mean_error(decode_upright_rgb(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))) == 0
    )


@pytest.mark.parametrize("case", ["gray", "progressive", "png"])
def test_standardize_image_standard_file_is_unchanged(case):
    assert standardize_image(CASES[case][0], max_side=64)[0] == CASES[case][0]


@pytest.mark.parametrize("case", ["png", "rotated JPEG"])
def test_standardize_image_max_side_downscales_and_returns_original_size(case):
    stored, height, width = standardize_image(CASES[case][0], max_side=16)
    assert (height, width) == (48, 64)
    assert compute_mean_error(decode_upright_rgb(stored), IMAGE.resize((16, 12), Image.Resampling.LANCZOS)) < 5


@pytest.mark.parametrize("case", ["gray", "progressive", "png", "bmp"])
def test_standardize_image_truncated_file_raises(case):
    content = CASES[case][0]
    for length in (0, 10, 200, len(content) // 2, len(content) - 20):
        with pytest.raises(ImageError):
            standardize_image(content[:length])


@pytest.mark.parametrize("ending", [bytes(5000), b"\xff\xd9"], ids=["zeros", "end marker"])
def test_standardize_image_truncated_and_padded_jpeg_raises(ending):
    content = encode_image(IMAGE, **HIGH_QUALITY)
    with pytest.raises(ImageError, match="remature end"):
        standardize_image(content[: len(content) // 2] + ending)


@pytest.mark.parametrize("case", ["gray", "progressive", "png", "rotated JPEG", "rotated TIFF", "webp"])
def test_standardize_image_corrupt_file_raises_or_decodes(case):
    rng = np.random.default_rng(0)
    for _ in range(150):
        content = np.frombuffer(CASES[case][0], np.uint8).copy()
        content[rng.integers(len(content), size=2)] = rng.choice([0, 0xFF, 0xD9, rng.integers(256)], 2)
        try:
            stored, height, width = standardize_image(content.tobytes())
        except ImageError:
            continue
        assert decode_for_training(stored).shape == (height, width, 3)


def test_draw_boxes_outlines_a_copy():
    blank = Image.new("RGB", (100, 80))
    drawn = draw_boxes(blank, [[20, 40, 60, 70], [90, 70, 300, 300]], [3, 4], ["cat 0.9", ""])
    assert [drawn.getpixel(point) for point in ((20, 55), (60, 70), (40, 55))] == [get_label_color(3)] * 2 + [(0, 0, 0)]
    assert blank.getbbox() is None


@pytest.mark.parametrize(("min_side", "expected_size"), [(None, (800, 400)), (100, (200, 100)), (101, (400, 200))])
def test_decode_upright_rgb_with_min_side_reduces_a_jpeg(min_side, expected_size):
    Image.new("RGB", (800, 400), "red").save(content := io.BytesIO(), "JPEG")
    image = decode_upright_rgb(content.getvalue(), min_side=min_side)
    assert image.size == expected_size
    assert image.getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=2)
