"""Generation of a validation split for datasets that have none."""

import posixpath
import re
from collections import defaultdict

import numpy as np
import xxhash

from detlab_pipelines.checks.duplicates import join_groups, strip_roboflow_suffix
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.source import Source

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


def choose_val_mask(ground_truth: GroundTruth, duplicate_groups: np.ndarray, source: Source) -> np.ndarray:
    """Return an (N,) mask of validation images. Groups are not split, and no class loses all its training boxes."""
    groups = _group_images(ground_truth.files, duplicate_groups, source)
    trainable = ground_truth.take_boxes(~ground_truth.crowd)
    labels = np.split(trainable.labels, np.cumsum(trainable.count_boxes())[:-1])
    train_box_counts = np.bincount(trainable.labels)

    target_count = source.val_fraction * len(ground_truth)
    is_val = np.zeros(len(ground_truth), bool)
    num_val = 0
    oversized_groups = []
    for group in groups:
        if num_val >= target_count:
            break
        group_box_counts = np.bincount(
            np.concatenate([labels[index] for index in group]), minlength=len(train_box_counts)
        )
        if (
            len(group) == len(ground_truth) - num_val
            or ((group_box_counts == train_box_counts) & (group_box_counts > 0)).any()
        ):
            continue
        if num_val + len(group) / 2 > target_count:
            oversized_groups.append(group)
        else:
            is_val[group] = True
            num_val += len(group)
            train_box_counts -= group_box_counts
    if not num_val and len(groups) > 1:
        is_val[min(oversized_groups or groups[1:] + groups[:1], key=len)] = True
    if source.split_by and not is_val.any():
        raise DataError(
            f"--split-by {source.split_by} puts all {len(ground_truth):,} images in one group, "
            "so no val split can be made. Use another pattern, or omit the option."
        )
    return is_val


def _group_images(files: list[str], duplicate_groups: np.ndarray, source: Source) -> list[list[int]]:
    """Return the groups of image indices that must share a split, in the order in which they are tried for val."""
    keys = [_get_group_key(file, source.split_by) for file in files]
    members = defaultdict(list)
    for index, group in enumerate(join_groups(duplicate_groups.tolist(), keys).tolist()):
        members[group].append(index)

    def hash_group(group: list[int]) -> bytes:
        return xxhash.xxh3_64_digest(f"{source.split_seed}/{keys[group[0]]}".encode())

    # Unlike a shuffle, this order is mostly stable when images are added.
    return sorted(members.values(), key=hash_group)


def _get_group_key(file: str, split_by: str | None) -> str:
    directory, name = posixpath.split(file)
    stem = strip_roboflow_suffix(posixpath.splitext(name)[0])
    if split_by is None:
        return posixpath.join(directory, stem)
    if split_by == "folder":
        return directory
    if split_by == "video":  # the name without its frame number
        return posixpath.join(directory, re.sub(r"\d+\D*$", "", _UPLOAD_PREFIX.sub("", stem)))
    match = re.search(split_by, file)
    if match is None:
        raise DataError(f"--split-by {split_by} is not folder or video, and as a pattern it does not match {file}.")
    return match[1] if match.groups() else match[0]
