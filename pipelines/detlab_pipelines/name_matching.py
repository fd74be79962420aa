"""The rules by which two lists of classes, or two lists of images, are joined."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import escape_unprintable, format_names
from detlab_pipelines.ground_truth import SourceId

UNMATCHED = -1

_PathKey = tuple[str, ...]


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, with single spaces and without control characters."""
    return escape_unprintable(" ".join(unicodedata.normalize("NFC", name).replace("\0", " ").split()))


def find_case_sensitive_keys(names: Iterable[str]) -> set[str]:
    """Return the case-folded names in one class list whose case is significant.

    Those are single letters, and names that the list has in several spellings.
    """
    spellings = defaultdict(set)
    for name in map(normalize_class_name, names):
        spellings[name.casefold()].add(name)
    return {key for key, group in spellings.items() if len(group) > 1 or len(key) == 1}


def match_class_names(names: Sequence[str], known_names: Sequence[str]) -> list[int]:
    """Return the index in `known_names` of each of `names`, or `UNMATCHED`.

    Names are compared after `normalize_class_name`, and ignoring case unless either list makes it significant.
    """
    case_sensitive_keys = find_case_sensitive_keys(names) | find_case_sensitive_keys(known_names)

    def get_key(name: str) -> str:
        name = normalize_class_name(name)
        return name if name.casefold() in case_sensitive_keys else name.casefold()

    index_by_key = {get_key(name): index for index, name in enumerate(known_names)}
    return [index_by_key.get(get_key(name), UNMATCHED) for name in names]


def describe_unmatched_classes(names: Sequence[str], known_names: Sequence[str], source_name: str) -> list[str]:
    """Return a note for the classes that only `source_name` has (`names`), and one for those that only the data has."""
    indices = match_class_names(names, known_names)
    notes = []
    if extra_names := [name for name, index in zip(names, indices, strict=True) if index == UNMATCHED]:
        notes.append(f"Classes of {source_name} that the data lacks are excluded: {format_names(extra_names)}.")
    if missing_indices := sorted(set(range(len(known_names))) - set(indices)):
        missing_names = format_names(known_names[index] for index in missing_indices)
        notes.append(f"Classes of the data that {source_name} lacks have no detections: {missing_names}.")
    return notes


def match_images(
    files: Sequence[str],
    known_files: Sequence[str],
    ids: Sequence[SourceId | float | None] | None = None,
    known_ids: Sequence[SourceId] | None = None,
) -> list[int]:
    """Return the index in `known_files` of each of `files`, or `UNMATCHED`. No index is returned twice.

    Two paths match if their file names are equal. Paths that share more trailing directories are paired first, so the
    lists may have different roots. Ids only decide between equally good candidates.

    Raises:
        DataError: If neither the paths nor the ids decide.
    """
    keys, known_keys = list(map(_split_path, files)), list(map(_split_path, known_files))
    indices = [UNMATCHED] * len(files)
    is_taken = [False] * len(known_files)
    for depth in range(min(max(map(len, keys), default=0), max(map(len, known_keys), default=0)), 0, -1):
        groups: dict[_PathKey, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, key in enumerate(keys):
            if indices[index] == UNMATCHED and len(key) >= depth:
                groups[key[-depth:]][0].append(index)
        for known_index, key in enumerate(known_keys):
            if not is_taken[known_index] and len(key) >= depth and key[-depth:] in groups:
                groups[key[-depth:]][1].append(known_index)
        for group, candidates in groups.values():
            if len(group) == len(candidates) == 1:
                pairs = [(group[0], candidates[0])]
            elif candidates:
                candidate_by_id: dict[object, int] = {known_ids[i]: i for i in candidates} if known_ids else {}
                pairs = [(i, candidate_by_id.pop(ids[i])) for i in group if ids and ids[i] in candidate_by_id]
                if len(pairs) < min(len(group), len(candidates)):
                    raise DataError(
                        f"{format_names((files[i] for i in group), 3)} cannot be matched unambiguously to "
                        f"{format_names((known_files[i] for i in candidates), 3)}."
                    )
            else:
                continue
            for index, known_index in pairs:
                indices[index], is_taken[known_index] = known_index, True
    return indices


def _split_path(path: str) -> _PathKey:
    text = escape_unprintable(unicodedata.normalize("NFC", path)).replace("\\", "/")
    return tuple(posixpath.normpath(text).strip("/").split("/"))
