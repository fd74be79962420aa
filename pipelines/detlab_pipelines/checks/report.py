"""The report of `detlab data check`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from detlab_pipelines.checks.dataset_scan import scan_dataset
from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import Finding, FindingKind, Findings
from detlab_pipelines.formats.listing import list_source_files
from detlab_pipelines.ground_truth import GroundTruth, Split
from detlab_pipelines.progress import ProgressCallback
from detlab_pipelines.shards.dataset import open_prepared
from detlab_pipelines.source import Source

_AREA_THRESHOLDS = (32**2, 96**2)  # COCO's boundaries between small, medium and large


class SplitSummary(BaseModel, frozen=True):
    """Counts of the usable images and boxes in one split. Only `boxes` and `crowd_boxes` count crowd regions."""

    images: int
    boxes: int
    crowd_boxes: int
    empty_images: int
    most_boxes: int  # maximum in one image
    per_class: dict[str, int]
    box_sizes: dict[str, int]

    @classmethod
    def from_ground_truth(cls, ground_truth: GroundTruth, classes: list[str]) -> SplitSummary:
        objects = ground_truth.take_boxes(~ground_truth.crowd)
        box_counts = objects.count_boxes()
        areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1)
        size_counts = np.bincount(np.digitize(areas, _AREA_THRESHOLDS), minlength=3).tolist()
        return cls(
            images=len(ground_truth),
            boxes=len(ground_truth.boxes),
            crowd_boxes=int(ground_truth.crowd.sum()),
            empty_images=int((box_counts == 0).sum()),
            most_boxes=int(box_counts.max()),
            per_class=dict(zip(classes, np.bincount(objects.labels, minlength=len(classes)).tolist(), strict=True)),
            box_sizes=dict(zip(("small", "medium", "large"), size_counts, strict=True)),
        )


class DatasetReport(BaseModel, frozen=True):
    usable: bool
    format: str | None  # None if the annotations could not be read at all
    classes: list[str]
    splits: dict[Split, SplitSummary]
    notes: list[str]  # the notes that a run on this data would record
    counts: dict[str, int]  # per kind of finding; `findings` lists only the first 1,000 of each
    findings: list[Finding]
    sheet: Path | None


class SheetOutput(NamedTuple):
    path: Path  # its suffix selects the image format
    write_bytes: Callable[[bytes], None]


def check_dataset(
    source: Source, sheet: SheetOutput | None = None, on_progress: ProgressCallback | None = None
) -> DatasetReport:
    """Validate `source` as preparation would and return the report. Write only the summary image `sheet`, if given."""
    findings = Findings()
    format, categories, notes = None, [], []
    ground_truths: dict[Split, GroundTruth] = {}
    read_image_bytes: Callable[[Split, int], bytes]
    try:
        if dataset := open_prepared(source):
            dataset.verify()
            format, categories, notes = dataset.manifest.format, dataset.manifest.categories, dataset.manifest.notes
            ground_truths = {
                split: GroundTruth.from_table(dataset.read_ground_truth_table(split))
                for split in dataset.manifest.splits
            }
            read_image_bytes = dataset.read_image_bytes
        else:
            scan = scan_dataset(source, list_source_files(source), findings, on_progress)
            format, categories, notes, read_image_bytes = (
                scan.format,
                scan.categories,
                scan.notes,
                scan.read_image_bytes,
            )
            ground_truths = {split: split_data.ground_truth for split, split_data in scan.splits.items()}
    except FileError as error:
        findings.add(FindingKind.REFUSED, error.file, error.cause)

    classes = [category.name for category in categories]
    if sheet and ground_truths:
        from detlab_pipelines.checks.sheet import draw_sheet  # Matplotlib is slow to import

        sheet.write_bytes(draw_sheet(sheet.path, classes, ground_truths, read_image_bytes))
    return DatasetReport(
        usable=not any(kind.level == "error" for kind in findings.counts),
        format=format,
        classes=classes,
        splits={
            split: SplitSummary.from_ground_truth(ground_truth, classes)
            for split, ground_truth in ground_truths.items()
        },
        notes=notes,
        counts={kind.name.lower(): findings.counts[kind] for kind in FindingKind if kind in findings.counts},
        findings=findings.list_all(),
        sheet=sheet.path if sheet and ground_truths else None,
    )
