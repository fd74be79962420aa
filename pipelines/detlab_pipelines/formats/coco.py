"""COCO JSON: one file describes many images, with boxes as x, y, width, height."""

import math
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import (
    AnnotationSet,
    ImageRecord,
    RawAnnotations,
    infer_split,
    parse_declared_size,
    parse_flag,
    parse_number,
)
from detlab_pipelines.formats.extremes import compute_mask_extremes, compute_polygon_extremes
from detlab_pipelines.formats.files import parse_json_file, read_head
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery
from detlab_pipelines.formats.labelme import is_labelme
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.shapes import NO_BOX, enclose_rotated_boxes
from detlab_pipelines.formats.sniffing import identify_unsupported_format
from detlab_pipelines.ground_truth import Category, SourceId
from detlab_pipelines.limits import MAX_PIXELS

_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "panoptic_", "stuff_", "labels_")
_MASK_CHUNK_SIZE = 2000

RawId = int | float | str


class _CocoImage(msgspec.Struct, gc=False):
    id: RawId
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no file_name
    height: Any = None
    width: Any = None


class _CocoAnnotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: RawId | None = None
    category_id: RawId | None = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = 0
    ignore: Any = 0
    difficult: Any = 0
    bbox_mode: Any = None  # Detectron2's
    attributes: Any = None  # CVAT's
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of the file, so it is parsed lazily, in chunks


class _CocoCategory(msgspec.Struct):
    id: RawId
    name: RawId | None = None
    supercategory: Any = None


class _CocoDocument(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation] | None = None
    categories: list[_CocoCategory] | None = None


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_MASK_DECODER = msgspec.json.Decoder(list[list[float] | float] | _Rle | None, strict=False)


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    names = [name for name in listing.filter_annotations(".json") if _is_coco(name, listing)]
    instance_directories = {
        posixpath.dirname(name) for name in names if posixpath.basename(name).startswith("instances_")
    }
    for name in names:
        directory, base_name = posixpath.split(name)
        if not (
            directory in instance_directories and base_name.startswith((*_OTHER_TASK_PREFIXES, "person_keypoints_"))
        ):
            path = listing.annotations[name]
            read = partial(_read_annotations, name, path, index)
            yield AnnotationSet("coco", name, directory, infer_split(name), read, [path])


def _is_coco(name: str, listing: FileListing) -> bool:
    """Detect a COCO file by content or by name, so that an empty or truncated file is rejected instead of skipped."""
    path = listing.annotations[name]
    has_images = re.search(r'"images"\s*:\s*\[', read_head(path, 4096))
    if not has_images and (is_labelme(path) or identify_unsupported_format(path)):
        return False
    if listing.source_file or (len(listing.annotations) == 1 and not listing.images):
        return True
    if re.match(r"instances_|_annotations\.coco", posixpath.basename(name).lower()):
        return True
    head = read_head(path, 2**22).strip("\0 \t\r\n")
    if infer_split(posixpath.basename(name)) and not head:
        return True
    return head.startswith("{") and re.search(r'"(images|annotations)"\s*:\s*\[', head) is not None


def _read_annotations(
    name: str, path: str, index: ImageIndex, findings: Findings, with_extremes: bool
) -> RawAnnotations:
    document = parse_json_file(path, _CocoDocument, "COCO")
    records = _build_records(document.images if document.annotations is not None else [], path)
    index.locate_images(records, [[ImageQuery(name, record.file)] for record in records])
    objects = document.annotations or []
    classes = _build_categories(document, path)
    get_image_index, get_label = (
        _build_index_lookup([record.id for record in records]),
        _build_index_lookup([category.id for category in classes]),
    )

    def describe_box(box_index: int) -> tuple[str, str]:
        item = objects[box_index]
        description = f"annotation {item.id!r}" if item.id is not None else f"annotation number {box_index + 1}"
        return path, f"{description} (image {item.image_id!r}, category {item.category_id!r}, bbox {item.bbox!r:.80})"

    coordinates = _parse_coordinates([item.bbox for item in objects])
    crowd = _parse_flags(objects, "iscrowd") | _parse_flags(objects, "ignore")
    _apply_box_modifiers(coordinates, objects)
    lacks_box = np.array([not item.bbox for item in objects], bool)
    extremes = np.full((len(objects), 4, 2), np.nan)
    mask_indices = np.flatnonzero(lacks_box | (with_extremes & ~crowd))
    for start in range(0, len(mask_indices), _MASK_CHUNK_SIZE):
        for box_index in _fill_extremes(extremes, objects, mask_indices[start : start + _MASK_CHUNK_SIZE].tolist()):
            findings.add(
                FindingKind.BAD_MASK,
                path,
                f"{describe_box(box_index)[1]} has a segmentation that is neither polygons nor RLE",
            )
    low, high = extremes[lacks_box].min(axis=1), extremes[lacks_box].max(axis=1)
    coordinates[lacks_box] = np.hstack([low, high - low])
    for item in objects:
        item.segmentation = msgspec.Raw()  # each is a view that keeps the entire file in memory

    return RawAnnotations(
        records=records,
        classes=classes,
        classes_are_declared=True,
        box_format="x y width height",
        is_normalized=False,
        image_index=np.array([get_image_index(item.image_id) for item in objects], int),
        labels=np.array([get_label(item.category_id) for item in objects], int),
        coordinates=coordinates,
        crowd=crowd,
        difficult=_parse_flags(objects, "difficult"),
        area=np.array([parse_number(item.area) for item in objects], float),
        extremes=extremes,
        describe_box=describe_box,
    )


