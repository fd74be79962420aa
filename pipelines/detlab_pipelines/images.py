"""Conversion of any image file to upright 8-bit pixels, shared by training and inference."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from detlab_pipelines.errors import DataError
from detlab_pipelines.image_formats import SUFFIXES_BY_FORMAT
from detlab_pipelines.image_samples import PNG_BIT_DEPTH_OFFSET, TIFF_SIGNATURES, decode_deep_color, open_tiff_frames
from detlab_pipelines.limits import MAX_PIXELS
from detlab_pipelines.pixels import ConvertedImage, convert_image

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's default limit rejects aerial images

THUMBNAIL_SIDE = 12

_FORMATS = tuple(SUFFIXES_BY_FORMAT)
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # Pillow also counts a PSD's layers and a phone JPEG's previews
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_SIGNATURE = b"\x89PNG"
_PNG_END = b"IEND\xaeB`\x82"
_DATA_LOSS_WARNING = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(DataError):
    """The bytes are not a complete image. The caller adds the file name."""


class ImageTooLargeError(ImageError):
    """The image has more than `MAX_PIXELS` pixels."""


class ImageScan(NamedTuple):
    size: tuple[int, int]  # height and width after applying `orientation`
    orientation: int
    is_standard: bool  # all decoders produce the same pixels from the unmodified file
    thumbnail: bytes  # upright RGB, `THUMBNAIL_SIDE` square
    frame_count: int = 1
    losses: tuple[str, ...] = ()  # as in `ConvertedImage`
    is_recovered: bool = False


class StandardImage(NamedTuple):
    content: bytes  # an upright 8-bit RGB or grayscale JPEG or PNG
    height: int  # of the upright original
    width: int
    frame_count: int  # in the original
    losses: tuple[str, ...]


class _DecodedFrame(NamedTuple):
    converted: ConvertedImage  # upright
    orientation: int  # that was applied to the pixels, and may apply to the boxes
    frame_count: int


def decode_upright_rgb(content: bytes, frame_index: int = 0, min_side: int | None = None) -> Image.Image:
    """Decode `content` to RGB and apply its EXIF orientation. A JPEG may be reduced, down to `min_side`."""
    return _decode_frame(content, frame_index, min_side).converted.image.convert("RGB")


def standardize_image(content: bytes, max_side: int | None = None, frame_index: int = 0) -> tuple[bytes, int, int]:
    """Return the encoded image that a shard stores, and the upright original's height and width."""
    return standardize_frame(content, max_side, frame_index)[:3]


def standardize_frame(content: bytes, max_side: int | None = None, frame_index: int = 0) -> StandardImage:
    """Convert one frame of the image file `content`.

    An image larger than `max_side` is downscaled. Otherwise a standard JPEG or PNG is returned unchanged.
    """
    if content.startswith(_JPEG_SIGNATURE):
        return _standardize_jpeg(content, max_side)
    (image, losses, _), _, frame_count = _decode_frame(content, frame_index)
    size = _fit_size(image.size, max_side)
    if not (size == image.size and frame_index == 0 and _is_standard_png(content)):
        content = _encode_image(image, size, "PNG", compress_level=1)
    return StandardImage(content, image.height, image.width, frame_count, losses)


def scan_image(content: bytes) -> ImageScan:
    """Validate `content` by decoding its first frame in full, and return its properties."""
    if content.startswith(_JPEG_SIGNATURE):
        return _scan_jpeg(content)
    (image, losses, is_recovered), orientation, frame_count = _decode_frame(content, 0)
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).convert("RGB").tobytes()
    size = image.height, image.width
    return ImageScan(size, orientation, _is_standard_png(content), thumbnail, frame_count, losses, is_recovered)


def count_frames(path: Path) -> int:
    """Return the number of frames in the image file `path`, without decoding it. Bands and previews are not frames."""
    with _raise_as_image_error():
        if _is_tiff_file(path):
            with open_tiff_frames(path) as frames:
                return len(frames)
    with open_image(path) as image:
        return _get_frame_count(image)


def describe_unused_frames(frame_count: int) -> tuple[str, ...]:
    """Return the loss, as in `ConvertedImage`, from reading only the first of `frame_count` frames."""
    return (f"has {frame_count:,} frames, of which only the first is used",) if frame_count > 1 else ()


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """Return the upright height and width of the image file `path`, and its orientation, without decoding it."""
    with _raise_as_image_error():
        if _is_tiff_file(path):
            with open_tiff_frames(path) as frames:
                return frames[0].upright_size, 1
    with open_image(path) as image:
        return get_upright_size(image), get_orientation(image)


