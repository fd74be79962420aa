"""Parallel scanning of image files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import xxhash

from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import FileTooLargeError, read_bytes
from detlab_pipelines.images import (
    ImageError,
    ImageTooLargeError,
    describe_unused_frames,
    read_header,
    scan_image,
)
from detlab_pipelines.limits import MAX_IMAGE_BYTES
from detlab_pipelines.progress import ProgressCallback
from detlab_pipelines.threads import open_thread_pool

_FILES_PER_TASK = 32


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """The properties of an image file. Fields with defaults are set only when the pixels are decoded."""

    path: str
    size: tuple[int, int]  # height and width, upright
    orientation: int
    is_standard: bool = False
    thumbnail: bytes = b""
    file_size: int = 0  # bytes
    digest: str = ""
    losses: tuple[str, ...] = ()  # what its conversion drops or merges
    is_recovered: bool = False  # as in `ConvertedImage`

    @property
    def stored_size(self) -> tuple[int, int]:
        """The height and width before `orientation` is applied."""
        return self.size[::-1] if self.orientation >= 5 else self.size


def hash_content(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def scan_images(
    paths: Sequence[str], decode: bool, on_progress: ProgressCallback | None = None
) -> dict[str, ImageInfo | FileError]:
    """Return each path's `ImageInfo` or error. With `decode=False`, read only the headers."""
    chunks = batched(paths, _FILES_PER_TASK, strict=False)
    results: dict[str, ImageInfo | FileError] = {}
    with open_thread_pool() as pool:
        # Header parsing holds the GIL, so threads would only slow it down.
        chunk_results = (
            pool.map(partial(_scan_files, _read_decoded_info), chunks)
            if decode
            else [_scan_files(_read_header_info, paths)]
        )
        for chunk_result in chunk_results:
            results |= chunk_result
            if on_progress:
                on_progress(len(results), len(paths))
    return results


def _scan_files(read_info: Callable[[str], ImageInfo], paths: Sequence[str]) -> dict[str, ImageInfo | FileError]:
    results: dict[str, ImageInfo | FileError] = {}
    for path in paths:
        try:
            results[path] = read_info(path)
        except ImageTooLargeError as error:
            raise FileTooLargeError(path, str(error)) from error
        except FileTooLargeError:
            raise
        except (ImageError, FileError) as error:
            # Create a new error, because the caught one's traceback references the image.
            results[path] = FileError(path, error.cause if isinstance(error, FileError) else str(error))
    return results


def _read_header_info(path: str) -> ImageInfo:
    return ImageInfo(path, *read_header(Path(path)))


def _read_decoded_info(path: str) -> ImageInfo:
    content = read_bytes(path, MAX_IMAGE_BYTES)
    image_scan = scan_image(content)
    return ImageInfo(
        path,
        image_scan.size,
        image_scan.orientation,
        image_scan.is_standard,
        image_scan.thumbnail,
        len(content),
        hash_content(content),
        (*image_scan.losses, *describe_unused_frames(image_scan.frame_count)),
        image_scan.is_recovered,
    )