def _build_records(images: list[_CocoImage], path: str) -> list[ImageRecord]:
    records: dict[SourceId, ImageRecord] = {}
    for image in images:
        file = (image.file_name or image.coco_url or str(image.id)).strip()
        record = ImageRecord(_to_source_id(image.id), path, file, parse_declared_size(image.height, image.width))
        first = records.setdefault(record.id, record)
        if first.file != file:
            raise FileError(path, f"uses image id {record.id!r} for both {first.file} and {file}. Ids must be unique.")
    return list(records.values())


def _build_categories(document: _CocoDocument, path: str) -> list[Category]:
    used_ids = dict.fromkeys(
        _to_source_id(item.category_id) for item in document.annotations or [] if item.category_id is not None
    )
    declared = document.categories or [_CocoCategory(id) for id in used_ids]
    used_id_strings = set(map(str, used_ids))
    supercategories = {str(category.supercategory) for category in declared}
    classes: dict[SourceId, Category] = {}
    for category in declared:
        id = _to_source_id(category.id)
        name = str(id if category.name is None else category.name).strip() or str(id)
        if category.supercategory == "none" and name in supercategories and str(id) not in used_id_strings:
            continue  # Roboflow lists the project itself as a category
        first = classes.setdefault(id, Category(name=name, id=id))
        if first.name != name:
            raise FileError(path, f"uses category id {id!r} for both '{first.name}' and '{name}'. Ids must be unique.")
    return list(classes.values())


def _to_source_id(id: RawId) -> SourceId:
    if not isinstance(id, float):
        return id
    return int(id) if id.is_integer() else str(id)


def _build_index_lookup(ids: list[SourceId]) -> Callable[[RawId | None], int]:
    """Return a function that maps an id to its index in `ids`, or -1. 7 matches "7" unless 7 is also present."""
    exact: dict[RawId | None, int] = {id: index for index, id in enumerate(ids)}
    as_text = {str(id).strip(): index for index, id in enumerate(ids)}

    def get_index(id: RawId | None) -> int:
        if id in exact:
            return exact[id]
        return -1 if id is None else as_text.get(str(_to_source_id(id)).strip(), -1)

    return get_index


def _parse_coordinates(boxes: list[Any]) -> np.ndarray:
    rows = [box if isinstance(box, list) and len(box) == 4 else NO_BOX for box in boxes]
    return np.fromiter((parse_number(value) for row in rows for value in row), float, 4 * len(rows)).reshape(-1, 4)


def _parse_flags(objects: list[_CocoAnnotation], field: str) -> np.ndarray:
    """Return the flag `field` of each of `objects`, from the annotation itself or from its `attributes`."""
    values = (getattr(item, field) or (item.attributes and _get_attribute(item, field)) for item in objects)
    return np.fromiter((value and parse_flag(value) for value in values), bool, len(objects))


def _get_attribute(item: _CocoAnnotation, name: str) -> Any:
    return item.attributes.get(name) if isinstance(item.attributes, dict) else None


def _apply_box_modifiers(coordinates: np.ndarray, objects: list[_CocoAnnotation]) -> None:
    """Convert the boxes of `objects` that have `bbox_mode` XYXY_ABS or `attributes.rotation`, in `coordinates`."""
    with np.errstate(invalid="ignore", over="ignore"):  # the checks reject boxes that are not finite
        corner_indices = [index for index, item in enumerate(objects) if item.bbox_mode == 0]
        coordinates[corner_indices, 2:] -= coordinates[corner_indices, :2]
        rotations = {
            index: parse_number(degrees)
            for index, item in enumerate(objects)
            if item.attributes and (degrees := _get_attribute(item, "rotation"))
        }
        corner, extent = np.hsplit(coordinates[list(rotations)], 2)
        boxes = enclose_rotated_boxes(np.hstack([corner, corner + extent]), np.array(list(rotations.values())))
        coordinates[list(rotations)] = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _fill_extremes(extremes: np.ndarray, objects: list[_CocoAnnotation], box_indices: list[int]) -> list[int]:
    """Write the extreme points of `box_indices` into `extremes`, and return the indices with unreadable masks."""
    polygons, unreadable = {}, []
    for box_index in box_indices:
        try:
            mask: Any = _MASK_DECODER.decode(objects[box_index].segmentation)
            if isinstance(mask, _Rle):
                extremes[box_index] = _compute_rle_extremes(mask)
            elif mask:
                rings = [mask] if isinstance(mask[0], float) else [ring for ring in mask if len(ring)]
                if any(len(ring) % 2 or not math.isfinite(sum(ring)) for ring in rings):
                    unreadable.append(box_index)
                elif rings:
                    polygons[box_index] = rings
        except msgspec.DecodeError, ValueError, TypeError, OverflowError:
            unreadable.append(box_index)
    extremes[list(polygons)] = compute_polygon_extremes(list(polygons.values()))
    return unreadable


def _compute_rle_extremes(rle: _Rle) -> np.ndarray:
    height, width = rle.size
    if min(rle.size) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"RLE size {rle.size} must have between 1 and {MAX_PIXELS:,} pixels")
    if isinstance(rle.counts, list) and sum(rle.counts) != height * width:
        raise ValueError(f"RLE counts must sum to {height * width:,}")
    fields: Any = {"size": [height, width], "counts": rle.counts}
    mask = coco_mask.decode(fields if isinstance(rle.counts, str) else coco_mask.frPyObjects(fields, height, width))
    columns = np.flatnonzero(mask.any(axis=0))
    if not len(columns):
        return np.full((4, 2), np.nan)
    mask = mask[:, columns[0] : columns[-1] + 1]
    rows = np.flatnonzero(mask.any(axis=1))
    return compute_mask_extremes(mask[rows[0] : rows[-1] + 1]) + np.array([columns[0], rows[0]])
