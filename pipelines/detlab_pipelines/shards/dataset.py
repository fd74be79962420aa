"""Reader for prepared shards."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from detlab_pipelines.errors import DataError, FileError
from detlab_pipelines.ground_truth import GROUND_TRUTH_SCHEMA, Split
from detlab_pipelines.shards.image_hash import IMAGE_HASH_COLUMN, hash_image
from detlab_pipelines.shards.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    ROWS_PER_GROUP,
    SHARD_SCHEMA,
    Manifest,
    Shard,
)
from detlab_pipelines.shards.verification import revoke_verification
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath


@dataclass(frozen=True)
class Dataset:
    """A shard directory. An image's index is its row number in the split, counted across the shards in order."""

    folder: StoragePath
    manifest: Manifest

    @classmethod
    def open(cls, path_or_uri: str | Path | StoragePath) -> Dataset:
        directory = StoragePath.from_uri(path_or_uri)
        path = directory / MANIFEST_FILE
        try:
            manifest_fields = json.loads(path.read_bytes())
            if manifest_fields["version"] <= FORMAT_VERSION:
                return cls(directory, Manifest.model_validate(manifest_fields))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is not a readable shard manifest ({error}). Prepare the data again.") from error
        raise DataError(
            f"{path} has shard format {manifest_fields['version']}, newer than {FORMAT_VERSION}. Upgrade detlab."
        )

    def get_shards(self, split: Split) -> list[Shard]:
        if split not in self.manifest.splits:
            raise DataError(f"The data has no '{split}' split. Available splits: {', '.join(self.manifest.splits)}.")
        return self.manifest.splits[split].shards

    def verify(self) -> None:
        """Read every shard in full, and raise a `DataError` if one is missing or damaged."""

        def verify_shard(shard: Shard) -> None:
            for _ in self._iter_row_groups(shard):
                pass

        with ThreadPoolExecutor(16) as pool:  # remote reads are latency-bound
            list(pool.map(verify_shard, self.manifest.list_shards()))

    def read_ground_truth_table(self, split: Split) -> pa.Table:
        """Return the `GROUND_TRUTH_SCHEMA` columns of `split`."""
        return self._read_columns(split, GROUND_TRUTH_SCHEMA.names)

    def read_image_hashes(self, split: Split) -> np.ndarray:
        """Return the (N,) uint64 `hash_image` of each image's source file.

        Format 1 has only the stored bytes to hash. They are the source's, unless it was converted or downscaled.
        """
        if self.manifest.version > 1:
            return self._read_columns(split, [IMAGE_HASH_COLUMN])[IMAGE_HASH_COLUMN].to_numpy()
        groups = (group for shard in self.get_shards(split) for group in self._iter_row_groups(shard))
        return np.array([hash_image(image) for group in groups for image in group["image"].to_pylist()], np.uint64)

    def get_row_group_starts(self, split: Split) -> np.ndarray:
        """Return the first index of each run of `ROWS_PER_GROUP` images, which the sampler shuffles as one."""
        return np.concatenate(
            [np.arange(start, stop, ROWS_PER_GROUP) for start, stop in pairwise(self._get_shard_offsets(split))]
        )

    def estimate_image_bytes(self, split: Split) -> int:
        """Return the mean size of an image in the first shard of `split`, which is a random sample."""
        shard = self.get_shards(split)[0]
        return (self.folder / shard.file).get_size() // shard.rows

    def read(self, split: Split, indices: np.ndarray) -> pa.Table:
        """Return the rows at `indices`, in that order, with an `index` column. Read only their row groups."""
        shards = self.get_shards(split)
        starts = self._get_shard_offsets(split)
        unique_indices, order = np.unique(indices, return_inverse=True)
        shard_indices = np.searchsorted(starts, unique_indices, side="right") - 1
        tables = []
        for shard_index in np.unique(shard_indices):
            with self._open_shard(shards[shard_index]) as file:
                tables.append(_read_rows(file, unique_indices[shard_indices == shard_index] - starts[shard_index]))
        return pa.concat_tables(tables).take(order).append_column("index", pa.array(indices))

    def read_image_bytes(self, split: Split, image_index: int) -> bytes:
        return self.read(split, np.array([image_index]))["image"][0].as_py()

    def _get_shard_offsets(self, split: Split) -> np.ndarray:
        """Return the index of the first image in each shard, followed by the number of images."""
        return np.cumsum([0, *(shard.rows for shard in self.get_shards(split))])

    def _read_columns(self, split: Split, columns: list[str]) -> pa.Table:
        tables = []
        for shard in self.get_shards(split):
            with self._open_shard(shard) as file:
                tables.append(file.read(columns))
                _check_row_count(len(tables[-1]), shard.rows)
        return pa.concat_tables(tables)

    def _iter_row_groups(self, shard: Shard) -> Iterator[pa.Table]:
        with self._open_shard(shard) as file:
            for group in range(file.num_row_groups):
                yield _read_row_groups(file, [group])

    @contextmanager
    def _open_shard(self, shard: Shard) -> Iterator[pq.ParquetFile]:
        """Yield the file of `shard`, which verifies each page that is read. Damage is raised as `DataError`."""
        path = self.folder / shard.file
        columns = [name for name in SHARD_SCHEMA.names if self.manifest.version > 1 or name != IMAGE_HASH_COLUMN]
        try:
            with path.open() as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True)
                _check_row_count(file.metadata.num_rows, shard.rows)
                if file.schema_arrow.names != columns:
                    raise ValueError(f"its columns are {file.schema_arrow.names}")
                yield file
        except (OSError, ValueError, IndexError, pa.ArrowNotImplementedError) as error:
            is_cached = revoke_verification(self.folder)
            hint = "Run the command again to rebuild the cache." if is_cached else "Prepare or copy the data again."
            cause = " ".join(str(error).split())
            raise FileError(path, f"is missing, damaged or unreadable ({cause}). {hint}") from error


