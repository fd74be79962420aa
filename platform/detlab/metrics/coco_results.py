"""COCO results files, which are JSON lists of detections, and the image index that `predict` writes next to them."""

import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import msgspec

from detlab.metrics.geometry import xyxy_to_xywh
from detlab.metrics.predictions import Predictions
from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import decode_text, read_bytes
from detlab_pipelines.ground_truth import Category, SourceId
from detlab_pipelines.limits import MAX_JSON_BYTES

RESULTS_FILE = "predictions.json"
INDEX_FILE = "images.json"

ResultId = int | float | str


class CocoResult(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: ResultId
    category_id: ResultId
    bbox: tuple[float, float, float, float]  # x, y, width, height
    score: float
    category_name: str | None = None
    file_name: str | None = None


class IndexedImage(msgspec.Struct, gc=False, omit_defaults=True):
    id: SourceId
    file_name: str
    height: int
    width: int
    frame: int | None = None  # 0-based, in a file with several frames


class ImageIndex(msgspec.Struct, kw_only=True):
    """A COCO file without annotations."""

    images: list[IndexedImage]
    categories: list[dict[str, SourceId]]
    annotations: list[None] = []
    unreadable: list[str]  # one message per skipped input
    unreadable_files: list[str] = []  # the images among them
    converted: list[str] = []  # one message per image whose channels were dropped or merged
    ignored: list[str] = []  # paths of annotation files and hidden files


def assign_integer_ids(categories: Sequence[Category]) -> list[int]:
    """Return the integer id of each category, as COCO requires. Those without one are numbered after the others."""
    ids: list[int | None] = [category.id if isinstance(category.id, int) else None for category in categories]
    used_ids = set(ids)
    for index, category in enumerate(categories):
        text = category.id
        if isinstance(text, str) and text.isdecimal() and len(text) < 16 and int(text) not in used_ids:
            ids[index] = int(text)
            used_ids.add(int(text))
    unused_ids = count(1 + max((id for id in ids if id is not None), default=0))
    return [next(unused_ids) if id is None else id for id in ids]


def encode_results(
    predictions: Predictions,
    image_ids: Sequence[SourceId],
    categories: Sequence[Category],
    files: Sequence[str] | None = None,
) -> bytes:
    """Return the finite `predictions` as JSON. Numbers are not rounded, so the file gives the same metrics."""
    finite, category_ids = predictions.take(predictions.is_finite()), assign_integer_ids(categories)
    image_indices, labels = finite.image_index.tolist(), finite.labels.tolist()
    results = map(
        CocoResult,
        [image_ids[index] for index in image_indices],
        [category_ids[label] for label in labels],
        zip(*xyxy_to_xywh(finite.boxes).T.tolist(), strict=True),
        finite.scores.tolist(),
        [categories[label].name for label in labels],
        [files[index] if files else None for index in image_indices],
        strict=True,
    )
    return msgspec.json.encode(list(results))


def parse_results(path: Path) -> list[CocoResult]:
    text = decode_text(read_bytes(str(path), MAX_JSON_BYTES), str(path))
    try:
        if "NaN" in text or "Infinity" in text:  # invalid JSON that Python writes; parsed to report the entry
            return msgspec.convert(json.loads(text), list[CocoResult], strict=False)
        return msgspec.json.decode(text, type=list[CocoResult], strict=False)
    except msgspec.ValidationError as error:
        expected = "a list of objects with image_id, category_id, bbox and score"
        raise FileError(path, f"is not a COCO results file, which is {expected}. {error}") from error
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"is not valid JSON ({error})") from error


def read_image_index(results_path: Path) -> ImageIndex | None:
    """Return the image index if `results_path` is in an output directory of `predict`."""
    if results_path.name != RESULTS_FILE:
        return None
    try:
        return msgspec.json.decode(read_bytes(str(results_path.with_name(INDEX_FILE)), MAX_JSON_BYTES), type=ImageIndex)
    except FileError, msgspec.DecodeError:
        return None
