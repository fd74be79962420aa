"""Joining a COCO results file to the ground truth: by names where the file has them, and otherwise by ids."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from detlab.metrics.coco_results import CocoResult, ImageIndex, ResultId, parse_results, read_image_index
from detlab.metrics.predictions import Predictions
from detlab.metrics.results_checks import check_box_format, check_category_ids, check_image_ids, describe_id_offset
from detlab_pipelines.errors import DataError, FileError
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Category, GroundTruth, SourceId
from detlab_pipelines.name_matching import UNMATCHED, match_class_names, match_images

_SPLIT_DIRECTORY = re.compile(r"(?:^|/)(train|val|test)(?:id|idation|ing)?\d*/(?:images/)?[^/]+$", re.IGNORECASE)
_MIN_COVERED_FRACTION = 0.9  # of a split's images, if the results also have other images; some have no detections
_DATA_HINT = "Check --data, its options and --split."


class JoinedResults(NamedTuple):
    ground_truth: GroundTruth  # without the images that `predict` could not read
    predictions: Predictions
    notes: list[str]


def read_results(
    path: str | Path,
    ground_truth: GroundTruth,
    categories: Sequence[Category],
    class_mapping: Mapping[str, str | None] | None = None,
) -> JoinedResults:
    """Read the results file at `path`, with indices into `ground_truth` and `categories`.

    `class_mapping` has the final name of each class of the data's source, or None for a dropped one.

    Raises:
        FileError: If the ids or boxes contradict the data. It identifies an entry by JSON path: `$[0]` is the first.
    """
    results = parse_results(path := Path(path).expanduser())
    notes: list[str] = []
    try:
        if index := _read_matching_index(path, results):
            ground_truth = _remove_unreadable_images(ground_truth, index, notes)
        has_file_names = index is not None or all(result.file_name for result in results)
        has_class_names = all(result.category_name for result in results)
        boxes = np.fromiter(chain.from_iterable(result.bbox for result in results), np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        predictions = Predictions(
            image_index=(
                _join_images_by_name(results, index, ground_truth, notes)
                if has_file_names
                else _join_images_by_id(results, ground_truth)
            ),
            boxes=boxes,
            scores=np.array([result.score for result in results], np.float64),
            labels=(
                _join_classes_by_name(results, categories, class_mapping or {}, notes)
                if has_class_names
                else _join_classes_by_id(results, categories)
            ),
        )
        if not (is_finite := predictions.is_finite()).all():
            row = int(is_finite.argmin())
            values = f"bbox {list(results[row].bbox)}, score {results[row].score}"
            raise DataError(f"entry `$[{row}]` contains a number that is not finite ({values})")
        predictions = predictions.take((predictions.image_index != UNMATCHED) & (predictions.labels != UNMATCHED))
        if not has_file_names:
            by_stem = _find_ids([result.image_id for result in results], _list_stems(ground_truth))
            if len(by_stem) == len(predictions) and (by_stem != UNMATCHED).all():
                check_image_ids(ground_truth, predictions, replace(predictions, image_index=by_stem))
        check_box_format(ground_truth, predictions)
        if not has_class_names:
            check_category_ids(ground_truth, predictions, categories)
    except DataError as error:
        raise FileError(path, str(error)) from None
    return JoinedResults(ground_truth, predictions, notes)


def _read_matching_index(path: Path, results: list[CocoResult]) -> ImageIndex | None:
    """Return the image index next to `path`, unless it was written for other results."""
    if (index := read_image_index(path)) is None:
        return None
    indexed = {(image.id, file) for image in index.images for file in (image.file_name, None)}
    return index if {(result.image_id, result.file_name) for result in results} <= indexed else None


def _remove_unreadable_images(ground_truth: GroundTruth, index: ImageIndex, notes: list[str]) -> GroundTruth:
    """Remove the images that `predict` could not decode, which the evaluation of a run would leave out too."""
    if not index.unreadable_files:
        return ground_truth
    files = [*index.unreadable_files, *(image.file_name for image in index.images if not image.frame)]
    ids = [*[None] * len(index.unreadable_files), *(image.id for image in index.images if not image.frame)]
    matches = match_images(files, ground_truth.files, ids, ground_truth.image_ids)
    if removed := sorted(set(matches[: len(index.unreadable_files)]) - {UNMATCHED}):
        notes.append(f"Unreadable images are left out: {format_names((ground_truth.files[i] for i in removed), 3)}.")
    return ground_truth.take(np.delete(np.arange(len(ground_truth)), removed))


def _join_images_by_name(
    results: list[CocoResult], index: ImageIndex | None, ground_truth: GroundTruth, notes: list[str]
) -> np.ndarray:
    """Return each result's image index, or `UNMATCHED`. Annotations refer to the first frame of a file."""
    keys: list[tuple[ResultId, str]]
    if index:
        file_by_id: dict[ResultId, str] = {image.id: image.file_name for image in index.images}
        keys = [(result.image_id, file_by_id[result.image_id]) for result in results]
        images = [(image.id, image.file_name) for image in index.images if not image.frame]
    else:
        keys = [(result.image_id, result.file_name or "") for result in results]
        images = list(dict.fromkeys(keys))  # type: ignore[arg-type]
    ids, files = [id for id, _ in images], [file for _, file in images]
    matches = match_images(files, ground_truth.files, ids, ground_truth.image_ids)
    matches = [
        UNMATCHED if match == UNMATCHED or _are_in_different_splits(file, ground_truth.files[match]) else match
        for file, match in zip(files, matches, strict=True)
    ]
    other_files = [file for file, match in zip(files, matches, strict=True) if match == UNMATCHED]
    if files and len(other_files) == len(files):
        raise DataError(
            f"none of its images ({format_names(files, 3)}) is in the split "
            f"({format_names(ground_truth.files, 3)}). {_DATA_HINT}"
        )
    if other_files and not index and len(files) - len(other_files) < _MIN_COVERED_FRACTION * len(ground_truth):
        raise DataError(
            f"is for another split: {len(other_files):,} of its images are not in this one "
            f"({format_names(other_files, 3)}), and it covers only {len(files) - len(other_files):,} of this one's "
            f"{len(ground_truth):,}. {_DATA_HINT}"
        )
    if other_files:
        notes.append(f"Images of the results that the split lacks are excluded: {format_names(other_files, 3)}.")
    if index:
        _check_predicted_images(index, matches, ground_truth)
    match_by_key: dict[tuple[ResultId, str], int] = dict(zip(images, matches, strict=True))
    return np.array([match_by_key.get(key, UNMATCHED) for key in keys], np.int64)


