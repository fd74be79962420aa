"""Decoding of the samples that Pillow truncates or cannot open: color deeper than 8 bits, and TIFF bands."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from detlab_pipelines.pixels import ConvertedImage, convert_samples, merge_bands

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile
    from tifffile import TiffPage

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # damage is reported with the file's name instead

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_SIZE_MARKER, _JPEG2000_BIT_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_GRAY, _RGB = 1, 2  # TIFF's photometric interpretations
_FIRST_EXTENSION_CODEC = 33000  # JPEG 2000, LERC, WebP, JPEG XL and others, which Pillow's libtiff may lack


class TiffFrame(NamedTuple):
    """One image in a TIFF file: a page, or several pages that are its bands."""

    pages: list[TiffPage]

    @property
    def orientation(self) -> int:
        return int(self.pages[0].tags.valueof(ExifTags.Base.Orientation, 1))

    @property
    def upright_size(self) -> tuple[int, int]:
        height, width = self.pages[0].imagelength, self.pages[0].imagewidth
        return (width, height) if 5 <= self.orientation <= 8 else (height, width)

    @property
    def sample_count(self) -> int:
        return sum(page.size for page in self.pages)

    @property
    def is_readable_by_pillow(self) -> bool:
        """Whether Pillow keeps all samples, or else is the one that converts the color space."""
        page = self.pages[0]
        if page.photometric not in (_GRAY, _RGB) or page.bitspersample < 8:
            return True
        if len(self.pages) > 1 or page.bitspersample > 8 or page.compression >= _FIRST_EXTENSION_CODEC:
            return False
        return page.samplesperpixel <= (3 + _has_alpha(page) if page.photometric == _RGB else 1)

    def decode(self) -> ConvertedImage:
        """Return the pixels, before `orientation` is applied."""
        page = self.pages[0]
        bands = [band for page in self.pages for band in _decode_bands(page)]
        if page.photometric == _GRAY and len(bands) > 1 + _has_alpha(page):
            merged = merge_bands(bands)
            if len(self.pages) == 1:
                return merged
            loss = f"has {len(self.pages):,} grayscale pages, read as one image's channels"
            return merged._replace(losses=(loss, *merged.losses))
        kept_count = (3 if page.photometric == _RGB else 1) + _has_alpha(page)
        converted = convert_samples(np.dstack(bands[:kept_count]))
        if len(bands) <= kept_count:
            return converted
        loss = f"has {len(bands):,} bands, of which those after band {kept_count} are dropped"
        return converted._replace(losses=(*converted.losses, loss))


@contextmanager
def open_tiff_frames(file: bytes | Path) -> Iterator[list[TiffFrame]]:
    """Yield the frames of a TIFF file, without its thumbnails, pyramid levels and masks.

    Grayscale pages of one size are the bands of one frame, as in Ultralytics' multispectral datasets, unless the
    metadata declares a time series.
    """
    from tifffile import TiffFile  # slow to import

    with TiffFile(BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        all_pages = [page.aspage() for page in tiff.pages]
        if not all_pages:
            raise ValueError("the file has no page")
        pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or [all_pages[0]]
        size = pages[0].imagelength, pages[0].imagewidth
        are_bands = all(page.photometric == _GRAY and page.bitspersample >= 8 and page.shape == size for page in pages)
        is_time_series = len(pages) > 1 and "T" in tiff.series[0].axes
        yield [TiffFrame(pages)] if are_bands and not is_time_series else [TiffFrame([page]) for page in pages]


def decode_deep_color(image: Image.Image, content: bytes) -> ConvertedImage | None:
    """Decode the file `content`, opened as `image`, if it has several channels of over 8 bits. Pillow keeps only 8."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return None
    if image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16:
        return convert_samples(imagecodecs.png_decode(content))
    if image.format == "JPEG2000":
        bit_depth = (content[content.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_BIT_DEPTH_OFFSET] & 0x7F) + 1
        # Pillow scales by the declared depth, which is right unless 16 bits only hold shallower values.
        return convert_samples(imagecodecs.jpeg2k_decode(content)) if bit_depth == 16 else None
    if image.format == "PPM":
        codec, _, offset, arguments = cast("ImageFile", image).tile[0]
        if codec == "ppm" and cast("tuple[str, int]", arguments)[1] == 65535:
            samples = np.frombuffer(content, ">u2", 3 * image.width * image.height, offset)
            return convert_samples(samples.reshape(image.height, image.width, 3))
    return None


def _has_alpha(page: TiffPage) -> bool:
    """Return whether the first sample after the color is declared as alpha. Old RGBA files declare nothing."""
    return bool(page.extrasamples[0]) if page.extrasamples else page.samplesperpixel == 4 and page.photometric == _RGB


def _decode_bands(page: TiffPage) -> list[np.ndarray]:
    if max(np.add(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise ValueError("the file is truncated")
    _check_segment_sizes(page)
    planes = page.asarray(squeeze=False, maxworkers=1)  # (planes, depth, height, width, interleaved samples)
    return [band for volume in planes for plane in volume for band in np.moveaxis(plane, 2, 0)]


def _check_segment_sizes(page: TiffPage) -> None:
    """Raise `ValueError` if a strip or tile decompresses to too few bytes, which tifffile would pad with zeros."""
    from tifffile import TIFF

    if page.compression in TIFF.IMAGE_COMPRESSIONS:  # these codecs return whole images
        return
    decompress = TIFF.DECOMPRESSORS[page.compression]
    for index, (offset, byte_count) in enumerate(zip(page.dataoffsets, page.databytecounts, strict=True)):
        if not (offset and byte_count):  # a sparse file omits its empty segments
            continue
        _, (_, _, top, left, _), (depth, height, width, sample_count) = page.decode(None, index)
        row_count = depth * min(height, page.imagelength - top)
        # A tile at the right edge may be stored with its padding or without.
        padded_size, clipped_size = (
            row_count * math.ceil(column_count * sample_count * page.bitspersample / 8)
            for column_count in (width, min(width, page.imagewidth - left))
        )
        page.parent.filehandle.seek(offset)
        stored = page.parent.filehandle.read(byte_count)
        content = imagecodecs.bitorder_decode(stored) if page.fillorder == 2 else stored
        max_size = depth * height * width * sample_count * math.ceil(page.bitspersample / 8)
        size = memoryview(decompress(content, out=max_size)).nbytes
        if size < padded_size and size != clipped_size:
            raise ValueError(f"strip or tile {index} has {size:,} bytes instead of {padded_size:,}")
