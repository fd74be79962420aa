"""The format-independent representation of annotations."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from detlab_pipelines.findings import Findings
from detlab_pipelines.ground_truth import Category, SourceId
from detlab_pipelines.source import Format

BoxFormat = Literal["x1 y1 x2 y2", "x y width height", "centre-x centre-y width height"]

_SPLIT_ALIASES = {
    "trainval": "trainval",
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(slots=True)
class ImageRecord:
    """An image as described by its annotation."""

    id: SourceId
    annotation_path: str  # path of the annotation file
    file: str  # the image's relative path once located; until then, the name in the annotation
    declared_size: tuple[int, int] | None = None  # height, width
    path: str | None = None
    missing_reason: str = "was not found"  # why `path` is None
    is_readable: bool = True  # False after its annotation is reported as unreadable
    is_labeled: bool = True  # False for an image without a label file; `annotation_path` is then the image's path
    is_listed_only: bool = False  # True for a line of an image list that matches no file; `annotation_path` is the list


@dataclass
class RawAnnotations:
    """The N images and G boxes of one annotation set, before validation."""

    records: list[ImageRecord]
    classes: list[Category]
    classes_are_declared: bool  # True for a class list, False for names collected from the objects
    box_format: BoxFormat
    is_normalized: bool  # coordinates are fractions of the image size
    image_index: np.ndarray  # (G,) index into `records`, or -1
    labels: np.ndarray  # (G,) index into `classes`, or -1
    coordinates: np.ndarray  # (G, 4) NaN where unreadable
    crowd: np.ndarray  # (G,)
    difficult: np.ndarray  # (G,)
    area: np.ndarray  # (G,) NaN where not given
    extremes: np.ndarray  # (G, 4, 2) NaN without a mask
    describe_box: Callable[[int], tuple[str, str]]  # returns a box's annotation file and its position there
    unlabeled_is_background: bool = False  # the format defines an image without a label file as background
    ignore_region_indices: Sequence[int] = ()  # crowd boxes that apply to every class; see `expand_ignore_regions`


@dataclass
class AnnotationSet:
    """Annotations that belong to one split: an annotation file, an image list or a directory."""

    format: Format
    name: str  # relative to the source directory
    group: str  # sets in one group are alternatives; sets in different groups are combined
    split: str | None  # declared, or inferred from the name: train, val, test or trainval
    read: Callable[[Findings, bool], RawAnnotations]  # called as read(findings, with_extremes)
    files: Collection[str]  # full paths of the annotation files that it accounts for
    is_optional: bool = False  # read only if --use selects it
    aliases: tuple[str, ...] = ()  # further names for --use


def infer_split(name: str) -> str | None:
    """Return the split named by the innermost component of the relative path `name` that names one, or None."""
    for component in reversed(name.lower().split("/")):
        splits = [_SPLIT_ALIASES[word] for word in re.findall("[a-z]+", component) if word in _SPLIT_ALIASES]
        if splits:
            return "trainval" if {"train", "val"} <= set(splits) else splits[0]
    return None


def parse_number(text: object) -> float:
    """Return `text` as a float, or NaN if it is not a number."""
    try:
        return float(text)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return math.nan


def parse_decimal(text: str) -> float:
    """Like `parse_number`, but also accept the decimal comma that tools write in some locales."""
    return parse_number(text.replace(",", "."))


def parse_flag(value: object) -> bool:
    return parse_number(value) > 0 or str(value).strip().lower() in ("true", "yes")


def parse_declared_size(height: object, width: object) -> tuple[int, int] | None:
    rows, columns = parse_number(height), parse_number(width)
    return (round(rows), round(columns)) if 1 <= rows < 2**31 and 1 <= columns < 2**31 else None
