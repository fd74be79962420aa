"""CVAT XML 1.1: one file with <image> elements, or with <track> elements for the frames of a video."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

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
from detlab_pipelines.formats.files import read_head
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery, strip_image_suffix
from detlab_pipelines.formats.label_files import get_stem
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.shapes import Shape, build_annotations, build_polygon_shape, merge_shapes
from detlab_pipelines.formats.xml_documents import Element, find_children, get_fields, get_tag, parse_xml
from detlab_pipelines.ground_truth import Category

_FRAME_FILE = re.compile(r"(?:.*/)?frame_(\d{6,})\.\w+", re.IGNORECASE)


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    names = [name for name in listing.filter_annotations(".xml") if _is_cvat(listing.annotations[name])]
    frames = sorted({int(match[1]) for match in map(_FRAME_FILE.fullmatch, listing.images if names else ()) if match})
    for name in names:
        path = listing.annotations[name]
        root = parse_xml(path, "annotations", "CVAT")
        default_subset = (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()
        elements_by_subset: dict[str, list[Element]] = defaultdict(list)
        for element in find_children(root, "image") or find_children(root, "track"):
            elements_by_subset[element.get("subset", default_subset)].append(element)
        is_video = not find_children(root, "image")
        for subset, elements in (elements_by_subset or {default_subset: []}).items():
            read = partial(_read_tracks, frames) if is_video else _read_images
            set_name = f"{name}/{subset}" if len(elements_by_subset) > 1 else name
            yield AnnotationSet(
                "cvat",
                set_name,
                name.rpartition("/")[0],
                infer_split(f"{name}/{subset}"),
                partial(read, name, path, root, subset, elements, index),
                [path],
            )


def _is_cvat(path: str) -> bool:
    head = read_head(path, 4096)
    return re.search(r"<annotations[\s>]", head) is not None and not re.search(r"<annotation[\s>]", head)


def _read_images(
    name: str,
    path: str,
    root: Element,
    subset: str,
    images: list[Element],
    index: ImageIndex,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    records, shapes = [], []
    for image_index, image in enumerate(images):
        file = image.get("name", "")
        records.append(
            ImageRecord(get_stem(file), path, file, parse_declared_size(image.get("height"), image.get("width")))
        )
        instances = defaultdict(list)  # grouped shapes with one label are the parts of one object
        for position, element in enumerate(image, 1):
            description = f"shape {position} of {file}"
            if shape := _parse_shape(element, element.get("label", ""), image_index, description, path, findings):
                group_id = element.get("group_id", "0")
                instances[position if group_id == "0" else (shape.name, group_id)].append((get_tag(element), shape))
        for members in instances.values():
            parts = [shape for _, shape in members]
            shapes += parts if sum(tag == "box" for tag, _ in members) > 1 else [merge_shapes(parts)]
    index.locate_images(records, [_build_queries(name, subset, record.file) for record in records])
    return build_annotations(records, shapes, _read_classes(root, shapes))


def _read_tracks(
    listed_frames: list[int],
    name: str,
    path: str,
    root: Element,
    subset: str,
    tracks: list[Element],
    index: ImageIndex,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise FileError(path, "has the tracks of several videos. Export it as 'CVAT for images', or task by task.")
    task = get_fields(next(root.iter("task", "job"), None))
    first_frame, last_frame = parse_number(task.get("start_frame", 0)), parse_number(task.get("stop_frame", math.inf))
    candidates = _build_frame_records(
        [frame for frame in listed_frames if first_frame <= frame <= last_frame], path, root
    )
    index.locate_images(
        list(candidates.values()), [_build_queries(name, subset, item.file) for item in candidates.values()]
    )
    exported_frames = {frame for frame, record in candidates.items() if record.path}

    shapes = []  # each `image_index` is a frame number until the records exist
    for track in tracks:
        shapes += _read_track(track, exported_frames, path, findings)
    records = _build_frame_records(sorted(exported_frames | {shape.image_index for shape in shapes}), path, root)
    records |= {frame: candidates[frame] for frame in exported_frames}
    image_indices = {frame: image_index for image_index, frame in enumerate(records)}
    shapes = [shape._replace(image_index=image_indices[shape.image_index]) for shape in shapes]
    return build_annotations(list(records.values()), shapes, _read_classes(root, shapes))


def _build_frame_records(frames: list[int], path: str, root: Element) -> dict[int, ImageRecord]:
    size = get_fields(next(root.iter("original_size"), None))
    declared_size = parse_declared_size(size.get("height"), size.get("width"))
    reason = "was not found. Videos are not decoded: export the task with 'Save images'."
    stems = {frame: f"frame_{frame:06}" for frame in frames}
    return {frame: ImageRecord(stem, path, stem, declared_size, missing_reason=reason) for frame, stem in stems.items()}


def _read_track(track: Element, exported_frames: set[int], path: str, findings: Findings) -> list[Shape]:
    """Return the visible shapes of `track`. Boxes are interpolated over exported frames that the track omits."""
    steps = []
    for element in track:
        if get_tag(element) == "attribute":
            continue
        frame = element.get("frame", "").strip()
        if not (frame.isdecimal() and len(frame) < 10):
            raise FileError(path, f"track {track.get('id')} has a shape whose frame is '{frame}', not a frame number")
        description = f"track {track.get('id')} in frame {frame}"
        if shape := _parse_shape(element, track.get("label", ""), int(frame), description, path, findings):
            steps.append((shape, parse_flag(element.get("outside"))))
    steps.sort(key=lambda step: step[0].image_index)
    shapes = [shape for shape, is_outside in steps if not is_outside]
    for (start, is_outside), (end, _) in pairwise(steps):
        gap = range(start.image_index + 1, end.image_index)
        if gap and not is_outside:
            frames = gap if len(gap) < len(exported_frames) else sorted(exported_frames)
            shapes += [
                _interpolate_shape(start, end, frame) for frame in frames if frame in gap and frame in exported_frames
            ]
    return shapes


def _interpolate_shape(start: Shape, end: Shape, frame: int) -> Shape:
    fraction = (frame - start.image_index) / (end.image_index - start.image_index)
    box = [first + fraction * (last - first) for first, last in zip(start.box, end.box, strict=True)]
    rotation = start.rotation + fraction * ((end.rotation - start.rotation + 180) % 360 - 180)
    return start._replace(image_index=frame, box=box, rotation=rotation, polygons=())


def _build_queries(name: str, subset: str, file: str) -> list[ImageQuery]:
    """A project's images are under images/SUBSET/. The name of a video frame has no suffix."""
    return [ImageQuery(name, f"{subset}/{file}" if subset else file, any_suffix=strip_image_suffix(file) == file)]


