"""Reading of a source's annotations into one `GroundTruth` per split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from detlab_pipelines.checks.boxes import convert_boxes
from detlab_pipelines.checks.classes import AssignedAnnotations, UnifiedClasses, unify_classes
from detlab_pipelines.checks.image_scan import ImageInfo, scan_images
from detlab_pipelines.checks.missing_labels import resolve_missing_labels
from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import ImageRecord, RawAnnotations
from detlab_pipelines.formats.discovery import SplitAssignment
from detlab_pipelines.formats.ignore_regions import expand_ignore_regions
from detlab_pipelines.ground_truth import GroundTruth, Split
from detlab_pipelines.limits import MAX_BOXES_PER_IMAGE
from detlab_pipelines.progress import ProgressCallback
from detlab_pipelines.source import Source

_MAX_BAD_FRACTION = 0.05
_SMALL_DATASET_MAX_BAD = 5  # bad items tolerated in a small dataset, up to a third of it


@dataclass(frozen=True)
class SplitData:
    """A split's ground truth and one `ImageInfo` per image. Without decoding, an absent image has None."""

    ground_truth: GroundTruth
    image_infos: Sequence[ImageInfo | None]

    def take(self, image_indices: np.ndarray) -> SplitData:
        return SplitData(self.ground_truth.take(image_indices), [self.image_infos[index] for index in image_indices])

    def get_decoded_images(self) -> list[ImageInfo]:
        return [image_info for image_info in self.image_infos if image_info]


class _BadItemCount(NamedTuple):
    num_bad: int
    num_total: int
    origin: Path


def read_splits(
    source: Source,
    assignments: list[SplitAssignment],
    findings: Findings,
    *,
    decode: bool,
    with_extremes: bool,
    on_progress: ProgressCallback | None = None,
) -> tuple[UnifiedClasses, dict[Split, SplitData]]:
    """Return the classes and the data of each split in `assignments`.

    With `decode`, every image must exist and is fully decoded. Otherwise only the headers of existing images are read.
    """
    assigned = _read_annotation_sets(source, assignments, findings, with_extremes)
    classes, labels = unify_classes(assigned, source, findings)
    paths = dict.fromkeys(
        record.path
        for _, annotations in assigned
        for record in annotations.records
        if record.path and record.is_readable
    )
    scan_results = scan_images(list(paths), decode, on_progress)
    val_files = {
        record.path or record.file
        for assignment, annotations in assigned
        if assignment.split == "val"
        for record in annotations.records
    }

    partial_splits: dict[Split, list[SplitData]] = {split: [] for split in get_args(Split)}
    bad_counts: dict[tuple[Split, str], list[_BadItemCount]] = defaultdict(list)
    for (assignment, annotations), set_labels in zip(assigned, labels, strict=True):
        requires_images = decode or annotations.is_normalized
        image_infos = [
            _get_image_info(record, scan_results, findings if requires_images else Findings())
            for record in annotations.records
        ]
        is_usable = np.array(
            [
                record.is_readable and bool(info or not requires_images)
                for record, info in zip(annotations.records, image_infos, strict=True)
            ]
        )
        is_used = is_usable & [
            not (assignment.excludes_val and (record.path or record.file) in val_files)
            for record in annotations.records
        ]
        ground_truth, num_bad_boxes = convert_boxes(
            assignment, annotations, set_labels, image_infos, is_used, source, findings
        )
        partial_splits[assignment.split].append(
            SplitData(ground_truth, [image_infos[index] for index in np.flatnonzero(is_used)])
        )
        bad_counts[assignment.split, "images"].append(
            _BadItemCount(int((~is_usable).sum()), len(is_usable), assignment.origin)
        )
        bad_counts[assignment.split, "boxes"].append(
            _BadItemCount(num_bad_boxes, len(ground_truth.boxes) + num_bad_boxes, assignment.origin)
        )
    for (split, item_name), counts in bad_counts.items():
        _check_bad_fraction(split, item_name, counts, source, findings)
    splits = {
        split: _concatenate_split(partials)
        for split, partials in partial_splits.items()
        if any(len(partial_split.ground_truth) for partial_split in partials)
    }
    return classes, splits


def _read_annotation_sets(
    source: Source, assignments: list[SplitAssignment], findings: Findings, with_extremes: bool
) -> AssignedAnnotations:
    annotation_sets = [assignment.annotation_set.read(findings, with_extremes) for assignment in assignments]
    for annotations in annotation_sets:
        _check_box_limit(annotations)
    assigned = list(zip(assignments, expand_ignore_regions(annotation_sets), strict=True))
    return resolve_missing_labels(assigned, source, findings)


def _check_box_limit(annotations: RawAnnotations) -> None:
    counts = np.bincount(annotations.image_index[annotations.image_index >= 0], minlength=1)
    if counts.max() > MAX_BOXES_PER_IMAGE:
        record = annotations.records[counts.argmax()]
        cause = f"has {counts.max():,} boxes for {record.file}; the limit is {MAX_BOXES_PER_IMAGE:,}. Tile the image."
        raise FileError(record.annotation_path, cause)


def _get_image_info(
    record: ImageRecord, scan_results: dict[str, ImageInfo | FileError], findings: Findings
) -> ImageInfo | None:
    if not record.is_readable:
        return None
    if record.path is None:
        findings.add(
            FindingKind.MISSING_IMAGE, record.annotation_path, f"the image {record.file} {record.missing_reason}"
        )
        return None
    image_info = scan_results[record.path]
    if isinstance(image_info, FileError):
        findings.add(FindingKind.DAMAGED_IMAGE, image_info.file, image_info.cause)
        return None
    return image_info


def _check_bad_fraction(
    split: Split, item_name: str, bad_counts: list[_BadItemCount], source: Source, findings: Findings
) -> None:
    num_bad = sum(count.num_bad for count in bad_counts)
    num_total = sum(count.num_total for count in bad_counts)
    max_bad = (
        max(_MAX_BAD_FRACTION * num_total, min(_SMALL_DATASET_MAX_BAD, num_total / 3))
        if source.max_bad is None
        else source.max_bad * num_total
    )
    if num_bad > max_bad:
        has_missing_images = item_name == "images" and FindingKind.MISSING_IMAGE in findings.counts
        images_hint = "pass the image directory with --images, " if has_missing_images else ""
        hint = f"Fix them, {images_hint}or allow a larger fraction with --max-bad."
        cause = f"{num_bad:,} of the {num_total:,} {item_name} in {split} cannot be used."
        findings.add(FindingKind.REFUSED, max(bad_counts).origin, f"{cause} {hint}")


def _concatenate_split(partial_splits: list[SplitData]) -> SplitData:
    """Concatenate `partial_splits`, sorted by file name. A duplicate image id is replaced by the file name."""
    ground_truth = GroundTruth.concatenate([partial_split.ground_truth for partial_split in partial_splits])
    id_counts = Counter(ground_truth.image_ids)
    ids = [
        id if id_counts[id] == 1 else file for id, file in zip(ground_truth.image_ids, ground_truth.files, strict=True)
    ]
    repeats: Counter[object] = Counter()
    for index, id in enumerate(ids):
        repeats[id] += 1
        ids[index] = id if repeats[id] == 1 else f"{id}#{repeats[id]}"
    order = sorted(range(len(ids)), key=lambda index: (ground_truth.files[index], str(ids[index])))
    image_infos = [image_info for partial_split in partial_splits for image_info in partial_split.image_infos]
    return SplitData(replace(ground_truth, image_ids=ids), image_infos).take(np.array(order))
