"""Text labels in pixels, with one file per image: VisDrone, KITTI, and rows of a class name and four numbers."""

import math
from pathlib import Path

import numpy as np

from detlab_pipelines.findings import Findings
from detlab_pipelines.formats.annotation_set import ImageRecord, RawAnnotations, parse_decimal, parse_number
from detlab_pipelines.formats.label_files import LabelRow, read_label_rows
from detlab_pipelines.formats.shapes import NO_BOX, Shape, build_annotations
from detlab_pipelines.ground_truth import Category
from detlab_pipelines.images import ImageError, read_header
from detlab_pipelines.source import Format

_VISDRONE_CLASSES = dict(
    enumerate("pedestrian people bicycle car van truck tricycle awning-tricycle bus motor".split(), 1)  # noqa: SIM905
)
_VISDRONE_IGNORED_IDS = (0, 11)  # "ignored regions" and "others", neither of which the benchmark scores
_KITTI_VALUE_COUNT = 14
_MAX_SAMPLED_FILES = 500
_MAX_MISFIT_FRACTION = 0.05


def read_pixel_labels(format: Format, records: list[ImageRecord], findings: Findings) -> RawAnnotations:
    rows = read_label_rows(records, findings)
    if format == "visdrone":
        classes = [Category(name=name, id=id) for id, name in _VISDRONE_CLASSES.items()]
        return build_annotations(records, [_parse_visdrone_row(row) for row in rows], classes)
    if format == "kitti":
        return build_annotations(records, [_parse_kitti_row(row) for row in rows])
    return build_annotations(records, [_parse_named_row(row, format) for row in rows])


def list_possible_box_formats(records: list[ImageRecord]) -> list[Format]:
    """Return which of xywh and xyxy the rows `class a b c d` of `records` can be in, judging by a sample."""
    sample = [ImageRecord(record.id, record.annotation_path, record.file, path=record.path) for record in records]
    sample = sample[:: len(sample) // _MAX_SAMPLED_FILES + 1]
    rows = read_label_rows(sample, Findings())
    values = np.array([_parse_named_row(row, "xyxy").box for row in rows]).reshape(-1, 4)
    sizes = np.array([_read_image_extent(record) for record in sample])[[row.image_index for row in rows]]
    with np.errstate(invalid="ignore", over="ignore"):
        misfits: dict[Format, np.ndarray] = {
            "xywh": values[:, :2] + values[:, 2:] > sizes + 2,
            "xyxy": values[:, 2:] < values[:, :2],
        }
    possible = [name for name, mask in misfits.items() if mask.any(axis=1).sum() <= _MAX_MISFIT_FRACTION * len(rows)]
    return possible or list(misfits)


def _read_image_extent(record: ImageRecord) -> tuple[float, float]:
    try:
        return read_header(Path(record.path))[0][::-1] if record.path else (np.inf, np.inf)
    except ImageError:
        return np.inf, np.inf


def _parse_visdrone_row(row: LabelRow) -> Shape:
    """Parse `left,top,width,height,score,category,truncation,occlusion`. A score of 0 excludes the box from scoring."""
    values = [parse_number(text) for text in row.text.rstrip(", ").split(",")]
    if len(values) != 8:
        return Shape(row.image_index, row.describe(), "", NO_BOX)
    left, top, width, height, score, category = values[:6]
    return Shape(
        row.image_index,
        row.describe(),
        _VISDRONE_CLASSES.get(category, ""),  # type: ignore[call-overload]
        (left, top, left + width, top + height),
        crowd=score == 0,
        is_ignore_region=category in _VISDRONE_IGNORED_IDS,
    )


def _parse_kitti_row(row: LabelRow) -> Shape:
    """Parse `class truncation occlusion alpha x1 y1 x2 y2`, followed by a 3D box and optionally a score."""
    name, values = _split_name(row.text)
    box = values[3:7] if len(values) in (_KITTI_VALUE_COUNT, _KITTI_VALUE_COUNT + 1) else NO_BOX
    return Shape(row.image_index, row.describe(), name, box, is_ignore_region=name.lower() == "dontcare")


def _parse_named_row(row: LabelRow, format: Format) -> Shape:
    name, values = _split_name(row.text)
    if len(values) == 4 and format == "xywh":
        values[2:] = values[0] + values[2], values[1] + values[3]
    return Shape(row.image_index, row.describe(), name, values if len(values) == 4 else NO_BOX)


def _split_name(text: str) -> tuple[str, list[float]]:
    """Split `text` into a class name, which may contain spaces, and the numbers after it."""
    words = text.split()
    values = [parse_decimal(word) for word in words]
    start = next((index for index in range(1, len(words)) if not math.isnan(values[index])), len(words))
    return " ".join(words[:start]), values[start:]
