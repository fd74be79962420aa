"""Assignment of images to shards, and the resulting manifest."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from detlab_pipelines.checks.dataset_scan import DatasetScan
from detlab_pipelines.checks.splits import SplitData
from detlab_pipelines.ground_truth import Split
from detlab_pipelines.shards.manifest import Manifest, Shard, SplitManifest

_FINGERPRINT_VERSION = 1  # not the shard format's: a run resumes only on data with its fingerprint
_TARGET_SHARD_BYTES = 96 * 2**20
_MIN_PARALLEL_SHARD_ROWS = 256
_MAX_PARALLEL_SHARDS = 16  # a small split is partitioned further, so that several cores can write it


@dataclass(frozen=True)
class ShardPlan:
    manifest: Manifest
    shards: dict[str, SplitData]  # by file name
    max_side: int | None


def plan_shards(scan: DatasetScan, max_side: int | None) -> ShardPlan:
    """Return the shard plan for `scan`. It depends only on content, so all machines write identical shards."""
    if max_side and all(split_data.ground_truth.sizes.max() <= max_side for split_data in scan.splits.values()):
        max_side = None
    fingerprint = _compute_fingerprint(scan, max_side)
    splits: dict[Split, SplitManifest] = {}
    shards: dict[str, SplitData] = {}
    for split, split_data in scan.splits.items():
        split_shards = {
            f"{split}-{fingerprint[:8]}-{index:05}.parquet": shard_data
            for index, shard_data in enumerate(_partition_split(split_data))
        }
        shard_entries = [
            Shard(file=file, rows=len(shard_data.ground_truth)) for file, shard_data in split_shards.items()
        ]
        splits[split] = SplitManifest(
            shards=shard_entries, images=len(split_data.ground_truth), boxes=len(split_data.ground_truth.boxes)
        )
        shards |= split_shards
    manifest = Manifest(
        fingerprint=fingerprint,
        format=scan.format,
        categories=scan.categories,
        splits=splits,
        notes=scan.notes,
        source=scan.source,
        class_mapping=scan.class_mapping,
    )
    return ShardPlan(manifest, shards, max_side)


def _partition_split(split_data: SplitData) -> Iterator[SplitData]:
    ground_truth = split_data.ground_truth
    num_shards_by_size = math.ceil(
        sum(image_info.file_size for image_info in split_data.get_decoded_images()) / _TARGET_SHARD_BYTES
    )
    num_shards = min(
        len(ground_truth),
        max(1, num_shards_by_size, min(_MAX_PARALLEL_SHARDS, len(ground_truth) // _MIN_PARALLEL_SHARD_ROWS)),
    )
    is_portrait = ground_truth.sizes[:, 0] > ground_truth.sizes[:, 1]
    for rows in np.array_split(np.random.default_rng(0).permutation(len(ground_truth)), num_shards):
        # Sort landscape before portrait, so that the images of a row group mostly share a canvas.
        yield split_data.take(rows[np.argsort(is_portrait[rows], kind="stable")])


def _compute_fingerprint(scan: DatasetScan, max_side: int | None) -> str:
    hasher = xxhash.xxh3_128(
        json.dumps([_FINGERPRINT_VERSION, max_side, [category.model_dump() for category in scan.categories]]).encode()
    )
    for split, split_data in scan.splits.items():
        ground_truth = split_data.ground_truth
        hasher.update(
            json.dumps(
                [
                    split,
                    ground_truth.image_ids,
                    ground_truth.files,
                    [info.digest + "+" * info.is_recovered for info in split_data.get_decoded_images()],
                ]
            ).encode()
        )
        for values in (
            ground_truth.image_index,
            ground_truth.boxes,
            ground_truth.labels,
            ground_truth.crowd,
            ground_truth.difficult,
            ground_truth.area,
            ground_truth.extremes,
        ):
            hasher.update(np.nan_to_num(values.astype("<f8"), nan=-1).tobytes())
    return hasher.hexdigest()