@contextmanager
def open_image(file: bytes | Path) -> Iterator[Image.Image]:
    """Yield an image with only its header read. Decoding errors inside the block are raised as `ImageError`."""
    with (
        _raise_as_image_error(),
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied, from 1 (identity) to 8."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation on load
        return 1
    # The base method reads only the header; the PNG override would decode the pixels.
    tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return tag if tag in _ORIENTATION_TRANSPOSES else 1


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the height and width after applying the EXIF orientation."""
    return (image.width, image.height) if get_orientation(image) >= 5 else (image.height, image.width)


def load_upright(image: Image.Image) -> Image.Image:
    """Decode `image` to 8-bit RGB or grayscale and apply its EXIF orientation."""
    orientation = get_orientation(image)
    image.load()
    return _apply_orientation(convert_image(image).image, orientation)


@contextmanager
def _raise_as_image_error() -> Iterator[None]:
    try:
        yield
    except ImageError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(f"exceeds the limit of {MAX_PIXELS:,} pixels. Split it into tiles.") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"is not an image in a known format ({', '.join(_FORMATS)})") from error
    except Exception as error:  # the decoders raise arbitrary types for damaged headers
        raise ImageError(f"is damaged ({error})") from error


def _decode_frame(content: bytes, frame_index: int, min_side: int | None = None) -> _DecodedFrame:
    if content.startswith(TIFF_SIGNATURES):
        return _decode_tiff_frame(content, frame_index)
    with open_image(content) as image:
        orientation = get_orientation(image)
        frame_count = _get_frame_count(image)
        if image.format == "PNG":
            Image.open(io.BytesIO(content)).verify()  # decoding skips the checksums, which libpng requires
        if frame_index:
            image.seek(frame_index)
        if min_side:
            image.draft(None, (min_side, min_side))
        if frame_index or not (converted := decode_deep_color(image, content)):
            image.load()
            converted = convert_image(image)
        upright_image = _apply_orientation(converted.image, orientation)
        return _DecodedFrame(converted._replace(image=upright_image), orientation, frame_count)


def _is_tiff_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_SIGNATURES


def _get_frame_count(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format in _ANIMATION_FORMATS else 1


def _decode_tiff_frame(content: bytes, frame_index: int) -> _DecodedFrame:
    with _raise_as_image_error(), open_tiff_frames(content) as frames:
        frame = frames[frame_index]
        if math.prod(frame.upright_size) > MAX_PIXELS or frame.sample_count > 4 * MAX_PIXELS:
            raise Image.DecompressionBombError
        if frame.is_readable_by_pillow:
            with open_image(content) as image:
                image.seek(frame.pages[0].index)
                image.load()
                return _DecodedFrame(convert_image(image), 1, len(frames))
        converted = frame.decode()
        upright_image = _apply_orientation(converted.image, frame.orientation)
        return _DecodedFrame(converted._replace(image=upright_image), 1, len(frames))


def _scan_jpeg(content: bytes) -> ImageScan:
    """Scan a JPEG, which can be validated at a faster scale, down to 1/8."""
    with open_image(content) as image:
        size, orientation = get_upright_size(image), get_orientation(image)
        pixels = _decode_jpeg_strictly(content)
        if pixels is None or image.mode == "CMYK":
            image.load()
            decoded_image, is_standard = convert_image(image).image, False  # decoders may differ on such a JPEG
        else:
            decoded_image = Image.fromarray(pixels)
            # GPU decoders expect color to be encoded as YCbCr.
            is_standard = orientation == 1 and (image.mode == "L" or image.info.get("adobe_transform") != 0)
        scale = math.floor(8 * max(decoded_image.size) / max(size)) / 8
        region = (0, 0, scale * image.width, scale * image.height)  # a downscaled JPEG is padded to whole pixels
        thumbnail = decoded_image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, region)
        return ImageScan(
            size, orientation, is_standard, _apply_orientation(thumbnail, orientation).convert("RGB").tobytes()
        )


def _standardize_jpeg(content: bytes, max_side: int | None) -> StandardImage:
    image_scan = _scan_jpeg(content)
    height, width = image_scan.size
    size = _fit_size((width, height), max_side)
    if size != (width, height) or not image_scan.is_standard:
        with open_image(content) as image:
            scale = max(size) / max(height, width)
            image.draft(None, (max(1, round(2 * scale * image.width)), max(1, round(2 * scale * image.height))))
            content = _encode_image(load_upright(image), size, "JPEG", quality=95, subsampling=0)
    return StandardImage(content, height, width, 1, ())


def _fit_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    scale = min(1, max_side / max(size)) if max_side else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _encode_image(image: Image.Image, size: tuple[int, int], format: str, **options: int) -> bytes:
    resized = image.resize(size, Image.Resampling.LANCZOS)  # a copy, even at the same size
    resized.info.clear()
    buffer = io.BytesIO()
    resized.save(buffer, format, **options)
    return buffer.getvalue()


def _decode_jpeg_strictly(content: bytes) -> np.ndarray | None:
    """Return downscaled pixels, or None for a complete but nonstandard file. Raise `ValueError` on data loss.

    Pillow suppresses libjpeg's warnings, including those for missing pixels.
    """
    try:
        return simplejpeg.decode_jpeg(content, min_height=3 * THUMBNAIL_SIDE, min_width=3 * THUMBNAIL_SIDE, strict=True)
    except ValueError as warning:
        if _DATA_LOSS_WARNING.search(str(warning)):
            raise
        return None


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_ORIENTATION_TRANSPOSES[orientation]) if orientation in _ORIENTATION_TRANSPOSES else image


def _is_standard_png(content: bytes) -> bool:
    if not (content.startswith(_PNG_SIGNATURE) and content.endswith(_PNG_END) and content[PNG_BIT_DEPTH_OFFSET] == 8):
        return False
    with open_image(content) as image:
        return image.mode in ("RGB", "L") and not image.has_transparency_data and get_orientation(image) == 1