def _read_rows(file: pq.ParquetFile, rows: np.ndarray) -> pa.Table:
    rows_per_group = _count_rows_per_group(file)
    groups, group_positions = np.unique(rows // rows_per_group, return_inverse=True)
    return _read_row_groups(file, groups.tolist()).take(group_positions * rows_per_group + rows % rows_per_group)


def _count_rows_per_group(file: pq.ParquetFile) -> int:
    return 1 if file.num_row_groups == file.metadata.num_rows else ROWS_PER_GROUP


def _read_row_groups(file: pq.ParquetFile, groups: list[int]) -> pa.Table:
    table = file.read_row_groups(groups, use_threads=False)
    num_rows, rows_per_group = file.metadata.num_rows, _count_rows_per_group(file)
    _check_row_count(len(table), sum(min(rows_per_group, num_rows - group * rows_per_group) for group in groups))
    return table


def _check_row_count(row_count: int, expected_row_count: int) -> None:
    """Detect damage to the footer and the page headers, which Parquet's checksums do not cover."""
    if row_count != expected_row_count:
        raise ValueError(f"{row_count:,} rows instead of {expected_row_count:,}")


def open_prepared(source: Source) -> Dataset | None:
    """Open `source` if it is a shard directory, else return None."""
    shard_paths = [path for path in source.paths if is_shard_directory(StoragePath.from_uri(path))]
    if not shard_paths:
        return None
    if source != Source(paths=(shard_paths[0],)):
        cause = "contains shards, which cannot be combined with other data or options. Use `detlab data prepare`."
        raise FileError(shard_paths[0], cause)
    return Dataset.open(shard_paths[0])


def is_shard_directory(directory: StoragePath) -> bool:
    """Return whether `directory` contains shards. Other tools also write a manifest.json, so that is not enough."""
    manifest = directory / MANIFEST_FILE
    try:
        return manifest.exists() and (
            any(file.name.endswith(".parquet") for file in directory.list_children())
            or b'"shards"' in manifest.read_bytes()
        )
    except (OSError, ValueError) as error:
        raise FileError(directory, f"cannot be read ({error})") from error
