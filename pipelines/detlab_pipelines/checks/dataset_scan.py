"""The full scan of a source that precedes writing its shards."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from detlab_pipelines.checks.duplicates import find_duplicates, find_roboflow_variants, join_groups
from detlab_pipelines.checks.holdout import choose_val_mask
from detlab_pipelines.checks.splits import SplitData, read_splits
from detlab_pipelines.findings import FindingKind, Findings, format_names
from detlab_pipelines.formats.discovery import assign_splits
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.ground_truth import Category, GroundTruth, Split
from detlab_pipelines.progress import ProgressCallback
from detlab_pipelines.source import Source


@dataclass(frozen=True)
class DatasetScan:
    format: str
    categories: list[Category]
    splits: dict[Split, SplitData]
    notes: list[str]
    source: Source
    class_mapping: dict[str, str | None]

    def read_image_bytes(self, split: Split, image_index: int) -> bytes:
        return Path(self.splits[split].get_decoded_images()[image_index].path).read_bytes()


def scan_dataset(
    source: Source, listings: list[FileListing], findings: Findings, on_progress: ProgressCallback | None = None
) -> DatasetScan:
    """Read the annotations, decode every image and determine the splits. The caller handles errors in `findings`."""
    format, assignments = assign_splits(source, listings, findings)
    (categories, class_mapping), splits = read_splits(
        source, assignments, findings, decode=True, with_extremes=True, on_progress=on_progress
    )
    root = listings[0].root
    if not any(len(split_data.ground_truth.boxes) for split_data in splits.values()):
        findings.add(FindingKind.REFUSED, root, "has no usable image with a box")
        return DatasetScan(format, categories, splits, [], source, class_mapping)

    _report_pixel_losses(splits, findings)
    _report_unused_images(listings, splits, findings)
    duplicate_groups = _report_duplicates(splits, findings)
    notes = []
    if "train" in splits and (is_leaked := _find_leaked_images(duplicate_groups)).any():
        kept_indices = np.flatnonzero(~is_leaked)
        remaining = splits["train"].take(kept_indices)
        if source.keep_leaks or not len(remaining.ground_truth.boxes):  # the latter is a test of overfitting
            outcome = "They are trained on, so the scores do not measure generalization."
        else:
            splits["train"], duplicate_groups["train"] = remaining, duplicate_groups["train"][kept_indices]
            outcome = "They were left out of train."
        notes.append(
            f"{is_leaked.sum():,} of the {len(is_leaked):,} training images are also in val or test. {outcome}"
        )
    if "train" in splits and "val" not in splits and source.val_fraction:
        train = splits["train"]
        is_val = choose_val_mask(train.ground_truth, duplicate_groups["train"], source)
        if is_val.any():
            splits |= {"train": train.take(np.flatnonzero(~is_val)), "val": train.take(np.flatnonzero(is_val))}
            grouping = f", grouped by {source.split_by}" if source.split_by else ""
            notes.append(
                f"The data has no validation split, so {is_val.sum():,} of its {len(is_val):,} training images "
                f"were made one (seed {source.split_seed}{grouping})."
            )
        elif len(is_val) > 1:
            cause = f"has no validation split, and its {len(is_val):,} training images are all versions of one image"
            findings.add(FindingKind.REFUSED, root, f"{cause}. Add other images, or a val split.")
    elif "val" in splits and (unused := _list_holdout_options(source)):
        notes.append(f"The data has its own validation split, so these had no effect: {', '.join(unused)}.")
    splits = {split: splits[split] for split in get_args(Split) if split in splits}
    _report_absent_classes(categories, splits, root, findings)
    return DatasetScan(format, categories, splits, notes + findings.format_notes(), source, class_mapping)


def _list_holdout_options(source: Source) -> list[str]:
    """Return the non-default options that configure a generated val split."""
    options = source.model_dump(include={"val_fraction", "split_seed", "split_by"}, exclude_defaults=True)
    return ["--" + name.replace("_", "-") for name, value in options.items() if value]


def _report_duplicates(splits: dict[Split, SplitData], findings: Findings) -> dict[Split, np.ndarray]:
    """Add findings for duplicates and leaks, and return each split's ids of the groups that must not be split."""
    image_infos = [image_info for split_data in splits.values() for image_info in split_data.get_decoded_images()]
    ground_truth = GroundTruth.concatenate([split_data.ground_truth for split_data in splits.values()])
    image_splits = [split for split, split_data in splits.items() for _ in split_data.image_infos]
    duplicates = find_duplicates(ground_truth, image_infos).tolist()
    groups = join_groups(duplicates, find_roboflow_variants(ground_truth.files).tolist())
    first_by_duplicate: dict[int, int] = {}
    first_by_group: dict[int, int] = {}
    for image_index, (split, duplicate, group) in enumerate(
        zip(image_splits, duplicates, groups.tolist(), strict=True)
    ):
        first_copy = first_by_duplicate.setdefault(duplicate, image_index)
        first_related = first_by_group.setdefault(group, image_index)
        if image_splits[first_copy] == split != image_splits[first_related]:
            other, relation = first_related, "has the same Roboflow original as"
        elif first_copy != image_index:
            is_identical = image_infos[first_copy].digest == image_infos[image_index].digest
            other, relation = first_copy, "is the same as" if is_identical else "looks the same as"
        else:
            continue
        kind = FindingKind.DUPLICATE if image_splits[other] == split else FindingKind.LEAK
        message = f"in {split} {relation} {ground_truth.files[other]} in {image_splits[other]}"
        findings.add(kind, image_infos[image_index].path, message)
    return {split: groups[np.array(image_splits) == split] for split in splits}


