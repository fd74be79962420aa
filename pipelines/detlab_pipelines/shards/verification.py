"""The record that a cached shard directory was verified, which saves reading all of it on every cache hit."""

import os
from contextlib import suppress

import xxhash

from detlab_pipelines.shards.manifest import Manifest
from detlab_pipelines.storage import StoragePath

_RECORD_FILE = ".verified"


def is_verified(directory: StoragePath, manifest: Manifest) -> bool:
    """Return whether no shard was modified, or found damaged by a reader, since `mark_verified`."""
    with suppress(OSError):
        return (directory / _RECORD_FILE).read_bytes() == _hash_file_stats(directory, manifest)
    return False


def mark_verified(directory: StoragePath, manifest: Manifest) -> None:
    with suppress(OSError):  # a read-only cache is verified on each hit
        (directory / _RECORD_FILE).write_bytes(_hash_file_stats(directory, manifest))


def revoke_verification(directory: StoragePath) -> bool:
    """Make the next cache hit verify `directory` in full. Return whether it is a cache entry."""
    record = directory / _RECORD_FILE
    with suppress(OSError):
        if record.exists():
            record.write_bytes(b"")
            return True
    return False


def _hash_file_stats(directory: StoragePath, manifest: Manifest) -> bytes:
    paths = [(directory / shard.file).path for shard in manifest.list_shards()]
    stats: list[object] = [(info.size, info.mtime_ns) for info in directory.filesystem.get_file_info(paths)]
    if directory.is_local:  # the ctime reveals writes that restore the mtime
        stats += [os.stat(path).st_ctime_ns for path in paths]  # noqa: PTH116
    return xxhash.xxh3_128_hexdigest(repr(stats).encode()).encode()