def _are_in_different_splits(file: str, other_file: str) -> bool:
    """Return whether the paths are like train/1.jpg and val/1.jpg, since splits often number their images alike."""
    match, other_match = (_SPLIT_DIRECTORY.search(path.replace("\\", "/")) for path in (file, other_file))
    return bool(match and other_match and match[1].lower() != other_match[1].lower())


def _check_predicted_images(index: ImageIndex, matches: list[int], ground_truth: GroundTruth) -> None:
    """Raise DataError unless `predict` ran on every image of the split, at its annotated size."""
    if missing := sorted(set(range(len(ground_truth))) - set(matches)):
        raise DataError(
            f"{len(missing):,} of the split's {len(ground_truth):,} images were not predicted: "
            f"{format_names((ground_truth.files[i] for i in missing), 3)}. Run `predict` on all of them. {_DATA_HINT}"
        )
    first_frames = [image for image in index.images if not image.frame]
    resized = [
        (image, size)
        for image, match in zip(first_frames, matches, strict=True)
        if match != UNMATCHED
        and min(size := ground_truth.sizes[match].tolist()) > 0
        and sorted(size) != sorted([image.height, image.width])
    ]
    if len(resized) > len(ground_truth) / 2:  # annotation files declare some sizes wrongly
        image, (height, width) = resized[0]
        raise DataError(
            f"{image.file_name} is {image.width}x{image.height}, but the split's image of that name is "
            f"{width}x{height}. {len(resized):,} images differ in size. {_DATA_HINT}"
        )


def _join_images_by_id(results: list[CocoResult], ground_truth: GroundTruth) -> np.ndarray:
    """Return each result's image index. Ids that are not the split's may be file stems, as Ultralytics writes them."""
    ids = [result.image_id for result in results]
    if ((indices := _find_ids(ids, ground_truth.image_ids)) != UNMATCHED).all():
        return indices
    if ((stem_indices := _find_ids(ids, _list_stems(ground_truth))) != UNMATCHED).all():
        return stem_indices
    raise DataError(f"{_describe_unknown_id('image_id', ids, indices, ground_truth.image_ids)}. {_DATA_HINT}")


