"""The manifest and schema of a shard directory."""

import pyarrow as pa
from pydantic import BaseModel

from detlab_pipelines.ground_truth import GROUND_TRUTH_SCHEMA, Category, Split
from detlab_pipelines.shards.image_hash import IMAGE_HASH_COLUMN
from detlab_pipelines.source import Source

FORMAT_VERSION = 2  # 1 has no page checksums, image hashes, `source` or `class_mapping`
MANIFEST_FILE = "manifest.json"
ROWS_PER_GROUP = 16
LARGE_IMAGE_BYTES = 2**18  # above this mean size, each image is a row group, so that it can be read alone

# `image` is an upright RGB or grayscale JPEG or PNG. It is smaller than height x width only if `max_side` was set.
SHARD_SCHEMA = pa.schema([*GROUND_TRUTH_SCHEMA, (IMAGE_HASH_COLUMN, pa.uint64()), ("image", pa.large_binary())])


class Shard(BaseModel, frozen=True):
    """A Parquet file, relative to the manifest. Its row groups have 1 row, or `ROWS_PER_GROUP` except the last."""

    file: str
    rows: int


class SplitManifest(BaseModel, frozen=True):
    shards: list[Shard]
    images: int
    boxes: int


class Manifest(BaseModel, frozen=True):
    """The index of a shard directory. It is written last, so its presence marks the directory as complete."""

    version: int = FORMAT_VERSION
    fingerprint: str  # hash of content and options, never of paths or timestamps
    format: str
    categories: list[Category]
    splits: dict[Split, SplitManifest]
    notes: list[str] = []  # recorded with each run on this data: skipped items, a generated val split
    source: Source | None = None  # the absolute paths and the options that the shards were prepared from
    class_mapping: dict[str, str | None] = {}  # each class name in the source to its final name; None if dropped

    def list_shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]
