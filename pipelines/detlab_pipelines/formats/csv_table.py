"""CSV with one row per box: TensorFlow's has a header and RetinaNet's has none. Roboflow exports both."""

import csv
import io
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import Findings, format_names
from detlab_pipelines.formats.annotation_set import (
    AnnotationSet,
    ImageRecord,
    RawAnnotations,
    infer_split,
    parse_decimal,
    parse_declared_size,
    parse_flag,
)
from detlab_pipelines.formats.files import read_head, read_text
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery, strip_image_suffix
from detlab_pipelines.formats.label_files import get_stem
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.shapes import Shape, build_annotations
from detlab_pipelines.formats.sniffing import identify_unsupported_format

# Each field's column names, in order of precedence, without letter case and punctuation.
_COLUMN_NAMES = {
    "file": ("filename", "file", "imagepath", "imagename", "imagefile", "filepath", "path", "image", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category", "name", "classid"),
    "x1": ("xmin", "x1"),
    "y1": ("ymin", "y1"),
    "x2": ("xmax", "x2"),
    "y2": ("ymax", "y2"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "split": ("split", "subset", "set"),
    "crowd": ("iscrowd", "ignore"),
    "difficult": ("difficult",),
    "angle": ("rotation", "angle"),
    "score": ("score", "confidence", "conf"),
}
_CORNERS = ("x1", "y1", "x2", "y2")
_HEADERLESS_COLUMNS = {field: column for column, field in enumerate(["file", *_CORNERS, "class"])}
_MAX_TITLE_ROWS = 10


class _TableLayout(NamedTuple):
    delimiter: str
    first_row: int  # index of the first row of data
    columns: dict[str, int]


_Row = tuple[int, dict[str, str]]  # line number, and values by field


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    for name in listing.filter_annotations(".csv"):
        path = listing.annotations[name]
        if not (layout := _detect_layout(path)) or identify_unsupported_format(path):
            continue
        rows_by_split = defaultdict(list)
        for row in _parse_rows(path, layout):
            rows_by_split[row[1].get("split", "")].append(row)
        for split_name, rows in (rows_by_split or {"": []}).items():
            set_name = f"{name}/{split_name}" if split_name else name
            yield AnnotationSet(
                "csv",
                set_name,
                posixpath.dirname(name),
                infer_split(set_name),
                partial(_read_rows, name, path, rows, index),
                [path],
                is_optional="score" in layout.columns and not listing.source_file,  # detections
            )


def _detect_layout(path: str) -> _TableLayout | None:
    head = read_head(path, 2**14).replace("\0", "")
    for delimiter in ",;\t":
        has_unknown_header = False
        for row_index, row in enumerate(islice(_split_cells(head, delimiter), _MAX_TITLE_ROWS)):
            header = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
            columns = {
                field: header.index(name)
                for field, names in _COLUMN_NAMES.items()
                for name in names[::-1]
                if name in header
            }
            if columns.keys() >= _HEADERLESS_COLUMNS.keys():
                return _TableLayout(delimiter, row_index + 1, columns)
            if _is_headerless_row([cell.strip() for cell in row]):
                # An unknown header above this row may give the columns another meaning.
                return None if has_unknown_header else _TableLayout(delimiter, 0, _HEADERLESS_COLUMNS)
            has_unknown_header |= sum(map(bool, header)) >= len(_HEADERLESS_COLUMNS) and not _is_image_name(row[0])
    return None


def _is_headerless_row(row: list[str]) -> bool:
    column_count = len(_HEADERLESS_COLUMNS)
    if len(row) < column_count or any(row[column_count:]) or not _is_image_name(row[0]):
        return False
    return not any(row[1:]) or all(math.isfinite(parse_decimal(cell)) for cell in row[1:5])


def _is_image_name(text: str) -> bool:
    return strip_image_suffix(text) != text


def _split_cells(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _parse_rows(path: str, layout: _TableLayout) -> list[_Row]:
    try:
        table = list(_split_cells(read_text(path), layout.delimiter))
    except csv.Error as error:
        raise FileError(path, f"is not valid CSV: {error}") from error
    header = table[layout.first_row - 1] if layout.first_row else None
    return [
        (number, {field: row[column].strip() for field, column in layout.columns.items() if column < len(row)})
        for number, row in enumerate(table[layout.first_row :], layout.first_row + 1)
        if any(map(str.strip, row)) and row != header  # concatenated files repeat the header
    ]


def _read_rows(
    name: str, path: str, rows: list[_Row], index: ImageIndex, findings: Findings, with_extremes: bool
) -> RawAnnotations:
    if rotated := [number for number, row in rows if parse_decimal(row.get("angle") or "0")]:
        raise FileError(
            path,
            f"has a rotation or angle column, whose unit is unknown, with values in rows {format_names(rotated, 3)}. "
            "Write the boxes that enclose the rotated ones, and remove the column.",
        )
    image_indices: dict[str, int] = {}
    records, shapes = list[ImageRecord](), list[Shape]()
    for number, row in rows:
        file, class_name, corners = row.get("file", ""), row.get("class", ""), [row.get(key, "") for key in _CORNERS]
        if file not in image_indices:
            image_indices[file] = len(records)
            size = parse_declared_size(parse_decimal(row.get("height", "")), parse_decimal(row.get("width", "")))
            records.append(ImageRecord(get_stem(file.replace("\\", "/")), path, file, size))
        if class_name or any(corners):  # a row with only a file name marks a background image
            shapes.append(
                Shape(
                    image_indices[file],
                    f"row {number} ('{class_name}', {' '.join(corners)})",
                    class_name,
                    [parse_decimal(corner) for corner in corners],
                    crowd=parse_flag(row.get("crowd", 0)),
                    difficult=parse_flag(row.get("difficult", 0)),
                )
            )
    queries = [[ImageQuery(name, file, any_suffix=not _is_image_name(file))] for file in image_indices]
    index.locate_images(records, queries)
    return build_annotations(records, shapes)
