"""Detection of a source's annotation format, and assignment of its annotation sets to splits."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import Findings, format_names
from detlab_pipelines.formats import coco, csv_table, cvat, labelme, text_layout, voc
from detlab_pipelines.formats.annotation_set import AnnotationSet, infer_split
from detlab_pipelines.formats.files import is_empty_file
from detlab_pipelines.formats.image_index import ImageIndex
from detlab_pipelines.formats.listing import FileListing, is_annotation_file
from detlab_pipelines.formats.unused_files import (
    EXTERNAL_LINK_MESSAGE,
    build_no_annotations_error,
    check_unsupported_formats,
    report_unused_files,
)
from detlab_pipelines.formats.yolo_declared import check_undeclared_layout, find_declared_sets
from detlab_pipelines.ground_truth import Split
from detlab_pipelines.source import Format, Source

_FINDERS: dict[Format, Callable[[FileListing, ImageIndex], Iterator[AnnotationSet]]] = {
    "coco": coco.find_annotation_sets,
    "voc": voc.find_annotation_sets,
    "cvat": cvat.find_annotation_sets,
    "labelme": labelme.find_annotation_sets,
    "csv": csv_table.find_annotation_sets,
    **dict.fromkeys(("yolo", "visdrone", "kitti", "xywh", "xyxy"), text_layout.find_annotation_sets),
}


@dataclass(frozen=True)
class SplitAssignment:
    """An annotation set and the split that it is assigned to."""

    split: Split
    annotation_set: AnnotationSet
    origin: Path  # for messages
    excludes_val: bool = False  # True for a trainval set that is used as train


class _DiscoveredSets(NamedTuple):
    root: Path
    declared: list[AnnotationSet]
    inferred: list[AnnotationSet]  # beside declared sets, these are only for --use


def assign_splits(source: Source, listings: list[FileListing], findings: Findings) -> tuple[str, list[SplitAssignment]]:
    """Return the detected format ("coco+yolo" for mixed sources) and the split assignments for `listings`."""
    discovered = [_discover_sets(listing, source, len(listings) == 1, findings) for listing in listings]
    if source.use:
        assignments = [assignment for rule in source.use for assignment in _assign_by_rule(rule, discovered)]
    else:
        assignments = []
        for root, declared, inferred in discovered:
            assignments += [SplitAssignment(cast(Split, item.split), item, root / item.name) for item in declared]
            required = [item for item in inferred if not item.is_optional]
            assignments += _assign_by_name(root, required, _infer_root_split(root, required, len(listings) == 1))
    used_paths = {path for assignment in assignments for path in assignment.annotation_set.files}
    for listing in listings:
        report_unused_files(listing, used_paths, findings)
    formats = dict.fromkeys((declared + inferred)[0].format for _, declared, inferred in discovered)
    return "+".join(formats), assignments


def _discover_sets(listing: FileListing, source: Source, is_only_source: bool, findings: Findings) -> _DiscoveredSets:
    index = ImageIndex(listing)
    is_declaration = listing.source_file is not None and not is_annotation_file(listing.source_file)

    def find_sets(format: Format) -> list[AnnotationSet]:
        return [item for item in _FINDERS[format](listing, index) if item.format == format]

    def is_usable(annotation_sets: list[AnnotationSet]) -> bool:
        return any(source.use or not item.is_optional for item in annotation_sets)

    if source.format not in (None, "yolo") and not is_declaration and is_usable(inferred := find_sets(source.format)):
        return _DiscoveredSets(listing.root, [], inferred)
    if declared := find_declared_sets(listing, index, Findings() if source.use else findings):
        by_format = {"yolo": declared}
        inferred = find_sets("yolo") if source.use else []
    else:
        by_format = defaultdict(list)
        if (is_declaration or source.format == "yolo") and is_usable(yolo_sets := find_sets("yolo")):
            by_format["yolo"] = yolo_sets
        elif not is_declaration:
            for find_annotation_sets in dict.fromkeys(_FINDERS.values()):
                for annotation_set in find_annotation_sets(listing, index):
                    by_format[annotation_set.format].append(annotation_set)
        required = {name: sets for name, sets in by_format.items() if not all(item.is_optional for item in sets)}
        by_format = required or (by_format if source.use else {})
        inferred = next(iter(by_format.values()), [])
    _check_detected_formats(listing, by_format, source.format if is_only_source else None)
    if not declared and not source.use and "yolo" in by_format:
        check_undeclared_layout(listing, [item for item in inferred if not item.is_optional])
    if not source.use and by_format.keys() & {"csv", "cvat"}:
        _check_unrecognized_files(listing, ".csv" if "csv" in by_format else ".xml", inferred)
    return _DiscoveredSets(listing.root, declared, inferred)


def _check_unrecognized_files(listing: FileListing, suffix: str, annotation_sets: list[AnnotationSet]) -> None:
    """Raise for a damaged file that names a split. It cannot be recognized by content, so the split would be lost."""
    lacks_val = all(item.split != "val" for item in annotation_sets)
    recognized_paths = {path for item in annotation_sets for path in item.files}
    for name in listing.filter_annotations(suffix):
        path, split = listing.annotations[name], infer_split(name)
        if split and is_empty_file(path):
            raise FileError(path, "is empty. Export it again, or remove it.")
        if split == "val" and lacks_val and path not in recognized_paths:
            raise FileError(path, f"is not in the format of {annotation_sets[0].name}. Correct it, or remove it.")


def _check_detected_formats(
    listing: FileListing, by_format: dict[str, list[AnnotationSet]], requested: Format | None
) -> None:
    if not by_format:
        if listing.external_links:
            raise FileError(listing.external_links[0], EXTERNAL_LINK_MESSAGE)
        check_unsupported_formats(listing)
        check_undeclared_layout(listing, [])
        raise build_no_annotations_error(listing)
    summary = "; ".join(
        f"{format} ({format_names((item.name or '.' for item in annotation_sets), 3)})"
        for format, annotation_sets in by_format.items()
    )
    if by_format.keys() == {"xywh", "xyxy"}:
        raise FileError(
            listing.root,
            "has label rows that can be read as `class x y width height` or as `class x1 y1 x2 y2`. "
            "Choose with --format xywh or --format xyxy.",
        )
    if len(by_format) > 1:
        raise FileError(listing.root, f"contains annotations in several formats: {summary}. Choose one with --format.")
    if requested and requested not in by_format:
        raise FileError(listing.root, f"contains no {requested} annotations, only {summary}. Omit --format.")


def _assign_by_rule(rule: str, discovered: list[_DiscoveredSets]) -> list[SplitAssignment]:
    split, _, name = rule.partition("=")
    suffix = "/" + re.sub(r"\.(json|txt|xml|csv)$", "", name.strip("/").casefold())
    pattern = re.compile(rf"{re.escape(suffix)}(\.json|\.txt|\.xml|\.csv|/|$)")
    assignments = []
    for root, declared, inferred in discovered:
        # The most specific kind of match wins: a declared key, a declared path, a required set, an optional set.
        tiers = (declared, [item for item in inferred if not item.is_optional], inferred)
        matches = [[item for item in declared if name in item.aliases]] + [
            [item for item in tier if pattern.search(f"/{root.name}/{item.name}".casefold())] for tier in tiers
        ]
        assignments += [
            SplitAssignment(cast(Split, split), item, root / item.name) for item in next(filter(None, matches), [])
        ]
    if not assignments:
        available = format_names(
            posixpath.join(root.name, item.name)
            for root, declared, inferred in discovered
            for item in declared + inferred
        )
        raise FileError(discovered[0].root, f"has no annotation set that matches --use {rule}. Available: {available}.")
    return assignments


def _infer_root_split(root: Path, annotation_sets: list[AnnotationSet], is_only_source: bool) -> str | None:
    """Return the split that the source directory's own name gives, as in `--data export/valid`.

    A longer name, such as VisDrone2019-DET-val, counts only among several sources, or for VisDrone.
    """
    allows_prefix = not is_only_source or any(item.format == "visdrone" for item in annotation_sets)
    match = re.fullmatch(r"(.*[-_ ])?([A-Za-z]+)\d*", root.name)
    return infer_split(root.name) if match and infer_split(match[2]) and (allows_prefix or not match[1]) else None


def _assign_by_name(root: Path, annotation_sets: list[AnnotationSet], root_split: str | None) -> list[SplitAssignment]:
    groups: dict[str, dict[str | None, list[AnnotationSet]]] = defaultdict(lambda: defaultdict(list))
    for annotation_set in annotation_sets:
        groups[annotation_set.group][annotation_set.split].append(annotation_set)
    has_named_split = any(annotation_set.split for annotation_set in annotation_sets)

    def build_ambiguity_error(candidates: list[AnnotationSet], reason: str) -> FileError:
        example = f"--use train={candidates[0].name or root.name}"
        names = format_names(annotation_set.name or "." for annotation_set in candidates)
        return FileError(root, f"has {names}, and {reason}. Select the splits, as in: {example} --use val=NAME")

    assignments = []
    for by_split in groups.values():
        unnamed, trainval = by_split.pop(None, []), by_split.pop("trainval", [])
        if "train" not in by_split:  # otherwise these are left unused
            if trainval:
                by_split["trainval"] = trainval
            elif unnamed and has_named_split:
                reason = f"the name of {unnamed[0].name or '.'} does not identify a split"
                raise build_ambiguity_error(annotation_sets, reason)
            elif unnamed:
                by_split[root_split or "train"] = unnamed
        for split, candidates in by_split.items():
            if len(candidates) > 1:
                raise build_ambiguity_error(candidates, f"each could be the {split} split")
            target_split = cast(Split, "train" if split == "trainval" else split)
            assignments.append(
                SplitAssignment(
                    target_split, candidates[0], root / candidates[0].name, excludes_val=split == "trainval"
                )
            )
    return assignments
