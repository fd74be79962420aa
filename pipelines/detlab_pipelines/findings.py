"""Errors, warnings and information collected while reading a dataset."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath
from typing import Literal

from pydantic import BaseModel

from detlab_pipelines.errors import DataError

Level = Literal["error", "warning", "info"]
MAX_LISTED_PER_KIND = 1000


class FindingKind(Enum):
    """A finding's level and heading. An error rejects the dataset; a warning is recorded with each run.

    Member names appear in JSON output. The headings and messages of warnings become `Manifest.notes`, which the cache
    directory's name hashes, so rewording one invalidates cached shards.
    """

    REFUSED = "error", "Invalid data"
    BOX_FORMAT = "error", "Wrong box format"
    BAD_ANNOTATION = "warning", "Unreadable annotations, left out"
    MISSING_IMAGE = "warning", "Missing images, left out"
    DAMAGED_IMAGE = "warning", "Damaged images, left out"
    MISSING_LABEL = "warning", "Images without a label file"
    PIXEL_LOSS = "warning", "Images with more channels or frames than are stored"
    REPEATED_BOX = "warning", "Repeated boxes, counted once"
    BAD_BOX = "warning", "Bad boxes, left out"
    BAD_MASK = "warning", "Unreadable masks, whose boxes are kept"
    WRONG_SIZE = "warning", "Images whose declared size is wrong"
    ORIENTATION = "warning", "Rotated images whose size cannot tell how they were labeled"
    LEAK = "warning", "Images that are in two splits"
    CLASS_SPELLING = "warning", "Class names joined across letter case"
    NO_CLASS_NAMES = "warning", "Labels without class names, so classes are numbered"
    UNTRAINED_CLASS = "warning", "Classes with no training boxes"
    NO_BOXES = "warning", "Splits without boxes"
    DECLARATION = "warning", "Dataset declarations that do not match the files"
    UNSUPPORTED_SHAPE = "warning", "Shapes that have no box, left out"
    LINK = "warning", "Links not followed"
    DUPLICATE = "info", "Duplicate images, kept"
    OVERHANG = "info", "Boxes that extend past the image boundary, kept"
    TURNED = "info", "Images whose EXIF orientation was applied to their boxes"
    ABSENT_CLASS = "info", "Classes absent from a split"
    BACKGROUND = "info", "Images without a label file, used as background"
    UNUSED = "info", "Unused files"

    def __init__(self, level: Level, heading: str) -> None:
        self.level, self.heading = level, heading


class Finding(BaseModel, frozen=True):
    level: Level
    kind: str
    file: str
    message: str


class Findings:
    """A collector that counts all findings and stores the first `MAX_LISTED_PER_KIND` of each kind."""

    def __init__(self) -> None:
        self.counts: Counter[FindingKind] = Counter()
        self.by_kind: dict[FindingKind, list[Finding]] = {kind: [] for kind in FindingKind}

    def add(self, kind: FindingKind, file: object, message: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= MAX_LISTED_PER_KIND:
            file, message = escape_unprintable(str(file)), escape_unprintable(" ".join(message.split()))
            self.by_kind[kind].append(Finding(level=kind.level, kind=kind.name.lower(), file=file, message=message))

    def list_all(self) -> list[Finding]:
        return [finding for findings in self.by_kind.values() for finding in findings]

    def format_notes(self) -> list[str]:
        """Return one summary line for each kind of warning."""
        return [
            f"{kind.heading}: {self.counts[kind]:,} (first: {PurePath(first.file).name}: {first.message})"
            for kind, first in self._get_first_findings("warning")
        ]

    def raise_for_errors(self) -> None:
        """Raise a `DataError` that lists the first errors and warnings, if there is any error."""
        errors = [finding for finding in self.list_all() if finding.level == "error"]
        if errors:
            shown = errors[:5] + [first for _, first in self._get_first_findings("warning")][:4]
            lines = [f"{finding.file}: {finding.message}" for finding in shown]
            raise DataError("\n".join([*lines, "`detlab data check` lists every finding."]))

    def _get_first_findings(self, level: Level) -> list[tuple[FindingKind, Finding]]:
        return [(kind, findings[0]) for kind, findings in self.by_kind.items() if findings and kind.level == level]


def escape_unprintable(name: str) -> str:
    """Percent-encode control characters and undecodable bytes. Windows archives often have non-UTF-8 file names."""
    return re.sub(r"[\x00-\x1f\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def format_names(names: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` of `names` with commas, and append the count of the rest."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
