"""The annotation sets of a dataset whose data.yaml or obj.data declares its splits."""

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings, format_names
from detlab_pipelines.formats.annotation_set import AnnotationSet, ImageRecord, RawAnnotations
from detlab_pipelines.formats.declaration import Declaration, DeclaredEntry
from detlab_pipelines.formats.image_index import ImageIndex
from detlab_pipelines.formats.label_files import get_stem, group_by_directory
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.yolo import read_yolo_labels
from detlab_pipelines.formats.yolo_matching import LabelMatcher
from detlab_pipelines.formats.yolo_schema import SchemaFinder


@dataclass
class _DeclaredDataset:
    declaration: Declaration
    records: dict[DeclaredEntry, list[ImageRecord]]

    @cached_property
    def image_paths(self) -> set[str]:
        return {record.path for records in self.records.values() for record in records if record.path}

    def has_labels(self) -> bool:
        return any(record.path and record.is_labeled for records in self.records.values() for record in records)

    def is_equivalent(self, other: _DeclaredDataset) -> bool:
        return self._summarize() == other._summarize()

    def _summarize(self) -> object:
        images = {(entry.split, record.path) for entry, records in self.records.items() for record in records}
        return images, self.declaration.class_names, self.declaration.keypoint_shape


def find_declared_sets(listing: FileListing, index: ImageIndex, findings: Findings) -> list[AnnotationSet]:
    """Return one set per declared directory or list, or none if no declaration leads to a labeled image."""
    matcher, schemas = LabelMatcher(listing, index), SchemaFinder(listing)
    datasets = [
        _DeclaredDataset(declaration, matcher.build_records(declaration))
        for declaration in listing.declarations
        if any(entry.path for entry in declaration.entries)
    ]
    selected = _select_datasets([dataset for dataset in datasets if dataset.has_labels()], listing)
    annotation_sets = []
    for dataset in selected:
        declaration = dataset.declaration
        declaration.raise_for_error()
        _report_mismatches(dataset, selected, matcher, findings)
        for entry, records in dataset.records.items():
            if entry.path is None and (entry.split == "test" or (declaration.is_darknet and entry.split == "val")):
                continue  # neither tool needs these to train
            origin = entry.path or declaration.root / entry.text
            name = origin.relative_to(listing.root, walk_up=True).as_posix()
            files = [str(path) for path in (declaration.path, declaration.class_list_path, entry.path) if path]
            files += [record.annotation_path for record in records]
            orphans = matcher.list_orphan_labels(records, declaration) if entry.path and entry.path.is_dir() else []
            for path in orphans:  # both tools start from the images, so these do not count as bad items
                findings.add(FindingKind.MISSING_IMAGE, path, f"the image {get_stem(path)} was not found")
            files += orphans
            read = partial(_read_entry, declaration, entry, records, schemas)
            aliases = (entry.key, entry.split, entry.text)
            annotation_sets.append(AnnotationSet("yolo", name, name, entry.split, read, files, aliases=aliases))
    return annotation_sets


def check_undeclared_layout(listing: FileListing, annotation_sets: list[AnnotationSet]) -> None:
    """Raise if the YOLO labels of `annotation_sets` have a declaration of splits that leads to none of them."""
    schemas = SchemaFinder(listing)
    for directory in [listing.root / item.name for item in annotation_sets] or [listing.root]:
        for declaration in schemas.list_related_declarations(directory):
            declaration.raise_for_error()
            if declaration.entries:
                entries = format_names(
                    f"`{entry.key}: {entry.text}` {'has no label file' if entry.path else 'does not exist'}"
                    for entry in declaration.entries
                )
                hint = ", or select the directories with --use" if annotation_sets else ""
                raise FileError(declaration.path, f"leads to no labeled image: {entries}. Correct its paths{hint}.")


def _select_datasets(datasets: list[_DeclaredDataset], listing: FileListing) -> list[_DeclaredDataset]:
    """Return the outermost of `datasets`. Those in separate directories, with separate images, are combined."""
    selected: list[_DeclaredDataset] = []
    for dataset in sorted(datasets, key=lambda item: len(item.declaration.path.parts)):
        path = dataset.declaration.path
        conflicts = [
            other
            for other in selected
            if path.is_relative_to(other.declaration.path.parent)
            or not dataset.image_paths.isdisjoint(other.image_paths)
        ]
        if not conflicts:
            if not selected or all(image.startswith(f"{path.parent}/") for image in dataset.image_paths):
                selected.append(dataset)
        elif len(path.parts) == len(conflicts[0].declaration.path.parts) and not dataset.is_equivalent(conflicts[0]):
            names = " and ".join(
                str(item.declaration.path.relative_to(listing.root)) for item in (conflicts[0], dataset)
            )
            raise FileError(listing.root, f"has {names}, which declare different splits or classes. Pass one of them.")
    return selected


def _report_mismatches(
    dataset: _DeclaredDataset, selected: list[_DeclaredDataset], matcher: LabelMatcher, findings: Findings
) -> None:
    declaration, listing = dataset.declaration, matcher.listing
    for entry in declaration.entries:
        if entry.path is None or entry.is_respelled:
            outcome = f"is read as {entry.path}" if entry.path else "does not exist"
            findings.add(FindingKind.DECLARATION, declaration.path, f"`{entry.key}: {entry.text}` {outcome}")
    # A declaration excludes files of its own dataset on purpose. Labeled images elsewhere may be the intended data.
    common_directory = posixpath.commonpath([*map(posixpath.dirname, dataset.image_paths)])
    is_external = not any(path.startswith(f"{listing.root}/") for path in dataset.image_paths)
    if dataset is not selected[0] or not (is_external or declaration.path.parent != listing.root):
        return
    declared_directories = tuple(
        f"{directory}/"
        for item in selected
        for directory in ([common_directory] if is_external else [item.declaration.path.parent, item.declaration.root])
    )
    used_paths = set().union(*(item.image_paths for item in selected))
    other_paths = [
        path
        for path in matcher.match_labels(declaration.is_darknet)
        if path not in used_paths and not path.startswith(declared_directories)
    ]
    if other_paths:
        directories = format_names(group_by_directory(other_paths), 3)
        message = f"declares the images under {common_directory}, so the labeled images in {directories} are not used"
        findings.add(FindingKind.DECLARATION, declaration.path, message)


def _read_entry(
    declaration: Declaration,
    entry: DeclaredEntry,
    records: list[ImageRecord],
    schemas: SchemaFinder,
    findings: Findings,
    with_extremes: bool,
) -> RawAnnotations:
    if entry.path is None:
        hint = ", or remove it to hold out part of train" if entry.split == "val" else ""
        raise FileError(declaration.path, f"`{entry.key}: {entry.text}` does not exist. Correct the path{hint}.")
    if not records and entry.split != "test":
        raise FileError(declaration.path, f"`{entry.key}: {entry.text}` has no images")
    label_paths = [record.annotation_path for record in records if record.path and record.is_labeled]
    schema = schemas.get_declared_schema(declaration, Path(label_paths[0]).parent if label_paths else entry.path)
    return read_yolo_labels([replace(record) for record in records], schema, entry.path, findings)
