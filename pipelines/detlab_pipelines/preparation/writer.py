"""Parallel writing of planned shards, one task per shard."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, as_completed
from statistics import fmean
from threading import Event

import pyarrow as pa
import pyarrow.parquet as pq

from detlab_pipelines.checks.image_scan import ImageInfo, hash_content
from detlab_pipelines.checks.splits import SplitData
from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import read_bytes
from detlab_pipelines.images import standardize_image
from detlab_pipelines.limits import MAX_IMAGE_BYTES
from detlab_pipelines.preparation.shard_plan import ShardPlan
from detlab_pipelines.progress import ProgressCallback
from detlab_pipelines.shards.image_hash import truncate_digest
from detlab_pipelines.shards.manifest import LARGE_IMAGE_BYTES, MANIFEST_FILE, ROWS_PER_GROUP, SHARD_SCHEMA
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.threads import open_thread_pool

# Images are already compressed, and column statistics would copy entire images into the footer.
_PARQUET_OPTIONS = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


def write_shards(plan: ShardPlan, directory: StoragePath, on_progress: ProgressCallback | None = None) -> None:
    """Write the shards of `plan` to `directory`, then the manifest, so that an incomplete dataset cannot be opened."""
    cancelled = Event()

    def write_shard(name: str, split_data: SplitData) -> int:
        with (
            (directory / name).open_atomic_writer() as file,
            pq.ParquetWriter(file, SHARD_SCHEMA, **_PARQUET_OPTIONS) as writer,
        ):
            for group in _iter_row_groups(split_data, plan.max_side):
                if cancelled.is_set():
                    raise CancelledError
                writer.write_table(group)
        return len(split_data.ground_truth)

    num_written, num_images = 0, sum(split.images for split in plan.manifest.splits.values())
    with open_thread_pool() as pool:
        try:
            for future in as_completed([pool.submit(write_shard, *shard) for shard in plan.shards.items()]):
                num_written += future.result()
                if on_progress:
                    on_progress(num_written, num_images)
            (directory / MANIFEST_FILE).write_bytes(plan.manifest.model_dump_json(indent=1).encode())
        except OSError as error:
            raise FileError(directory, f"cannot be written ({error})") from error
        finally:
            cancelled.set()


def _iter_row_groups(split_data: SplitData, max_side: int | None) -> Iterator[pa.Table]:
    """Yield row groups lazily, so that only one group's images are in memory."""
    table, image_infos = split_data.ground_truth.to_table(), split_data.get_decoded_images()
    is_large = fmean(image_info.file_size for image_info in image_infos) > LARGE_IMAGE_BYTES
    rows_per_group = 1 if is_large else ROWS_PER_GROUP
    for start in range(0, len(table), rows_per_group):
        group_infos = image_infos[start : start + rows_per_group]
        hashes = pa.array([truncate_digest(image_info.digest) for image_info in group_infos], pa.uint64())
        images = pa.array([_load_shard_image(image_info, max_side) for image_info in group_infos], pa.large_binary())
        yield pa.table([*table.slice(start, rows_per_group).columns, hashes, images], schema=SHARD_SCHEMA)


def _load_shard_image(image_info: ImageInfo, max_side: int | None) -> bytes:
    content = read_bytes(image_info.path, MAX_IMAGE_BYTES)
    if hash_content(content) != image_info.digest:
        raise FileError(image_info.path, "changed while the data was being prepared. Run the command again.")
    if image_info.is_standard and (max_side is None or max(image_info.size) <= max_side):
        return content
    return standardize_image(content, max_side)[0]
