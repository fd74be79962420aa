"""Matching of the image paths in annotations to listed files.

Those paths come from other machines, so they are only compared with listed names and never opened.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from detlab_pipelines.findings import format_names
from detlab_pipelines.formats.annotation_set import ImageRecord, infer_split
from detlab_pipelines.formats.listing import LISTED_IMAGE_SUFFIXES, FileListing

# Directories that name a file type and do not identify an image: a/labels/1.txt belongs to a/images/1.jpg.
_FILE_TYPE_DIRECTORY = re.compile(
    r"\.{0,2}|annotations?|anns?|labels?|xmls?|images?|imgs?|jpegimages|pngimages|(image|label)_2"
)
_MASK_FILE = re.compile(r"(^|/)(segmentation(class|object)\w*|masks?|panoptic_\w+)/.*\.(png|bmp|tiff?)$", re.IGNORECASE)

PathKey = tuple[str, ...]
MatchScore = tuple[int, int]  # (2 for the full path, 1 for some directories or 0 for the file name alone; affinity)


class ImageQuery(NamedTuple):
    annotation_name: str  # relative path of the annotation file
    path: str  # as written in the annotation
    any_suffix: bool = False  # `path` has no suffix, so any image suffix matches


class _IndexedImage(NamedTuple):
    name: str
    key: PathKey
    suffix: str


def get_path_key(path: str) -> PathKey:
    """Return the identifying directories and the stem of `path`, case-folded."""
    directory, _, stem = _normalize_path(path).rpartition("/")
    return (*_get_directory_key(directory), stem)


def strip_image_suffix(path: str) -> str:
    return posixpath.splitext(path)[0] if path.lower().endswith(LISTED_IMAGE_SUFFIXES) else path


class ImageIndex:
    def __init__(self, listing: FileListing) -> None:
        self._paths = listing.images

    @cached_property
    def _by_key_suffix(self) -> dict[PathKey, list[_IndexedImage]]:
        images = [
            _IndexedImage(name, get_path_key(stem), suffix.lower())
            for name in self._paths
            for stem, suffix in [posixpath.splitext(name)]
        ]
        # A directory holds segmentation masks if its name says so and its files are named after other images.
        mask_names = set(filter(_MASK_FILE.search, self._paths))
        other_stems = {image.key[-1] for image in images if image.name not in mask_names} if mask_names else ()
        mask_directories = {
            image.key[:-1] for image in images if image.name in mask_names and image.key[-1] in other_stems
        }
        by_key_suffix = defaultdict(list)
        for image in images:
            is_mask = image.name in mask_names and image.key[:-1] in mask_directories
            for start in range(1 if is_mask else len(image.key)):  # a mask matches only its full path
                by_key_suffix[image.key[start:]].append(image)
        return by_key_suffix

    @cached_property
    def _directories_with_shared_stems(self) -> set[PathKey]:
        return {
            image.key[:-1]
            for key_suffix, images in self._by_key_suffix.items()
            if len(key_suffix) == 1 and len({image.key for image in images}) > 1
            for image in images
        }

    def has_stem(self, stem: str) -> bool:
        return get_path_key(stem)[-1:] in self._by_key_suffix

    def locate_images(self, records: Sequence[ImageRecord], queries: Sequence[Sequence[ImageQuery]]) -> None:
        """Set the file and path of each of `records`, all of one annotation set, from its first query with a match."""
        matches = [next(filter(None, map(self._match_query, alternatives)), None) for alternatives in queries]
        best_score = max((match[0] for match in matches if match), default=(0, 0))
        for record, match in zip(records, matches, strict=True):
            if match is None:
                continue
            score, images = match
            # If directories share file names, a match below the set's best score is a different image.
            if score < best_score and images[0].key[:-1] in self._directories_with_shared_stems:
                continue
            if len(images) > 1:
                record.missing_reason = f"could be any of {format_names((image.name for image in images), 3)}"
            else:
                record.file, record.path = images[0].name, self._paths[images[0].name]

    def _match_query(self, query: ImageQuery) -> tuple[MatchScore, list[_IndexedImage]] | None:
        path = query.path.strip()
        stem = path if query.any_suffix else strip_image_suffix(path)
        suffix, key = path[len(stem) :].lower(), get_path_key(stem)
        sibling_key = (*_get_directory_key(_normalize_path(posixpath.dirname(query.annotation_name))), *key)
        for start in range(len(sibling_key)):
            key_suffix = sibling_key[start:]
            images = [image for image in self._by_key_suffix.get(key_suffix, ()) if suffix in ("", image.suffix)]
            if exact := [image for image in images if image.key in (sibling_key, key)]:
                return (2, 0), _filter_exact_spelling(exact, stem)
            if images:
                scores = [_compute_affinity(query.annotation_name, image.key[:-1]) for image in images]
                best_score = max(scores)
                closest = [image for image, score in zip(images, scores, strict=True) if score == best_score]
                return (int(len(key_suffix) > 1), best_score), _filter_exact_spelling(closest, stem)
        unquoted = unquote(path).rpartition("?d=")[2]  # Label Studio writes URLs
        return self._match_query(query._replace(path=unquoted)) if unquoted != path else None


def _filter_exact_spelling(images: list[_IndexedImage], stem: str) -> list[_IndexedImage]:
    """Among `images` that differ only in case or file-type directories, prefer those spelled exactly as `stem`."""
    if len(images) == 1:
        return images
    path_suffix = "/" + stem.replace("\\", "/").lstrip("./")
    return [image for image in images if f"/{strip_image_suffix(image.name)}".endswith(path_suffix)] or images


@lru_cache(maxsize=4096)
def _compute_affinity(annotation_name: str, directory: PathKey) -> int:
    """Score how strongly `annotation_name` refers to `directory`, as instances_val2017.json does to val2017."""
    annotation_split, directory_split = infer_split(annotation_name), infer_split("/".join(directory))
    is_mentioned = any(
        re.search(rf"(?<![a-z0-9]){re.escape(component)}(?![a-z0-9])", _normalize_path(annotation_name))
        for component in directory
    )
    if not (annotation_split and directory_split):
        return is_mentioned
    return is_mentioned + (2 if annotation_split == directory_split else -2)


@lru_cache(maxsize=4096)
def _get_directory_key(directory: str) -> PathKey:
    return tuple(component for component in directory.split("/") if not _FILE_TYPE_DIRECTORY.fullmatch(component))


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
