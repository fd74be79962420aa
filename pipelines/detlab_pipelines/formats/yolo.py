"""YOLO text labels: one file per image and one row per object, in normalized coordinates."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import ImageRecord, RawAnnotations, parse_number
from detlab_pipelines.formats.extremes import compute_polygon_extremes
from detlab_pipelines.formats.label_files import LabelRow, read_label_rows
from detlab_pipelines.ground_truth import Category

_FIT_TOLERANCE = 0.02  # of the image size
_KEYPOINT_MARGIN = 0.1  # of the box size, by which annotated keypoints may lie outside their box


@dataclass(frozen=True)
class YoloSchema:
    """What a dataset states about the rows of its label files."""

    class_names: dict[int, str] | None = None
    keypoint_shape: tuple[int, int] | None = None
    is_declared: bool = False  # by a data.yaml, in which the absence of `kpt_shape` means polygons


def read_yolo_labels(
    records: list[ImageRecord], schema: YoloSchema, origin: Path, findings: Findings
) -> RawAnnotations:
    """Read the label files of `records`, which belong to the directory or image list `origin`."""
    rows = read_label_rows(records, findings)
    ids, row_values = [], []
    for row in rows:
        id, *values = map(parse_number, row.text.replace(",", ".").split())
        ids.append(id)
        row_values.append(values)
    if schema.keypoint_shape:
        box_lengths, has_polygons = (4, 4 + math.prod(schema.keypoint_shape)), False
    else:
        _check_sixth_column(rows, row_values, records)
        pose_length = _detect_pose_length(rows, row_values, records, schema.is_declared)
        box_lengths, has_polygons = (4, pose_length or 5), not pose_length

    coordinates = np.full((len(rows), 4), np.nan)
    polygons = {}
    for box_index, values in enumerate(row_values):
        if len(values) in box_lengths:
            coordinates[box_index] = values[:4]
        elif has_polygons and len(values) >= 6 and len(values) % 2 == 0 and math.isfinite(sum(values)):
            polygons[box_index] = [values]
    extremes = np.full((len(rows), 4, 2), np.nan)
    extremes[list(polygons)] = points = compute_polygon_extremes(list(polygons.values()))
    low, high = points.min(axis=1), points.max(axis=1)
    coordinates[list(polygons)] = np.hstack([(low + high) / 2, high - low])

    names = schema.class_names
    if not names and rows:
        names = {int(id): str(int(id)) for id in sorted({id for id in ids if id.is_integer() and id >= 0})}
        findings.add(FindingKind.NO_CLASS_NAMES, origin, "has no classes.txt or data.yaml with names")
    id_to_label: dict[float, int] = {id: label for label, id in enumerate(names or {})}

    def describe_box(box_index: int) -> tuple[str, str]:
        row = rows[box_index]
        description, length = row.describe(), len(row.text.split())
        if schema.keypoint_shape and length - 1 not in box_lengths:
            description += f", with {length} columns where kpt_shape requires {box_lengths[1] + 1},"
        return records[row.image_index].annotation_path, description

    return RawAnnotations(
        records=records,
        classes=[Category(name=name, id=id) for id, name in (names or {}).items()],
        classes_are_declared=True,
        box_format="centre-x centre-y width height",
        is_normalized=True,
        image_index=np.array([row.image_index for row in rows], int),
        labels=np.array([id_to_label.get(id, -1) for id in ids], int),
        coordinates=coordinates,
        crowd=np.zeros(len(rows), bool),
        difficult=np.zeros(len(rows), bool),
        area=np.full(len(rows), np.nan),
        extremes=extremes,
        describe_box=describe_box,
        unlabeled_is_background=True,
    )


def _check_sixth_column(rows: list[LabelRow], row_values: list[list[float]], records: list[ImageRecord]) -> None:
    """Raise unless rows of six columns are a box and then a confidence, as Ultralytics saves predictions."""
    indices = [index for index, values in enumerate(row_values) if len(values) == 5 and abs(sum(values)) < 1e9]
    if not indices:
        return
    values = np.array([row_values[index] for index in indices])
    is_confidence = (values[:, 4] >= 0) & (values[:, 4] <= 1)
    if not is_confidence.all():
        readings, index = "a box and a track id, or a box and a rotation angle", indices[is_confidence.argmin()]
    elif _compute_fit_fraction(values[:, :4]) < min(0.9, _compute_fit_fraction(values[:, 1:])):
        readings, index = "a box and then a confidence, or a confidence and then a box", indices[0]
    else:
        return
    raise FileError(
        records[rows[index].image_index].annotation_path,
        f"{rows[index].describe()} can be read as {readings}. Write rows as `class x y width height`, "
        "and rotated boxes as four corners.",
    )


def _detect_pose_length(
    rows: list[LabelRow], row_values: list[list[float]], records: list[ImageRecord], is_declared: bool
) -> int | None:
    """Return the value count of the long rows if they are boxes with keypoints, or None if they are polygons."""
    indices = [index for index, values in enumerate(row_values) if len(values) > 5 and abs(sum(values)) < 1e9]
    lengths = {len(row_values[index]) for index in indices}
    if len(lengths) != 1:
        return None
    length, values = lengths.pop(), np.array([row_values[index] for index in indices])
    flags = values[:, 6::3]
    if (length - 4) % 3 == 0 and np.isin(flags, (0, 1, 2)).all():
        if length % 2 or (flags == 2).any():  # no polygon has an odd number of coordinates, or a coordinate of 2
            return length
        dimensions = 3
    else:
        dimensions = 2
    if length % 2 or is_declared or not _could_be_keypoints(values, dimensions):
        return None
    raise FileError(
        records[rows[indices[0]].image_index].annotation_path,
        f"{rows[indices[0]].describe()} can be read as a polygon of {length // 2} points, or as a box and "
        f"{(length - 4) // dimensions} keypoints. Add a data.yaml with `names`: without `kpt_shape` for polygons, "
        f"or with `kpt_shape: [{(length - 4) // dimensions}, {dimensions}]` for keypoints.",
    )


def _could_be_keypoints(values: np.ndarray, dimensions: int) -> bool:
    """Return whether the (G, 4 + K * dimensions) `values` are boxes that fit the image and contain their keypoints."""
    if values.shape[1] == 8 and np.allclose(values[:, :2] + values[:, 4:6], values[:, 2:4] + values[:, 6:], atol=2e-3):
        return False  # parallelograms, as oriented boxes are
    keypoints = values[:, 4:].reshape(len(values), -1, dimensions)[..., :2]  # (G, K, 2)
    is_inside = (np.abs(keypoints - values[:, None, :2]) <= values[:, None, 2:4] * (0.5 + _KEYPOINT_MARGIN)).all(axis=2)
    is_unlabeled = (keypoints <= 0).all(axis=2)
    return bool((is_inside | is_unlabeled).mean() >= 0.8) and _compute_fit_fraction(values[:, :4]) >= 0.9


def _compute_fit_fraction(boxes: np.ndarray) -> float:
    """Return the fraction of the (G, 4) normalized center-size `boxes` that lie within the image."""
    return float((np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.5 + _FIT_TOLERANCE).all(axis=1).mean())
