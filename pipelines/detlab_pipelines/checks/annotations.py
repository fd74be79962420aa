"""Reading of one split's ground truth, to score predictions without preparing the images."""

from pathlib import Path
from typing import NamedTuple

from detlab_pipelines.checks.splits import SplitData, read_splits
from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import Findings
from detlab_pipelines.formats.discovery import assign_splits
from detlab_pipelines.formats.listing import is_annotation_file, list_source_files
from detlab_pipelines.ground_truth import Category, GroundTruth, Split
from detlab_pipelines.shards.dataset import open_prepared
from detlab_pipelines.source import Source


class SplitAnnotations(NamedTuple):
    categories: list[Category]  # with the ids that the split uses
    ground_truth: GroundTruth
    notes: list[str]  # as in `Manifest`
    class_mapping: dict[str, str | None]


def read_annotations(source: Source, split: Split | None = None) -> SplitAnnotations:
    """Return the annotations of `split`.

    `split=None` selects val, or else the only split. A directory without a val split yields the holdout that training
    generates. One annotation file with `split=None` is read in full.
    """
    if dataset := open_prepared(source):
        split = _select_split(split, list(dataset.manifest.splits))
        ground_truth = GroundTruth.from_table(dataset.read_ground_truth_table(split))
        categories = _apply_split_ids(dataset.manifest.categories, split)
        return SplitAnnotations(categories, ground_truth, dataset.manifest.notes, dataset.manifest.class_mapping)

    findings = Findings()
    listings = list_source_files(source, include_sibling_images=split is not None)
    format, assignments = assign_splits(source, listings, findings)
    available_splits = list(dict.fromkeys(assignment.split for assignment in assignments))
    read_in_full = split is None and all(is_annotation_file(Path(path)) for path in source.paths)
    has_images = any(listing.images for listing in listings)
    can_generate_val = (
        "train" in available_splits and source.val_fraction and split != "test" and has_images and not read_in_full
    )
    splits: dict[Split, SplitData] = {}
    if "val" in available_splits or not can_generate_val:
        # A COCO file lists every class, so the other splits, often far larger, need not be read.
        requested_splits = (_select_split(split, available_splits), "val")
        required = [
            assignment for assignment in assignments if format != "coco" or assignment.split in requested_splits
        ]
        (categories, class_mapping), splits = read_splits(source, required, findings, decode=False, with_extremes=False)
        notes = findings.format_notes()
    if can_generate_val and "val" not in splits:
        # The generated split keeps duplicates together, so it depends on the pixels.
        from detlab_pipelines.checks.dataset_scan import scan_dataset

        findings = Findings()  # the scan reports everything again
        scan = scan_dataset(source, listings, findings)
        categories, class_mapping, splits, notes = scan.categories, scan.class_mapping, scan.splits, scan.notes
    findings.raise_for_errors()
    split = _select_split(split, list(splits))
    return SplitAnnotations(_apply_split_ids(categories, split), splits[split].ground_truth, notes, class_mapping)


def _select_split(split: Split | None, available_splits: list[Split]) -> Split:
    selected = split or (available_splits[0] if len(available_splits) == 1 else "val")
    if selected not in available_splits:
        names = ", ".join(available_splits) or "none"
        raise DataError(f"The data has no '{selected}' split. Available splits: {names}. Choose with --split.")
    return selected


def _apply_split_ids(categories: list[Category], split: Split) -> list[Category]:
    return [category.with_split_id(split) for category in categories]