def _find_leaked_images(duplicate_groups: dict[Split, np.ndarray]) -> np.ndarray:
    """Return the (N,) mask of the training images whose group has an image in another split."""
    held_out = [group for split, groups in duplicate_groups.items() if split != "train" for group in groups.tolist()]
    return np.isin(duplicate_groups["train"], held_out)


def _report_pixel_losses(splits: dict[Split, SplitData], findings: Findings) -> None:
    for split_data in splits.values():
        for image_info in split_data.get_decoded_images():
            if image_info.losses:
                findings.add(FindingKind.PIXEL_LOSS, image_info.path, "; ".join(image_info.losses))


def _report_absent_classes(
    categories: list[Category], splits: dict[Split, SplitData], root: Path, findings: Findings
) -> None:
    """Report the classes without boxes in each split. A crowd region is neither trained on nor scored."""
    ground_truths = {split: split_data.ground_truth for split, split_data in splits.items()}
    present = {split: set(item.labels[~item.crowd].tolist()) for split, item in ground_truths.items()}
    for split, ground_truth in ground_truths.items():
        crowd_labels = set(ground_truth.labels[ground_truth.crowd].tolist())
        if not present[split]:
            kind = FindingKind.REFUSED if split == "train" else FindingKind.NO_BOXES
            findings.add(kind, root, f"has no boxes in {split}" + (", only crowd regions" if crowd_labels else ""))
            continue
        absent_names = []
        for label in sorted(set(range(len(categories))) - present[split]):
            name = categories[label].name
            if split == "train" and label in crowd_labels:
                findings.add(FindingKind.UNTRAINED_CLASS, root, f"'{name}' has no box in train, only crowd regions")
            elif split == "train" and any(label in labels for labels in present.values()):
                findings.add(FindingKind.UNTRAINED_CLASS, root, f"'{name}' is scored but has no box in train")
            else:
                absent_names.append(name)
        if absent_names:
            message = f"{split} has no boxes of: {format_names(absent_names, 100)}"
            findings.add(FindingKind.ABSENT_CLASS, root, message)


def _report_unused_images(listings: list[FileListing], splits: dict[Split, SplitData], findings: Findings) -> None:
    known_paths = {image_info.path for split_data in splits.values() for image_info in split_data.get_decoded_images()}
    known_paths |= {finding.file for finding in findings.by_kind[FindingKind.DAMAGED_IMAGE]}
    unused = defaultdict(list)
    for path in sorted({path for listing in listings for path in listing.images.values()} - known_paths):
        unused[Path(path).parent].append(Path(path).name)
    for directory, names in unused.items():
        findings.add(FindingKind.UNUSED, directory, f"has images that are in no split: {format_names(names, 3)}")
