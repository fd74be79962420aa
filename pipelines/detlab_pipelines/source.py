"""A dataset's paths and the options for reading it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

Format = Literal["coco", "voc", "yolo", "cvat", "labelme", "csv", "visdrone", "kitti", "xywh", "xyxy"]


def _to_string_tuple(value: Any) -> Any:
    items = [value] if isinstance(value, str | Path) else value
    return tuple(dict.fromkeys(map(str, items))) if isinstance(items, Sequence) else value


StringTuple = Annotated[tuple[str, ...], BeforeValidator(_to_string_tuple)]


class Source(BaseModel, frozen=True, extra="forbid"):
    """A dataset specification. Each field is the command-line option of the same name; `paths` is `--data`."""

    paths: StringTuple = Field(min_length=1)
    format: Format | None = None
    images: StringTuple = ()  # additional image directories
    follow_links: bool = False
    use: StringTuple = ()  # "train=trainval"
    keep: StringTuple = ()
    drop: StringTuple = ()
    merge: StringTuple = ()  # "cat,dog=pet"
    max_side: int | None = Field(None, ge=16)
    val_fraction: float = Field(0.2, ge=0, lt=1)
    split_seed: int = 0
    split_by: str | None = None  # "folder", "video" or a regular expression
    keep_leaks: bool = False  # train on images that val or test has too
    exif: Literal["upright", "stored"] = "upright"  # the boxes' frame if the declared size is ambiguous
    missing_labels: Literal["background", "skip"] | None = None  # how to treat an image without a label file
    max_bad: float | None = Field(None, ge=0, le=1)

    @classmethod
    def from_data(cls, data: str | Path | Sequence[str | Path] | Source) -> Source:
        return data if isinstance(data, Source) else cls(paths=_to_string_tuple(data))

    @field_validator("use")
    @classmethod
    def _check_use(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            if not re.fullmatch(r"(train|val|test)=.+", rule):
                raise ValueError(f"'{rule}' must be train=NAME, val=NAME or test=NAME")
        return rules

    @field_validator("merge")
    @classmethod
    def _check_merge(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            if not re.fullmatch(r".+=\s*\S.*", rule):
                raise ValueError(f"'{rule}' must be OLD,OLD=NEW, as in cat,dog=pet")
        return rules

    @field_validator("split_by")
    @classmethod
    def _check_split_by(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"'{pattern}' must be folder, video or a regular expression ({error})") from error
        return pattern