def _list_stems(ground_truth: GroundTruth) -> list[str]:
    return [PurePosixPath(file).stem for file in ground_truth.files]


def _join_classes_by_name(
    results: list[CocoResult], categories: Sequence[Category], class_mapping: Mapping[str, str | None], notes: list[str]
) -> np.ndarray:
    """Return each result's label, or `UNMATCHED`."""
    result_names = [result.category_name or "" for result in results]
    names, known_names = sorted(set(result_names)), [category.name for category in categories]
    label_by_name = dict(zip(names, match_class_names(names, known_names), strict=True))
    final_labels = [known_names.index(name) if name in known_names else UNMATCHED for name in class_mapping.values()]
    for name, source_index in zip(names, match_class_names(names, list(class_mapping)), strict=True):
        if label_by_name[name] == UNMATCHED and source_index != UNMATCHED:
            label_by_name[name] = final_labels[source_index]
    other_names = [name for name, label in label_by_name.items() if label == UNMATCHED]
    if names and other_names == names:
        raise DataError(f"none of its classes ({format_names(names)}) is in the data ({format_names(known_names)}).")
    if other_names:
        notes.append(f"Classes of the results that the data lacks are excluded: {format_names(other_names)}.")
    if names and (missing_labels := sorted(set(range(len(categories))) - set(label_by_name.values()))):
        notes.append(f"The results have no detections of {format_names(known_names[i] for i in missing_labels)}.")
    return np.array([label_by_name[name] for name in result_names], np.int64)


def _join_classes_by_id(results: list[CocoResult], categories: Sequence[Category]) -> np.ndarray:
    """Return each result's label. A category_id may also be a class name."""
    ids, known_ids = [result.category_id for result in results], [category.id for category in categories]
    if ((labels := _find_ids(ids, known_ids)) != UNMATCHED).all():
        return labels
    unique_ids = list(dict.fromkeys(ids))
    if all(isinstance(id, str) for id in unique_ids):
        matches = match_class_names(list(map(str, unique_ids)), [category.name for category in categories])
        if UNMATCHED not in matches:
            label_by_id = dict(zip(unique_ids, matches, strict=True))
            return np.array([label_by_id[id] for id in ids], np.int64)
    hint = describe_id_offset(unique_ids, known_ids) or "Add each entry's category_name, or check --data."
    raise DataError(f"{_describe_unknown_id('category_id', ids, labels, known_ids)}. {hint}")


def _find_ids(ids: list[ResultId], known_ids: Sequence[SourceId]) -> np.ndarray:
    """Return the index in `known_ids` of each id: its only exact or numerically equal match, or `UNMATCHED`."""
    id_counts, key_counts = Counter(known_ids), Counter(map(_normalize_id, known_ids))
    index_by_id: dict[ResultId, int] = {id: index for index, id in enumerate(known_ids) if id_counts[id] == 1}
    index_by_key = {key: index for index, key in enumerate(map(_normalize_id, known_ids)) if key_counts[key] == 1}
    for id in set(ids) - index_by_id.keys():
        index_by_id[id] = index_by_key.get(_normalize_id(id), UNMATCHED)
    return np.array([index_by_id[id] for id in ids], np.int64)


def _describe_unknown_id(field: str, ids: list[ResultId], indices: np.ndarray, known_ids: Sequence[SourceId]) -> str:
    row = int((indices == UNMATCHED).argmax())
    candidates = [known_id for known_id in known_ids if _normalize_id(known_id) == _normalize_id(ids[row])]
    unknown = f"is not in the split (its first ids are {list(known_ids[:5])})"
    cause = f"is ambiguous between {candidates}" if candidates else unknown
    return f"entry `$[{row}]` has {field} {ids[row]!r:.80}, which {cause}"


def _normalize_id(id: ResultId) -> str:
    """Return a key that is equal for 7, 7.0, "7" and "000007"."""
    text = str(int(id) if isinstance(id, float) and id.is_integer() else id)
    return (text.lstrip("0") or "0") if text.isdecimal() else text
