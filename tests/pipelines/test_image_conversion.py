"""Deep, multi-band and multi-frame images, and the less common file formats."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from detlab_pipelines.image_formats import IMAGE_SUFFIXES, SUFFIXES_BY_FORMAT
from detlab_pipelines.images import (
    ImageError,
    count_frames,
    decode_upright_rgb,
    read_header,
    scan_image,
    standardize_frame,
    standardize_image,
)
from tests.pipelines.datasets import encode_image, generate_image, write_file

RNG = np.random.default_rng(0)
RGB = np.array(generate_image(RNG, 48, 64))
RGB[0, 0], RGB[0, 1] = 0, 255  # every channel spans the full range, so stretching restores it exactly
GRAY, DEPTH = RGB[..., 0], np.tile(np.arange(64, dtype=np.uint8) * 3 + 5, (48, 1))
RGB10 = RGB.astype(np.uint16) * 4
EXTRA_CHANNEL_LOSS = ("has data other than opacity in channel 4, dropped",)


def encode_tiff(*pages, **options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        for page in pages:
            writer.write(page, metadata=None, **options)
    return buffer.getvalue()


def encode_png(*channels):
    return bytes(imagecodecs.png_encode(np.dstack(channels)))


def assert_converts_to(content, expected, losses=(), tolerance=1):
    stored = standardize_frame(content)
    pixels = np.asarray(Image.open(io.BytesIO(stored.content)).convert("RGB"), int)
    assert (stored.height, stored.width) == expected.shape[:2] == scan_image(content).size
    assert np.abs(pixels - np.atleast_3d(expected)).max() <= tolerance
    assert stored.losses == scan_image(content).losses == losses
    assert np.array_equal(decode_upright_rgb(content), pixels)


DEEP_COLOR_FILES = {
    "10-bit png": encode_png(RGB10),
    "16-bit png": encode_png(RGB.astype(np.uint16) * 257),
    "10-bit png with opaque alpha": encode_png(RGB10, np.full((48, 64), 65535, np.uint16)),
    "10-bit tiff": encode_tiff(RGB10, photometric="rgb", compression="lzw"),
    "10-bit planar tiff": encode_tiff(np.moveaxis(RGB10, 2, 0), photometric="rgb", planarconfig="separate"),
    "10-bit jpeg 2000": bytes(imagecodecs.jpeg2k_encode(RGB10, level=0, bitspersample=16)),
    "10-bit ppm": b"P6 64 48 65535\n" + RGB10.astype(">u2").tobytes(),
    "lerc tiff": encode_tiff(RGB, compression="lerc"),
    "float tiff": encode_tiff(RGB.astype(np.float32) / 255, photometric="rgb"),
    "float64 tiff in other units": encode_tiff(RGB * 3.5 - 40, photometric="rgb"),
    "three bands": encode_tiff(RGB10, photometric="minisblack", planarconfig="contig"),
}


@pytest.mark.parametrize("case", DEEP_COLOR_FILES)
def test_standardize_frame_deep_color_keeps_contrast(case, tmp_path):
    assert_converts_to(DEEP_COLOR_FILES[case], RGB)
    assert read_header(write_file(tmp_path / "image", DEEP_COLOR_FILES[case])) == ((48, 64), 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int16, np.uint32, np.int64])
def test_standardize_frame_gray_tiff_of_any_type_keeps_contrast(dtype):
    assert_converts_to(encode_tiff(GRAY.astype(dtype) * 4 + 7), GRAY)


@pytest.mark.parametrize(
    ("dtype", "fill_value"),
    [(np.float32, np.nan), (np.float32, -9999), (np.float32, -3.4e38), (np.float64, -1.7e308), (np.uint16, 0)],
)
def test_standardize_frame_fill_values_do_not_flatten_measurements(dtype, fill_value):
    samples = GRAY.astype(dtype) + 29_000 * (fill_value != -9999) + 1
    samples[-4:] = fill_value
    expected = (GRAY + 255 / 6) * 6 / 7  # the lowest seventh separates the fill value from the measurements
    expected[-4:] = 0
    assert_converts_to(encode_tiff(samples), expected)


def test_standardize_frame_saturated_pixel_does_not_darken_10_bit_image():
    samples = RGB10.copy()
    samples[-1, -1] = 65535
    pixels = np.asarray(decode_upright_rgb(encode_png(samples)))
    assert np.abs(pixels[:-1] - RGB[:-1] * (6 / 7)).max() < 2
    assert pixels[-1, -1].tolist() == [255] * 3


EXTRA_CHANNEL_FILES = {
    "constant": encode_png(RGB, np.full((48, 64), 5, np.uint8)),
    "zero": encode_png(RGB, np.zeros((48, 64), np.uint8)),
    "depth": encode_png(RGB, DEPTH),
    "sparse depth": encode_png(RGB, DEPTH * (RNG.random((48, 64)) < 0.05)),
    "depth with a saturated sky": encode_png(RGB, np.where(np.arange(48)[:, None] < 28, 255, DEPTH)),
    "16-bit depth": encode_png(RGB10, DEPTH.astype(np.uint16) * 20),
    "infrared tiff": encode_image(Image.fromarray(np.dstack([RGB, DEPTH])), "TIFF"),
}


@pytest.mark.parametrize("case", EXTRA_CHANNEL_FILES)
def test_standardize_frame_fourth_channel_of_data_is_dropped_and_reported(case):
    assert_converts_to(EXTRA_CHANNEL_FILES[case], RGB, EXTRA_CHANNEL_LOSS)


def test_standardize_frame_cutout_with_soft_edge_is_composited():
    alpha = np.tile(np.clip((np.arange(64) - 20) * 64, 0, 255), (48, 1))[..., None]
    assert_converts_to(encode_png(RGB, alpha.astype(np.uint8)), RGB * (alpha / 255) + 255 - alpha)


def test_standardize_frame_drawing_in_alpha_channel_is_composited():
    assert_converts_to(encode_png(np.zeros_like(RGB), DEPTH), 255 - DEPTH)


def test_standardize_frame_rgb_tiff_with_extra_bands_reports_them():
    content = encode_tiff(np.dstack([RGB, DEPTH, DEPTH]), photometric="rgb", planarconfig="contig", extrasamples=[0, 0])
    assert_converts_to(content, RGB, ("has 5 bands, of which those after band 3 are dropped",))


@pytest.mark.parametrize("layout", ["pages", "contig", "separate"])
def test_standardize_frame_four_bands_all_reach_the_image(layout, tmp_path):
    bands = np.stack([DEPTH, *np.moveaxis(RGB, 2, 0)])
    if layout == "pages":
        content = encode_tiff(*bands)
    else:
        samples = np.moveaxis(bands, 0, 2) if layout == "contig" else bands
        content = encode_tiff(samples, photometric="minisblack", planarconfig=layout)
    expected = np.dstack([bands[:2].mean(axis=0), *bands[2:]])
    page_losses = ("has 4 grayscale pages, read as one image's channels",) if layout == "pages" else ()
    assert_converts_to(
        content, expected, (*page_losses, "has 4 bands, averaged into three channels: bands 1 to 2, 3, 4")
    )
    assert scan_image(content).frame_count == count_frames(write_file(tmp_path / "bands", content)) == 1


def test_standardize_frame_gray_pages_are_channels_unless_declared_as_time_series():
    pages = np.moveaxis(RGB, 2, 0)
    assert_converts_to(encode_tiff(*pages), RGB, ("has 3 grayscale pages, read as one image's channels",))
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pages, imagej=True, metadata={"axes": "TYX"})
    frames = [decode_upright_rgb(buffer.getvalue(), index).convert("L") for index in range(3)]
    assert np.array_equal(frames, pages)


def test_standardize_frame_rotated_deep_tiff_is_upright(tmp_path):
    content = encode_tiff(np.rot90(RGB10), photometric="rgb", extratags=[(274, "H", 1, 6, True)])
    assert_converts_to(content, RGB)
    assert read_header(write_file(tmp_path / "image.tif", content)) == ((48, 64), 1)


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF", "WEBP", "AVIF"])
def test_standardize_frame_animation_returns_each_frame(format, tmp_path):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    first, *others = (Image.new("RGB", (32, 16), color) for color in colors)
    content = encode_image(first, format, save_all=True, append_images=others)
    for frame_index, color in enumerate(colors):
        stored = standardize_frame(content, frame_index=frame_index)
        assert stored.frame_count == count_frames(write_file(tmp_path / "clip", content)) == 3
        assert decode_upright_rgb(stored.content).getpixel((8, 8)) == pytest.approx(color, abs=8)


def test_scan_image_previews_are_not_frames():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
    mpo = encode_image(Image.fromarray(RGB), "MPO", save_all=True, append_images=[Image.fromarray(RGB[::4, ::4])])
    assert [scan_image(content).frame_count for content in (buffer.getvalue(), mpo)] == [1, 1]
    assert_converts_to(buffer.getvalue(), RGB)


@pytest.mark.parametrize("format", ["AVIF", "JPEG2000", "DDS", "QOI", "SGI", "PCX", "DIB", "TGA"])
def test_standardize_frame_less_common_format_is_decoded(format):
    options = {"quality": 100, "subsampling": "4:4:4"} if format == "AVIF" else {}
    assert_converts_to(encode_image(Image.fromarray(RGB), format, **options), RGB, tolerance=3)


def test_standardize_frame_rotated_avif_is_upright():
    content = encode_image(Image.fromarray(np.rot90(RGB)), "AVIF", orientation=6, quality=100, subsampling="4:4:4")
    assert_converts_to(content, RGB, tolerance=3)


def test_image_suffixes_include_all_that_pillow_registers_for_the_formats():
    registered = {suffix for suffix, format in Image.registered_extensions().items() if format in SUFFIXES_BY_FORMAT}
    assert registered - set(IMAGE_SUFFIXES) == {".bw", ".rgb", ".rgba", ".icb", ".vda", ".vst"}  # mostly other files


@pytest.mark.parametrize("case", ["10-bit png", "10-bit tiff", "10-bit jpeg 2000", "10-bit ppm", "float tiff"])
def test_standardize_image_truncated_deep_color_raises(case):
    content = DEEP_COLOR_FILES[case]
    for length in (8, 100, len(content) // 2):
        with pytest.raises(ImageError):
            standardize_image(content[:length])


@pytest.mark.parametrize("samples", [RGB, RGB10], ids=["8-bit", "10-bit"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 20}, {"tile": (32, 48)}], ids=["strips", "tiles"])
@pytest.mark.parametrize("compression", ["lzw", "zlib", "packbits", "zstd"])
def test_standardize_image_tiff_segment_that_decodes_short_raises(compression, layout, samples):
    buffer = io.BytesIO(content := encode_tiff(samples, photometric="rgb", compression=compression, **layout))
    assert_converts_to(content, RGB)
    with tifffile.TiffFile(buffer) as tiff:
        page = tiff.pages[0]
        segment = tifffile.TIFF.COMPRESSORS[page.compression](bytes(range(120)))
        byte_counts = page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"]
        byte_counts.overwrite((len(segment), *page.databytecounts[1:]))
        buffer.seek(page.dataoffsets[0])
        buffer.write(segment)
    with pytest.raises(ImageError, match="is damaged"):
        standardize_image(buffer.getvalue())


def test_standardize_frame_tiff_with_packed_12_bit_samples_is_decoded():
    assert_converts_to(encode_tiff(RGB10[:, :63], photometric="rgb", bitspersample=12, rowsperstrip=20), RGB[:, :63])
