"""Recognition of annotation formats by a file's first bytes, including formats that have no reader."""

import re
from typing import Literal

from detlab_pipelines.formats.files import read_head, split_lines
from detlab_pipelines.formats.listing import LISTED_IMAGE_SUFFIXES

TextKind = Literal["yolo", "visdrone", "kitti", "named boxes", "image list", "empty", "unsupported", "unknown"]

_NUMBER = r"(?:[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"
_WORD = rf"(?!{_NUMBER}\s)\S+"
_NAME = rf"{_WORD}(\s+{_WORD})*"
_LABEL_ROWS: dict[TextKind, re.Pattern[str]] = {
    "visdrone": re.compile(r"(-?\d+ *, *){4}[01] *(, *\d+ *){3},?"),
    "yolo": re.compile(rf"-?\d+(\.0*(e\+?\d+)?)?(\s+{_NUMBER}){{4,}}"),
    "kitti": re.compile(rf"{_NAME}(\s+{_NUMBER}){{14,15}}"),
    "named boxes": re.compile(rf"{_NAME}(\s+{_NUMBER}){{4}}"),
}
_UNSUPPORTED_ROWS = {
    "KITTI calibration": r"P\d:.*",
    "DOTA": rf"imagesource:.*|gsd:.*|({_NUMBER}\s+){{8}}[^\W\d]\S*(\s+\d)?",
    "MOT or VisDrone video tracks": r"(-?[\d.]+ *, *){8,9}-?[\d.]+,?",
    "detections with scores": rf"[^\W\d]\S*(\s+{_NUMBER}){{5}}|(-?[\d.]+,){{6}}-1,-1",
    "Keras YOLO text": r".+\.\w{3,4}( \d+(,\d+){4})+",
}
# By suffix: each format's name, and a pattern that the start of its files contains.
_UNSUPPORTED_DOCUMENTS = {
    ".json": {
        "CreateML JSON": r'(?s)\A\s*\[.*"coordinates"\s*:',
        "Label Studio JSON": r'"(original_width|rectanglelabels|polygonlabels|from_name|annotation_id)"\s*:',
        "VIA JSON": r'"(_via_settings|_via_img_metadata|shape_attributes)"\s*:',
        "Supervisely JSON": r'"(classTitle|geometryType|projectType)"\s*:',
        "BDD100K JSON": r'"box2d"\s*:',
        "Datumaro JSON": r'(?s)"categories"\s*:\s*\{.*"items"\s*:',
        "COCO results": r'(?s)\A\s*\[(?=.*"image_id"\s*:)(?=.*"score"\s*:)',
    },
    ".xml": {"LabelMe XML": r"(?s)\A(?!.*<bndbox>).*<annotation>.*<pt>", "dlib XML": r"(?s)<dataset>.*<images>"},
    ".csv": {
        "Open Images CSV": r"(?i)\AImageID,.*LabelName",
        "VIA CSV": r"\A.*region_shape_attributes",
        "Label Studio CSV": r"\A.*annotation_id.*annotator",
    },
}
_UNSUPPORTED_NAMES = {
    "TFRecord": r".*\.(tfrecords?|record)(-\d+-of-\d+)?",
    "ODGT": r".*\.odgt",
    "JSON Lines": r".*\.(jsonl|ndjson|manifest)",
    "MATLAB": r".*\.mat",
    "Parquet": r".*\.parquet",
}
_MAX_ROW_LENGTH = 400  # longer rows are polygons or keypoints, whose first values identify them


def classify_text_file(path: str) -> TextKind:
    """Return the kind of the first row of `path`."""
    if not (row := read_first_row(path)):
        return "empty"
    if row.strip('"').lower().endswith(LISTED_IMAGE_SUFFIXES):
        return "image list"
    if _identify_unsupported_row(row):
        return "unsupported"
    return next((kind for kind, pattern in _LABEL_ROWS.items() if pattern.fullmatch(row)), "unknown")


def read_first_row(path: str) -> str:
    """Return the first row that is not a comment. If all look like comments, they may be names such as #1.jpg."""
    lines = split_lines(read_head(path, 4096))
    row = next((line for line in lines if not line.startswith("#")), "".join(lines[:1]))
    return row if len(row) <= _MAX_ROW_LENGTH else row[:_MAX_ROW_LENGTH].rsplit(maxsplit=1)[0]


def identify_unsupported_format(path: str) -> str | None:
    """Return the name of the format of `path` if it is a known one that has no reader."""
    lowercase_path = path.lower()
    if lowercase_path.endswith(".txt"):
        return _identify_unsupported_row(read_first_row(path))
    if patterns := _UNSUPPORTED_DOCUMENTS.get("." + lowercase_path.rpartition(".")[2]):
        head = read_head(path, 2**15)
        return next((name for name, pattern in patterns.items() if re.search(pattern, head)), None)
    return next((name for name, pattern in _UNSUPPORTED_NAMES.items() if re.fullmatch(pattern, lowercase_path)), None)


def _identify_unsupported_row(row: str) -> str | None:
    return next((name for name, pattern in _UNSUPPORTED_ROWS.items() if re.fullmatch(pattern, row)), None)
