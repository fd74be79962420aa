"""Annotated objects in pixels, which most readers produce and convert to `RawAnnotations`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detlab_pipelines.formats.annotation_set import ImageRecord, RawAnnotations
from detlab_pipelines.formats.extremes import Polygon, compute_polygon_extremes
from detlab_pipelines.ground_truth import Category

NO_BOX = (math.nan,) * 4


class Shape(NamedTuple):
    image_index: int
    description: str  # its position in its file, for messages
    name: str
    box: Sequence[float]  # x1, y1, x2, y2
    polygons: Sequence[Polygon] = ()
    rotation: float = 0  # of `box` around its center, in degrees
    crowd: bool = False
    difficult: bool = False
    is_ignore_region: bool = False  # applies to every class, so `name` is unused


def build_polygon_shape(image_index: int, description: str, name: str, polygon: Polygon) -> Shape:
    if len(polygon) < 6 or len(polygon) % 2 or not math.isfinite(sum(polygon)):
        return Shape(image_index, description, name, NO_BOX)
    xs, ys = polygon[::2], polygon[1::2]
    return Shape(image_index, description, name, (min(xs), min(ys), max(xs), max(ys)), [polygon])


def merge_shapes(parts: Sequence[Shape]) -> Shape:
    """Return the one object that consists of `parts`."""
    if len(parts) == 1:
        return parts[0]
    boxes = enclose_rotated_boxes(np.array([part.box for part in parts]), np.array([part.rotation for part in parts]))
    polygons = [polygon for part in parts for polygon in part.polygons]
    box = [*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)]
    return parts[0]._replace(box=box, polygons=polygons, rotation=0)


def enclose_rotated_boxes(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the axis-aligned bounds of the (G, 4) xyxy `boxes`, each rotated around its center by `degrees`."""
    boxes = boxes.astype(float)
    is_rotated = (degrees != 0) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    with np.errstate(invalid="ignore", over="ignore"):  # the checks reject boxes that are not finite
        low, high, radians = boxes[is_rotated, :2], boxes[is_rotated, 2:], np.radians(degrees[is_rotated, None])
        extent = (high - low) * np.abs(np.cos(radians)) + (high - low)[:, ::-1] * np.abs(np.sin(radians))
        boxes[is_rotated] = (np.hstack([low + high - extent, low + high + extent]) / 2).round(9)
    return boxes


def build_annotations(
    records: list[ImageRecord], shapes: Sequence[Shape], classes: list[Category] | None = None
) -> RawAnnotations:
    """Return the annotations of `shapes`. Without `classes`, the classes are the names that occur."""
    shapes = [shape for shape in shapes if not (shape.is_ignore_region and _is_empty(shape.box))]
    if not (classes_are_declared := classes is not None):
        names = sorted({shape.name for shape in shapes if not shape.is_ignore_region} - {""})
        classes = [Category(name=name, id=name) for name in names]
    labels = {category.name: label for label, category in enumerate(classes or [])}
    extremes = np.full((len(shapes), 4, 2), np.nan)
    polygons = {index: shape.polygons for index, shape in enumerate(shapes) if shape.polygons and not shape.crowd}
    extremes[list(polygons)] = compute_polygon_extremes(list(polygons.values()))
    boxes = np.array([shape.box for shape in shapes], float).reshape(-1, 4)

    def describe_box(box_index: int) -> tuple[str, str]:
        shape = shapes[box_index]
        return records[shape.image_index].annotation_path, shape.description

    return RawAnnotations(
        records=records,
        classes=classes or [],
        classes_are_declared=classes_are_declared,
        box_format="x1 y1 x2 y2",
        is_normalized=False,
        image_index=np.array([shape.image_index for shape in shapes], int),
        labels=np.array([labels.get(shape.name, -1) for shape in shapes], int),
        coordinates=enclose_rotated_boxes(boxes, np.array([shape.rotation for shape in shapes], float)),
        crowd=np.array([shape.crowd or shape.is_ignore_region for shape in shapes], bool),
        difficult=np.array([shape.difficult for shape in shapes], bool),
        area=np.full(len(shapes), np.nan),
        extremes=extremes,
        describe_box=describe_box,
        ignore_region_indices=[index for index, shape in enumerate(shapes) if shape.is_ignore_region],
    )


def _is_empty(box: Sequence[float]) -> bool:
    return box[0] == box[2] or box[1] == box[3]