def _parse_shape(
    element: Element, label: str, image_index: int, position: str, path: str, findings: Findings
) -> Shape | None:
    tag, name = get_tag(element), label.strip()
    description = f"{position} ('{name}', {tag})"
    if tag == "polygon":
        points = [parse_number(value) for value in re.split("[,;]", element.get("points", "").strip("; "))]
        shape = build_polygon_shape(image_index, description, name, points)
    elif box := _parse_box(tag, element.attrib):
        rotation = parse_number(element.get("rotation", 0)) if tag == "box" else 0
        shape = Shape(image_index, description, name, box, rotation=rotation)
    else:
        if tag != "tag":  # a label of the whole image
            findings.add(FindingKind.UNSUPPORTED_SHAPE, path, f"{description} has no box")
        return None
    flags = {item.get("name", "").lower() for item in find_children(element, "attribute") if parse_flag(item.text)}
    return shape._replace(crowd=bool(flags & {"ignore", "iscrowd", "is_crowd"}), difficult="difficult" in flags)


def _parse_box(tag: str, attributes: Mapping[str, str]) -> tuple[float, ...] | None:
    def parse_attributes(*keys: str) -> tuple[float, ...]:
        return tuple(parse_number(attributes.get(key)) for key in keys)

    if tag == "box":
        return parse_attributes("xtl", "ytl", "xbr", "ybr")
    if tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return left, top, left + width, top + height
    if tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        angle = math.radians(parse_number(attributes.get("rotation", 0)) % 360)
        half_width = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
        half_height = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
        return x - half_width, y - half_height, x + half_width, y + half_height
    return None


def _read_classes(root: Element, shapes: list[Shape]) -> list[Category]:
    """Return the task's labels that can have boxes, and any other label that `shapes` use."""
    labels = [get_fields(label) for label in root.iterfind("meta//labels/label")]
    names = [
        label.get("name", "")
        for label in labels
        if label.get("type") not in ("tag", "points", "polyline", "skeleton", "cuboid") and not label.get("parent")
    ]
    return [Category(name=name, id=name) for name in dict.fromkeys(names + [shape.name for shape in shapes]) if name]
