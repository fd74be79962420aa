"""Logic shared by the formats that have one label file per image."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from detlab_pipelines.errors import FileError
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import ImageRecord, infer_split
from detlab_pipelines.formats.files import FileTooLargeError, read_text
from detlab_pipelines.formats.image_index import ImageIndex, ImageQuery, PathKey, get_path_key, strip_image_suffix
from detlab_pipelines.formats.listing import FileListing

IMAGE_SET_FILE = re.compile(r"(|.*/)imagesets/(main/)?[^/]+\.txt", re.IGNORECASE)
# Where Ultralytics and YOLOv5 save predictions, in the format of labels and often beside copies of the images.
_PREDICTION_DIRECTORY = re.compile(r"(^|/)runs/(detect|segment|pose|obb|val|test|predict-seg|val-seg)/[^/]+/labels$")


@dataclass
class LabelDirectory:
    """The label files in one directory, matched to images by their stems."""

    name: str
    records: dict[str, ImageRecord]  # by the label file's name
    group: str
    is_optional: bool = False
    unlabeled: list[ImageRecord] = field(default_factory=list)  # the other images in its image directories

    def get_image_names(self) -> set[str]:
        return {record.file for record in self.records.values() if record.path}

    def list_files(self) -> list[str]:
        return [record.annotation_path for record in self.records.values()]


class LabelRow(NamedTuple):
    image_index: int
    line: int
    text: str

    def describe(self) -> str:
        return f"line {self.line} ({self.text:.80})"


def get_stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def group_by_directory(names: Iterable[str]) -> dict[str, list[str]]:
    by_directory = defaultdict(list)
    for name in names:
        by_directory[posixpath.dirname(name)].append(name)
    return dict(by_directory)


def build_stem_queries(name: str, declared_name: str = "") -> list[ImageQuery]:
    """Return the queries for the image of the label file `name`, which may itself name it as `declared_name`."""
    stem = get_stem(name)
    queries = [ImageQuery(name, stem, any_suffix=True)]
    if strip_image_suffix(stem) != stem:  # a.png.txt
        queries.append(ImageQuery(name, stem))
    if declared_name:  # renaming a pair of files leaves it stale, so with another stem it is the last resort
        has_same_stem = get_path_key(strip_image_suffix(declared_name))[-1] == get_path_key(stem)[-1]
        queries.insert(0 if has_same_stem else len(queries), ImageQuery(name, declared_name))
    return queries


def build_label_record(name: str, listing: FileListing) -> ImageRecord:
    return ImageRecord(get_stem(name), listing.annotations[name], get_stem(name))


def build_unlabeled_record(image_name: str, listing: FileListing) -> ImageRecord:
    path = listing.images[image_name]
    return ImageRecord(get_stem(image_name), path, image_name, path=path, is_labeled=False)


def match_label_directory(directory: str, names: list[str], listing: FileListing, index: ImageIndex) -> LabelDirectory:
    records = {name: build_label_record(name, listing) for name in names}
    index.locate_images(list(records.values()), [build_stem_queries(name) for name in names])
    return LabelDirectory(directory, records, directory, _PREDICTION_DIRECTORY.search(directory) is not None)


def arrange_label_directories(
    directories: list[LabelDirectory], listing: FileListing, doubtful_names: Collection[str] = ()
) -> None:
    """Resolve `directories` that label the same images, and give each its unlabeled images.

    A directory with a lower rank becomes optional, and those with equal ranks become alternatives.
    """
    required = [directory for directory in directories if not directory.is_optional]
    ranks = {item.name: -1 if item.name in doubtful_names else _rank_position(item) for item in required}
    directory_by_image: dict[str, LabelDirectory] = {}
    for directory in sorted(required, key=lambda item: -ranks[item.name]):
        image_names = directory.get_image_names()
        shared_names = sorted(image_names & directory_by_image.keys())
        if 2 * len(shared_names) > len(image_names):
            conflicting = directory_by_image[shared_names[0]]
            directory.group, directory.is_optional = conflicting.group, ranks[directory.name] < ranks[conflicting.name]
        if not directory.is_optional:
            directory_by_image |= dict.fromkeys(image_names.difference(shared_names), directory)

    unlabeled = group_by_directory(name for name in listing.images if name not in directory_by_image)
    for directory in sorted(directories, key=lambda item: not item.is_optional):
        image_names = directory.get_image_names()
        # A label file that matches several images leaves them unused, not unlabeled.
        unmatched_stems = {get_path_key(record.file)[-1] for record in directory.records.values() if not record.path}
        get_names = unlabeled.get if directory.is_optional else unlabeled.pop
        directory.unlabeled = [
            build_unlabeled_record(name, listing)
            for image_directory in sorted(set(map(posixpath.dirname, image_names)))
            for name in get_names(image_directory, [])
            if name not in image_names and get_path_key(get_stem(name))[-1] not in unmatched_stems
        ]


def _rank_position(directory: LabelDirectory) -> int:
    """Count one for a path that mirrors its images' path, and one for naming a split."""
    name, record = next(((name, record) for name, record in directory.records.items() if record.path), ("", None))
    mirrors_images = record is not None and get_path_key(name)[:-1] == get_path_key(record.file)[:-1]
    return mirrors_images + bool(infer_split(directory.name))


def append_unlabeled_records(records: list[ImageRecord], unlabeled: list[ImageRecord]) -> list[ImageRecord]:
    """Return `records` and those of `unlabeled` that no label file turned out to name."""
    labeled_paths = {record.path for record in records}
    return records + [record for record in unlabeled if record.path not in labeled_paths]


def build_stem_lookup(names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that maps a line of an image set to the one label file among `names` that it identifies."""
    by_key_suffix: dict[PathKey, list[str]] = defaultdict(list)
    for name in names:
        key = get_path_key(posixpath.splitext(name)[0])
        for start in range(len(key)):
            by_key_suffix[key[start:]].append(name)

    def find_label_file(line: str) -> str | None:
        line = line.strip('"')
        for stem in dict.fromkeys([line, strip_image_suffix(line.removesuffix(".xml"))]):
            key = get_path_key(stem)
            matches = next(filter(None, (by_key_suffix.get(key[start:]) for start in range(len(key)))), [])
            if len(matches) > 1:
                matches = [name for name in matches if f"/{posixpath.splitext(name)[0]}".endswith(f"/{stem}")]
            if len(matches) == 1:
                return matches[0]
        return None

    return find_label_file


def parse_label_files[Document](
    records: list[ImageRecord], parse: Callable[[str], Document], findings: Findings
) -> Iterator[tuple[int, Document]]:
    """Yield the index and parsed label file of each of `records`. Report and mark those that cannot be parsed."""
    for image_index, record in enumerate(records):
        if not (record.is_labeled and record.is_readable) or record.is_listed_only:
            continue
        try:
            document = parse(record.annotation_path)
        except FileTooLargeError:
            raise
        except FileError as error:
            findings.add(FindingKind.BAD_ANNOTATION, error.file, error.cause)
            record.is_readable = False
        else:
            yield image_index, document


def read_label_rows(records: list[ImageRecord], findings: Findings) -> list[LabelRow]:
    return [
        LabelRow(image_index, line, text)
        for image_index, content in parse_label_files(records, read_text, findings)
        for line, text in enumerate(map(str.strip, content.splitlines()), 1)
        if text and not text.startswith("#")
    ]
