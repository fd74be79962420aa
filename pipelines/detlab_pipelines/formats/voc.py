"""PASCAL VOC: one XML file per image, with boxes as 1-based, inclusive corners."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import (
    AnnotationSet,
    ImageRecord,
    RawAnnotations,
    infer_split,
    parse_decimal,
    parse_declared_size,
    parse_flag,
)
from detlab_pipelines.formats.files import read_head, read_text, split_lines
from detlab_pipelines.formats.image_index import ImageIndex
from detlab_pipelines.formats.label_files import (
    IMAGE_SET_FILE,
    append_unlabeled_records,
    arrange_label_directories,
    build_label_record,
    build_stem_lookup,
    build_stem_queries,
    get_stem,
    group_by_directory,
    match_label_directory,
    parse_label_files,
)
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.shapes import Shape, build_annotations
from detlab_pipelines.formats.sniffing import identify_unsupported_format
from detlab_pipelines.formats.xml_documents import Element, find_child, find_children, get_fields, parse_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    names_by_directory = {
        directory: names
        for directory, names in group_by_directory(listing.filter_annotations(".xml")).items()
        if any(_is_voc(listing.annotations[name]) for name in names)
    }
    image_sets = defaultdict(list)
    for name in listing.filter_annotations(".txt"):
        if match := IMAGE_SET_FILE.fullmatch(name):
            image_sets[match[1]].append(name)
    for base, list_names in sorted(image_sets.items(), reverse=True):  # inner directories first
        keys = [key for key in names_by_directory if f"{key}/".startswith(base)]
        if names := [name for key in keys for name in names_by_directory.pop(key)]:
            yield from _build_image_sets(base, list_names, names, listing, index)
    directories = [match_label_directory(key, names, listing, index) for key, names in names_by_directory.items()]
    arrange_label_directories(directories, listing)
    for item in directories:
        read = partial(_read_xml_files, list(item.records), item.unlabeled, listing, index)
        yield AnnotationSet(
            "voc", item.name, item.group, infer_split(item.name), read, item.list_files(), item.is_optional
        )


def _is_voc(path: str) -> bool:
    has_root = re.search(r"<annotation[\s>/]", read_head(path, 4096), re.IGNORECASE)
    return has_root is not None and not identify_unsupported_format(path)


def _build_image_sets(
    base: str, list_names: list[str], names: list[str], listing: FileListing, index: ImageIndex
) -> Iterator[AnnotationSet]:
    find_xml_file = build_stem_lookup(name[len(base) :] for name in names)
    stems = set(map(get_stem, list_names))
    for list_name in list_names:
        stem, path = get_stem(list_name), listing.annotations[list_name]
        # cat_train.txt next to train.txt marks the images that contain a cat with 1, and the others with -1 or 0.
        if stem.rpartition("_")[2] in stems - {stem} and re.match(r"\s*\S+\s+(-?1|0)\s", read_head(path, 4096) + " "):
            continue
        matches = {line: find_xml_file(line) for line in split_lines(read_text(path))}
        selected = list(dict.fromkeys(base + name for name in matches.values() if name))
        unmatched_lines = [line for line, name in matches.items() if not name]
        if not selected and infer_split(stem) == "test":  # the official test lists come without annotations
            unmatched_lines = []
        read = partial(_read_image_set, path, selected, unmatched_lines, listing, index)
        files = [path, *(listing.annotations[name] for name in selected)]
        is_variant = stem.rpartition("_")[2] in stems - {stem}  # such as small_train.txt
        yield AnnotationSet("voc", base + stem, base, infer_split(base + stem), read, files, is_variant)


def _read_image_set(
    path: str,
    names: list[str],
    unmatched_lines: list[str],
    listing: FileListing,
    index: ImageIndex,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    for line in unmatched_lines:
        findings.add(FindingKind.BAD_ANNOTATION, path, f"lists '{line}', which is not the name of one XML file")
    unreadable = [ImageRecord(line, path, line, is_readable=False) for line in unmatched_lines]
    annotations = _read_xml_files(names, [], listing, index, findings, with_extremes)
    annotations.records += unreadable
    return annotations


def _read_xml_files(
    names: list[str],
    unlabeled: list[ImageRecord],
    listing: FileListing,
    index: ImageIndex,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    records = [build_label_record(name, listing) for name in names]
    declared_names, shapes, rotated_shapes = {}, list[Shape](), list[Shape]()
    parse = partial(parse_xml, root_tag="annotation", format_name="VOC")
    for image_index, root in parse_label_files(records, parse, findings):
        size = get_fields(find_child(root, "size"))
        records[image_index].declared_size = parse_declared_size(size.get("height"), size.get("width"))
        declared_names[image_index] = get_fields(root).get("filename", "")
        for position, item in enumerate(find_children(root, "object"), 1):
            if (rotated_box := find_child(item, "robndbox")) is not None:
                rotated_shapes.append(_parse_rotated_object(item, rotated_box, image_index, position))
            else:
                boxes: list[Element | None] = [*find_children(item, "bndbox")]
                shapes += [_parse_object(item, box, image_index, position) for box in boxes or [None]]
    queries = [build_stem_queries(name, declared_names.get(position, "")) for position, name in enumerate(names)]
    for record, (first_query, *_) in zip(records, queries, strict=True):
        record.file = first_query.path
    index.locate_images(records, queries)
    # Convert to 0-based, but keep empty boxes (xmin = xmax) empty and normalized coordinates detectable.
    if any(shape.box[2] > 1 or shape.box[3] > 1 for shape in shapes):
        shapes = [
            shape._replace(box=(x1 - (x2 > x1), y1 - (y2 > y1), x2, y2))
            for shape in shapes
            for x1, y1, x2, y2 in [shape.box]
        ]
    return build_annotations(append_unlabeled_records(records, unlabeled), shapes + rotated_shapes)


def _parse_object(item: Element, box: Element | None, image_index: int, position: int) -> Shape:
    fields, box_fields = get_fields(item), get_fields(box)
    if "attributes" in fields:  # CVAT's export
        attributes = map(get_fields, find_children(find_child(item, "attributes"), "attribute"))
        fields = {attribute.get("name", "").lower(): attribute.get("value", "") for attribute in attributes} | fields
    name, corners = fields.get("name", ""), [box_fields.get(corner, "") for corner in _CORNERS]
    return Shape(
        image_index,
        f"object {position} ('{name}', {' '.join(corners)})",
        name,
        [parse_decimal(corner) for corner in corners],
        rotation=parse_decimal(fields.get("rotation") or "0"),
        crowd=any(parse_flag(fields[key]) for key in ("ignore", "iscrowd") if key in fields),
        difficult=parse_flag(fields.get("difficult", 0)),
    )


def _parse_rotated_object(item: Element, box: Element, image_index: int, position: int) -> Shape:
    """Parse roLabelImg's <robndbox>, whose center is 0-based and whose angle is in radians."""
    fields = get_fields(box)
    x, y, width, height, angle = (parse_decimal(fields.get(key, "")) for key in ("cx", "cy", "w", "h", "angle"))
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return _parse_object(item, None, image_index, position)._replace(box=corners, rotation=math.degrees(angle))
