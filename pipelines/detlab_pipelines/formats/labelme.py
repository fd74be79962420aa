"""LabelMe JSON: one file per image, with shapes as points in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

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
from detlab_pipelines.formats.files import parse_json_file, read_head
from detlab_pipelines.formats.image_index import ImageIndex
from detlab_pipelines.formats.label_files import (
    append_unlabeled_records,
    arrange_label_directories,
    build_label_record,
    build_stem_queries,
    group_by_directory,
    match_label_directory,
    parse_label_files,
)
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.shapes import NO_BOX, Shape, build_annotations, build_polygon_shape, merge_shapes

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation")  # the last is X-AnyLabeling's


class _LabelMeShape(msgspec.Struct):
    label: Any = None
    points: list[list[Any]] = []
    shape_type: str | None = None
    group_id: int | float | str | None = None
    flags: dict[str, Any] | None = None
    difficult: Any = False


class _LabelMeDocument(msgspec.Struct, rename="camel"):
    shapes: list[_LabelMeShape]
    image_path: str | None = None
    image_height: Any = None
    image_width: Any = None


def is_labelme(path: str) -> bool:
    head = read_head(path, 4096).lstrip()
    return head.startswith("{") and re.search(r'"shapes"\s*:\s*\[|"(imagePath|imageData)"\s*:', head) is not None


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    directories = []
    for directory, names in group_by_directory(listing.filter_annotations(".json")).items():
        if recognized := {name for name in names if is_labelme(listing.annotations[name])}:
            # A file that is named after an image is its annotation, even if it is damaged.
            matched = match_label_directory(directory, names, listing, index)
            matched.records = {
                name: record for name, record in matched.records.items() if name in recognized or record.path
            }
            directories.append(matched)
    arrange_label_directories(directories, listing)
    for item in directories:
        unlabeled = [] if listing.source_file else item.unlabeled
        read = partial(_read_json_files, list(item.records), unlabeled, listing, index)
        yield AnnotationSet(
            "labelme", item.name, item.group, infer_split(item.name), read, item.list_files(), item.is_optional
        )


def _read_json_files(
    names: list[str],
    unlabeled: list[ImageRecord],
    listing: FileListing,
    index: ImageIndex,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    records = [build_label_record(name, listing) for name in names]
    declared_names, shapes = {}, list[Shape]()
    parse = partial(parse_json_file, document_type=_LabelMeDocument, format_name="LabelMe")
    for image_index, document in parse_label_files(records, parse, findings):
        record = records[image_index]
        record.declared_size = parse_declared_size(document.image_height, document.image_width)
        record.missing_reason = "was not found (a copy embedded as imageData is not read)"
        declared_names[image_index] = document.image_path or ""
        instances = defaultdict(list)  # shapes with equal labels and group ids are the parts of one object
        for position, item in enumerate(document.shapes, 1):
            name = "" if item.label is None else str(item.label).strip()
            description = f"shape {position} ('{name}', {item.shape_type or 'polygon'})"
            if name == "_background_":
                continue
            if shape := _parse_shape(item, Shape(image_index, description, name, NO_BOX)):
                instances[position if item.group_id is None else (name, item.group_id)].append(shape)
            else:
                findings.add(FindingKind.UNSUPPORTED_SHAPE, record.annotation_path, f"{description} has no box")
        shapes += map(merge_shapes, instances.values())
    queries = [build_stem_queries(name, declared_names.get(position, "")) for position, name in enumerate(names)]
    index.locate_images(records, queries)
    return build_annotations(append_unlabeled_records(records, unlabeled), shapes)


def _parse_shape(item: _LabelMeShape, shape: Shape) -> Shape | None:
    """Return `shape` with the geometry and flags of `item`, or None if its type has no box."""
    values = [parse_number(value) for point in item.points for value in point]
    shape_type = item.shape_type or "polygon"
    if shape_type in _POLYGON_TYPES:
        shape = build_polygon_shape(shape.image_index, shape.description, shape.name, values)
    elif shape_type not in ("rectangle", "mask", "circle"):
        return None
    elif len(values) in (4, 8) and math.isfinite(sum(values)):  # X-AnyLabeling stores all four corners
        xs, ys = values[::2], values[1::2]
        if shape_type == "circle":  # the center, and a point on the circumference
            radius = math.dist(values[:2], values[2:4])
            xs, ys = [xs[0] - radius, xs[0] + radius], [ys[0] - radius, ys[0] + radius]
        last_pixel = shape_type == "mask"  # a mask's corners are inclusive
        shape = shape._replace(box=(min(xs), min(ys), max(xs) + last_pixel, max(ys) + last_pixel))
    flags = {name.lower() for name, value in (item.flags or {}).items() if parse_flag(value)}
    return shape._replace(
        crowd=bool(flags & {"ignore", "iscrowd"}),
        difficult="difficult" in flags or parse_flag(item.difficult),
        is_ignore_region=shape.name == "__ignore__",
    )
