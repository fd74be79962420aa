"""Inference of the annotation sets among text files, for datasets that declare no splits."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import cast

from detlab_pipelines.findings import Findings
from detlab_pipelines.formats.annotation_set import AnnotationSet, ImageRecord, RawAnnotations, infer_split
from detlab_pipelines.formats.files import read_text, split_lines
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery, strip_image_suffix
from detlab_pipelines.formats.label_files import (
    IMAGE_SET_FILE,
    LabelDirectory,
    arrange_label_directories,
    build_stem_lookup,
    build_unlabeled_record,
    get_stem,
    group_by_directory,
    match_label_directory,
)
from detlab_pipelines.formats.listing import FileListing
from detlab_pipelines.formats.pixel_rows import list_possible_box_formats, read_pixel_labels
from detlab_pipelines.formats.sniffing import TextKind, classify_text_file, read_first_row
from detlab_pipelines.formats.yolo import read_yolo_labels
from detlab_pipelines.formats.yolo_schema import SchemaFinder
from detlab_pipelines.source import Format

_LABEL_KINDS: tuple[TextKind, ...] = ("yolo", "visdrone", "kitti", "named boxes")
_LABEL_DIRECTORY = re.compile(r"(^|/)(labels?|label_2|annotations?)(/|$)", re.IGNORECASE)
_SAMPLED_FILE_COUNT = 25


def find_annotation_sets(listing: FileListing, index: ImageIndex) -> Iterator[AnnotationSet]:
    layout = _TextLayout(listing, index)
    for kind, directories in layout.directories_by_kind.items():
        formats = [cast(Format, kind)]
        if kind == "named boxes":
            formats = list_possible_box_formats([record for item in directories for record in item.records.values()])
        for format in formats:
            yield from layout.build_sets(format, directories)


class _TextLayout:
    def __init__(self, listing: FileListing, index: ImageIndex) -> None:
        self._listing, self._index, self._schemas = listing, index, SchemaFinder(listing)
        self._get_kind: Callable[[str], TextKind] = cache(lambda name: classify_text_file(listing.annotations[name]))
        class_lists = set(map(str, self._schemas.class_list_paths))
        self._names = [
            name for name in listing.filter_annotations(".txt") if listing.annotations[name] not in class_lists
        ]

    @cached_property
    def directories_by_kind(self) -> dict[TextKind, list[LabelDirectory]]:
        """The label directories, by the kind of rows that most of their files have."""
        by_kind: dict[TextKind, list[LabelDirectory]] = defaultdict(list)
        for directory_name, names in group_by_directory(self._names).items():
            directory = match_label_directory(directory_name, names, self._listing, self._index)
            by_kind[self._classify_directory(directory)].append(directory)
        # Empty or damaged label files have the format of the dataset's other labels.
        doubtful = [item for item in by_kind["empty"] if item.get_image_names()]
        doubtful += [
            item for item in by_kind["unknown"] if item.get_image_names() and _LABEL_DIRECTORY.search(item.name)
        ]
        label_kinds = [kind for kind in _LABEL_KINDS if by_kind[kind]]
        if label_kinds:
            by_kind[max(label_kinds, key=lambda kind: len(by_kind[kind]))] += doubtful
        elif any(_LABEL_DIRECTORY.search(item.name) for item in doubtful):
            label_kinds, by_kind["yolo"] = ["yolo"], doubtful
        for kind in label_kinds:
            has_images = any(item.get_image_names() for item in by_kind[kind])
            for directory in by_kind[kind]:
                directory.records = {
                    name: record
                    for name, record in directory.records.items()
                    if self._is_label_file(name, record, kind)
                }
                # Rows of numbers that match no image are labels only if their position says so.
                is_expected = _LABEL_DIRECTORY.search(directory.name) or (has_images and infer_split(directory.name))
                directory.is_optional |= not (directory.get_image_names() or is_expected or not self._listing.images)
            arrange_label_directories(by_kind[kind], self._listing, {item.name for item in doubtful})
        return {kind: by_kind[kind] for kind in label_kinds}

    def _classify_directory(self, directory: LabelDirectory) -> TextKind:
        names = [name for name, record in directory.records.items() if record.path] or list(directory.records)
        kinds: Counter[TextKind] = Counter(
            islice((kind for kind in map(self._get_kind, names) if kind != "empty"), _SAMPLED_FILE_COUNT)
        )
        label_count = sum(kinds[kind] for kind in _LABEL_KINDS)
        if label_count and label_count >= kinds["unsupported"]:
            return max(_LABEL_KINDS, key=lambda kind: kinds[kind])
        return kinds.most_common(1)[0][0] if kinds else "empty"

    def _is_label_file(self, name: str, record: ImageRecord, kind: TextKind) -> bool:
        if record.path and not infer_split(get_stem(name)):
            return True
        if record.path:  # train.txt may be the label of train.jpg, or an image list
            return self._get_kind(name) != "image list"
        return self._get_kind(name) == kind or (self._get_kind(name) == "empty" and not infer_split(get_stem(name)))

    def build_sets(self, format: Format, directories: list[LabelDirectory]) -> list[AnnotationSet]:
        labels = {name: record for item in directories if not item.is_optional for name, record in item.records.items()}
        class_lists = list(map(str, self._schemas.class_list_paths)) if format == "yolo" else []
        list_sets, listed_images = self._build_list_sets(format, labels, class_lists)
        directory_sets = []
        for item in directories:
            records, split = [*item.records.values(), *item.unlabeled], infer_split(item.name)
            # Beside image lists, a directory is a split only if its name says so and no list includes its images.
            is_superseded = bool(listed_images) and not (split and listed_images.isdisjoint(item.get_image_names()))
            read = partial(self._read_records, format, item.name, records)
            files = item.list_files() + class_lists
            directory_sets.append(
                AnnotationSet(format, item.name, item.group, split, read, files, item.is_optional or is_superseded)
            )
        return list_sets + directory_sets

    def _build_list_sets(
        self, format: Format, labels: dict[str, ImageRecord], class_lists: list[str]
    ) -> tuple[list[AnnotationSet], set[str]]:
        """Return a set for each list of images or of stems, and the images that the lists with a split include."""
        names = [name for name in self._names if name not in labels] if labels else []
        find_label_file = cache(lambda: build_stem_lookup(labels))
        labels_by_image = {record.file: record for record in labels.values() if record.path}
        records_by_list = {
            name: self._read_list(name, labels_by_image, lambda line: labels.get(find_label_file()(line) or ""))
            for name in names
            if self._is_image_list(name) or self._is_stem_list(name)
        }
        images = {name: {record.file for record in records if record.path} for name, records in records_by_list.items()}
        splits = {name: infer_split(name) for name in images if not images[name].isdisjoint(labels_by_image)}
        has_image_lists = any(split and self._is_image_list(name) for name, split in splits.items())
        train_images = set().union(*(images[name] for name, split in splits.items() if split in ("train", "trainval")))
        annotation_sets, groups = [], dict[str, str]()
        for name, records in records_by_list.items():
            split = infer_split(name)
            # KITTI's test.txt numbers the unlabeled images of testing/ as train.txt numbers those of training/.
            is_unusable = not self._is_image_list(name) and (
                has_image_lists or (split == "test" and not images[name].isdisjoint(train_images))
            )
            is_optional = not split or is_unusable or (name not in splits and bool(images[name]) and split == "test")
            # Lists that share images are alternatives.
            group = next((groups[image] for image in sorted(images[name]) if image in groups), posixpath.dirname(name))
            groups |= dict.fromkeys(() if is_optional else images[name], group)
            files = [self._listing.annotations[name], *(record.annotation_path for record in records), *class_lists]
            read = partial(self._read_records, format, name, records)
            annotation_sets.append(AnnotationSet(format, name, group, split, read, files, is_optional))
        if not groups:  # no list includes an image of this dataset
            annotation_sets = [replace(item, is_optional=True) for item in annotation_sets]
        return annotation_sets, set(groups)

    def _is_image_list(self, name: str) -> bool:
        """Return whether `name` lists file names. The stem of a.png.jpg only looks like one."""
        if self._get_kind(name) != "image list":
            return False
        row = read_first_row(self._listing.annotations[name]).strip('"')
        return self._index.has_stem(strip_image_suffix(row)) or not self._index.has_stem(row)

    def _is_stem_list(self, name: str) -> bool:
        is_image_set = IMAGE_SET_FILE.fullmatch(name)
        if not (is_image_set or (infer_split(get_stem(name)) and "imagesets/" not in name.lower())):
            return False
        row = read_first_row(self._listing.annotations[name])
        return self._get_kind(name) in ("unknown", "image list") and (
            self._index.has_stem(row) or bool(is_image_set and " " not in row)
        )

    def _read_list(
        self, name: str, labels_by_image: dict[str, ImageRecord], find_label: Callable[[str], ImageRecord | None]
    ) -> list[ImageRecord]:
        path, is_image_list = self._listing.annotations[name], self._is_image_list(name)
        lines = dict.fromkeys(line.strip('"') for line in split_lines(read_text(path)))
        listed = [ImageRecord(line, path, line, is_listed_only=True) for line in lines]
        queries = [[ImageQuery(name, line), ImageQuery(name, line, any_suffix=True)] for line in lines]
        self._index.locate_images(listed, queries)
        records = {}
        for line, record in zip(lines, listed, strict=True):
            if not is_image_list and (label := find_label(line)):
                record = label
            elif record.path:
                record = labels_by_image.get(record.file) or build_unlabeled_record(record.file, self._listing)
            records[record.path or line] = record
        return list(records.values())

    def _read_records(
        self, format: Format, name: str, records: list[ImageRecord], findings: Findings, with_extremes: bool
    ) -> RawAnnotations:
        records, origin = [replace(record) for record in records], self._listing.root / name
        if format != "yolo":
            return read_pixel_labels(format, records, findings)
        label_paths = (record.annotation_path for record in records if record.is_labeled and not record.is_listed_only)
        label_directory = Path(next(label_paths, origin)).parent
        return read_yolo_labels(records, self._schemas.find_schema(label_directory), origin, findings)
