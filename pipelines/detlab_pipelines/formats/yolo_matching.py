"""Matching of declared entries to images, and of images to label files, as Ultralytics and Darknet do it."""

import posixpath
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from detlab_pipelines.formats.annotation_set import ImageRecord, infer_split
from detlab_pipelines.formats.declaration import Declaration, DeclaredEntry, list_label_directories, resolve_image_list
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery, get_path_key
from detlab_pipelines.formats.label_files import build_unlabeled_record, get_stem, group_by_directory
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.sniffing import classify_text_file


class LabelMatcher:
    def __init__(self, listing: FileListing, index: ImageIndex) -> None:
        self.listing, self._index = listing, index
        self._labels_by_tool: dict[bool, dict[str, str]] = {}

    @cached_property
    def _names_by_path(self) -> dict[str, str]:
        return {path: name for name, path in self.listing.images.items()}

    @cached_property
    def _sorted_paths(self) -> list[str]:
        return sorted(self._names_by_path)

    @cached_property
    def _text_files_by_directory(self) -> dict[str, list[str]]:
        return group_by_directory(self.listing.annotations[name] for name in self.listing.filter_annotations(".txt"))

    def build_records(self, declaration: Declaration) -> dict[DeclaredEntry, list[ImageRecord]]:
        labels = self.match_labels(declaration.is_darknet)
        records_by_entry: dict[DeclaredEntry, list[ImageRecord]] = {}
        used_paths: dict[str, set[str]] = defaultdict(set)  # by split, whose entries may overlap
        for entry in dict.fromkeys(declaration.entries):
            image_paths, missing = self._list_images(entry, declaration)
            records = [self._build_record(path, labels) for path in image_paths if path not in used_paths[entry.split]]
            used_paths[entry.split].update(image_paths)
            if records or missing or not image_paths:
                records_by_entry[entry] = records + missing
        return records_by_entry

    def match_labels(self, is_darknet: bool) -> dict[str, str]:
        """Return the label file's path for each image path that has one."""
        if is_darknet not in self._labels_by_tool:
            self._labels_by_tool[is_darknet] = self._match_labels(is_darknet)
        return self._labels_by_tool[is_darknet]

    def list_orphan_labels(self, records: list[ImageRecord], declaration: Declaration) -> list[str]:
        """Return the label files in the label directories of `records` that belong to no image."""
        directories = {posixpath.dirname(record.annotation_path) for record in records if record.is_labeled}
        paths = {path for directory in directories for path in self._text_files_by_directory.get(directory, ())}
        orphans = paths.difference(self.match_labels(declaration.is_darknet).values())
        return [path for path in sorted(orphans) if classify_text_file(path) == "yolo"]

    def _match_labels(self, is_darknet: bool) -> dict[str, str]:
        label_names = {self.listing.annotations[name]: name for name in self.listing.filter_annotations(".txt")}
        labels_by_stem = {path[: -len(".txt")]: path for path in label_names}
        labels: dict[str, str] = {}
        unlabeled_directories = set()
        for directory, image_paths in group_by_directory(self._names_by_path).items():
            for label_directory in list_label_directories(directory, is_darknet):
                matches = {
                    path: label
                    for path in image_paths
                    for stem in (posixpath.basename(path), get_stem(path))  # a.png.txt, or preferably a.txt
                    if (label := labels_by_stem.get(f"{label_directory}/{stem}"))
                }
                if matches:
                    labels |= matches
                    break
            else:
                unlabeled_directories.add(directory)
        # The rest may differ in letter case, or have directories such as imgs/ and annotations/.
        label_directories = set(map(posixpath.dirname, labels.values()))
        remaining = defaultdict(list)
        for path in sorted(label_names.keys() - labels.values()):
            remaining[get_path_key(label_names[path][: -len(".txt")])].append(path)
        for path in self._names_by_path.keys() - labels.keys() if remaining else ():
            candidates = [
                label
                for label in remaining.get(get_path_key(posixpath.splitext(self._names_by_path[path])[0]), ())
                if posixpath.dirname(path) in unlabeled_directories or posixpath.dirname(label) in label_directories
            ]
            if len(candidates) == 1 and classify_text_file(candidates[0]) in ("yolo", "empty"):
                labels[path] = candidates[0]
        return labels

    def _list_images(self, entry: DeclaredEntry, declaration: Declaration) -> tuple[list[str], list[ImageRecord]]:
        """Return the paths of the images of `entry`, and a record for each listed image that was not found."""
        if entry.path is None:
            return [], []
        if entry.path.is_dir():
            start, stop = (bisect_left(self._sorted_paths, f"{entry.path}{end}") for end in "/0")  # "0" follows "/"
            return self._sorted_paths[start:stop], []
        lines = resolve_image_list(entry.path, declaration)
        paths = {line: path for line, path in lines.items() if path in self._names_by_path}
        unresolved = [
            ImageRecord(line, str(entry.path), line, is_listed_only=True) for line in lines if line not in paths
        ]
        if unresolved:
            list_name = entry.path.relative_to(self.listing.root, walk_up=True).as_posix()
            self._index.locate_images(
                unresolved, [[ImageQuery(list_name, record.file.strip('"'))] for record in unresolved]
            )
        missing = []
        for record in unresolved:
            if record.path and _is_same_image(str(record.id), lines[str(record.id)], record):
                paths[str(record.id)] = record.path
            else:
                missing.append(replace(record, file=str(record.id), path=None))
        return list(dict.fromkeys(paths.values())), missing

    def _build_record(self, path: str, labels: dict[str, str]) -> ImageRecord:
        record = build_unlabeled_record(self._names_by_path[path], self.listing)
        if path in labels:
            record.annotation_path, record.is_labeled = labels[path], True
        return record


def _is_same_image(line: str, expected_path: str | None, match: ImageRecord) -> bool:
    """Return whether `match`, found by its name, is the image of `line` rather than one of another directory."""
    if expected_path:
        return posixpath.dirname(expected_path) == posixpath.dirname(match.path or "")
    splits = {infer_split(posixpath.dirname(path.replace("\\", "/"))) for path in (line, match.file)}
    return len(splits - {None}) < 2
