"""Reporting of the files under a source that no split uses."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings, format_names
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.sniffing import identify_unsupported_format

EXTERNAL_LINK_MESSAGE = "leads out of the given directories. Give --follow-links to follow it."
_SUPPORTED_FORMATS = "COCO, VOC, YOLO, CVAT XML, LabelMe JSON, TensorFlow CSV, VisDrone or KITTI"
_SAMPLED_FILE_COUNT = 5


def report_unused_files(listing: FileListing, used_paths: set[str], findings: Findings) -> None:
    """Report the links, hidden files and annotation files of `listing` that are not among `used_paths`."""
    for link in dict.fromkeys(listing.external_links):
        findings.add(FindingKind.LINK, link, EXTERNAL_LINK_MESSAGE)
    for path, reason in listing.skipped.items():
        findings.add(FindingKind.UNUSED, path, reason)
    # A declaration without splits is used as a class list.
    used_paths = used_paths | {str(item.path) for item in listing.declarations if not item.entries}
    unused_paths = [path for path in listing.annotations.values() if path not in used_paths]
    for (directory, _), paths in _group_similar_files(unused_paths).items():
        format_name = _identify_format(paths)
        description = f"{format_name} files, which are not read" if format_name else "files that no split uses"
        findings.add(
            FindingKind.UNUSED, directory, f"has {description}: {format_names(map(posixpath.basename, paths), 3)}"
        )


def check_unsupported_formats(listing: FileListing) -> None:
    """Raise an error that names the formats without a reader that `listing` has, if there are any."""
    groups = _group_similar_files([*listing.annotations.values(), *listing.other_files.values()])
    paths_by_format = {name: paths for paths in reversed(groups.values()) if (name := _identify_format(paths))}
    if paths_by_format:
        found = format_names(f"{name} ({posixpath.basename(paths[0])})" for name, paths in paths_by_format.items())
        cause = f"has {found}, which cannot be read as annotations. Export the dataset as {_SUPPORTED_FORMATS}."
        raise FileError(listing.source_file or listing.root, cause)


def build_no_annotations_error(listing: FileListing) -> FileError:
    other_files = f" and {format_names(listing.annotations, 4)}" if listing.annotations else ""
    return FileError(
        listing.root,
        f"contains no {_SUPPORTED_FORMATS} annotations, only {len(listing.images):,} images{other_files}. "
        "Pass the directory that contains both the images and their annotations, or its data.yaml.",
    )


def _group_similar_files(paths: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[posixpath.dirname(path), posixpath.splitext(path)[1].lower()].append(path)
    return groups


def _identify_format(paths: list[str]) -> str | None:
    try:
        return next(filter(None, map(identify_unsupported_format, paths[:_SAMPLED_FILE_COUNT])), None)
    except FileError:
        return None
