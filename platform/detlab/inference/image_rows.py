"""Conversion of image files, their frames and in-memory images to rows for the eval batcher."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from detlab_pipelines.errors import DataError, FileError
from detlab_pipelines.findings import escape_unprintable
from detlab_pipelines.formats.files import read_bytes
from detlab_pipelines.image_samples import TIFF_SIGNATURES
from detlab_pipelines.images import (
    ImageError,
    StandardImage,
    describe_unused_frames,
    load_upright,
    open_image,
    standardize_frame,
)
from detlab_pipelines.limits import MAX_IMAGE_BYTES
from detlab_pipelines.stream.sampler import EVAL_WINDOW_IMAGES

NUM_READER_THREADS = 8  # reading files and validating JPEGs release the GIL
ROW_SCHEMA = pa.schema(
    {
        "index": pa.int64(),
        "image": pa.large_binary(),
        "height": pa.int32(),
        "width": pa.int32(),
        "error": pa.string(),
        "loss": pa.string(),  # what the conversion dropped or merged
    }
)

AnyImage = str | Path | bytes | Image.Image | np.ndarray
_Row = dict[str, object]


def iter_window_readers(images: Iterable[AnyImage]) -> Iterator[Callable[[], pa.Table]]:
    """Yield a function per window of `images` that reads its rows, because all images may not fit in memory."""
    for window_index, window in enumerate(batched(images, EVAL_WINDOW_IMAGES, strict=False)):
        yield partial(read_image_rows, window, window_index * EVAL_WINDOW_IMAGES)


def read_image_rows(
    images: Sequence[AnyImage], first_index: int = 0, frames: Sequence[int | None] | None = None
) -> pa.Table:
    """Return one `ROW_SCHEMA` row per image. The row of an unreadable image has only `index` and `error`.

    `frames` has the frame index of each image that is one frame of a file, and None for the others.
    """
    tasks: list[Callable[[], list[_Row]]] = []
    frames_by_file: dict[str, dict[int, int]] = {}
    for index, (image, frame) in enumerate(zip(images, frames or [None] * len(images), strict=True), first_index):
        if frame is None:
            tasks.append(partial(_read_single_image, image, index))
        else:
            frames_by_file.setdefault(str(image), {})[index] = frame
    tasks += [partial(_read_frames, path, frame_by_index) for path, frame_by_index in frames_by_file.items()]
    with ThreadPoolExecutor(NUM_READER_THREADS, "reader") as executor:
        rows = list(chain.from_iterable(executor.map(lambda task: task(), tasks)))
    return pa.Table.from_pylist(sorted(rows, key=itemgetter("index")), ROW_SCHEMA)


def filter_readable(rows: pa.Table) -> pa.Table:
    return rows if rows["error"].null_count == len(rows) else rows.filter(pc.is_null(rows["error"]))


def list_read_errors(rows: pa.Table) -> list[str]:
    return rows["error"].drop_null().to_pylist()


def list_conversion_losses(rows: pa.Table) -> list[str]:
    return rows["loss"].drop_null().to_pylist()


def _read_single_image(image: AnyImage, index: int) -> list[_Row]:
    name = os.fspath(image) if isinstance(image, str | Path) else f"Image {index}"
    try:
        standard = standardize_frame(_encode_image(image))
    except DataError as error:
        return [_build_error_row(index, name, error)]
    losses = (*standard.losses, *describe_unused_frames(standard.frame_count))
    return [_build_row(index, name, standard._replace(losses=losses))]


def _read_frames(path: str, frame_by_index: dict[int, int]) -> list[_Row]:
    """Read ascending frames of one file. An animation stays open, since each frame depends on the previous ones."""
    names = {index: f"{path} (frame {frame})" for index, frame in frame_by_index.items()}
    rows = []
    try:
        content = read_bytes(path, MAX_IMAGE_BYTES)
        if content.startswith(TIFF_SIGNATURES):
            for index, frame in frame_by_index.items():
                try:
                    rows.append(_build_row(index, names[index], standardize_frame(content, frame_index=frame)))
                except DataError as error:
                    rows.append(_build_error_row(index, names[index], error))
            return rows
        with open_image(content) as animation:
            for index, frame in frame_by_index.items():
                animation.seek(frame)
                rows.append(_build_row(index, names[index], standardize_frame(_encode_image(animation))))
    except DataError as error:
        rows += [_build_error_row(index, names[index], error) for index in list(names)[len(rows) :]]
    return rows


def _build_row(index: int, name: str, image: StandardImage) -> _Row:
    loss = escape_unprintable(f"{name} {' and '.join(image.losses)}") if image.losses else None
    return {"index": index, "image": image.content, "height": image.height, "width": image.width, "loss": loss}


def _build_error_row(index: int, name: str, error: DataError) -> _Row:
    cause = error.cause if isinstance(error, FileError) else error
    return {"index": index, "error": escape_unprintable(f"{name} {cause}")}


def _encode_image(image: AnyImage) -> bytes:
    """Return `image` as the bytes of an image file."""
    if isinstance(image, str | Path):
        return read_bytes(str(Path(image).expanduser()), MAX_IMAGE_BYTES)
    if isinstance(image, bytes):
        return image
    if not isinstance(image, Image.Image | np.ndarray):
        raise ImageError(f"has type {type(image).__name__}. Expected a path, bytes, a PIL image or a NumPy array.")
    buffer = io.BytesIO()
    try:
        upright_image = load_upright(_convert_array_to_image(image) if isinstance(image, np.ndarray) else image)
        upright_image.save(buffer, "PNG", compress_level=0, icc_profile=None)
    except OSError as error:
        raise ImageError(f"is damaged ({error})") from error
    return buffer.getvalue()


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    if not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise ImageError(f"has shape {array.shape}. Expected (height, width), with 1, 3 or 4 channels last.")
    if pixels.dtype == np.uint8 or (pixels.ndim == 2 and pixels.dtype in (np.uint16, np.float32)):  # as in image files
        return Image.fromarray(pixels)
    if pixels.dtype.kind != "f" or not (pixels.min() >= 0 and pixels.max() <= 1):
        raise ImageError(
            f"has {array.dtype} values from {array.min()} to {array.max()}. Expected uint8, or floats from 0 to 1."
        )
    return Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
