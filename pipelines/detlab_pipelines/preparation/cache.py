"""Shard preparation with a content-addressed cache."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from json import JSONDecodeError
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from detlab_pipelines.errors import DataError, FileError
from detlab_pipelines.findings import Findings, escape_unprintable
from detlab_pipelines.formats.listing import FileListing, list_source_files
from detlab_pipelines.progress import ProgressCallback, scale_progress
from detlab_pipelines.shards.dataset import Dataset, open_prepared
from detlab_pipelines.shards.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest
from detlab_pipelines.shards.verification import is_verified, mark_verified
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath

if TYPE_CHECKING:
    from detlab_pipelines.preparation.shard_plan import ShardPlan

_READER_VERSION = 3  # increment when the same files would be read differently
_SCAN_PROGRESS_FRACTION = 0.7  # writing takes the rest of the progress bar
_SHARD_FILE = re.compile(r"((train|val|test)-[0-9a-f]{8}-\d{5,}\.parquet|manifest\.json)(\.\w+\.partial)?")


def open_or_prepare(
    source: Source, cache_directory: StoragePath, on_progress: ProgressCallback | None = None
) -> Dataset:
    """Return the shards of `source`: itself if prepared, else from `cache_directory`, writing them on a miss.

    Damaged shards in the cache are a miss. Concurrent calls need no lock: each atomically replaces files with
    equivalent content.
    """
    if dataset := open_prepared(source):
        return dataset
    listings = list_source_files(source)
    pointer_file = cache_directory / "by-stamp" / _compute_stat_hash(source, listings)
    name = pointer_file.read_bytes().decode(errors="replace") if pointer_file.exists() else ""
    if not (name.isalnum() and (dataset := _open_cached(cache_directory / name))):
        plan = _scan_and_plan(source, listings, on_progress)
        name = get_cache_name(plan.manifest)
        if not (dataset := _open_cached(cache_directory / name)):
            dataset = _write_dataset(plan, cache_directory / name, on_progress)
            mark_verified(dataset.folder, dataset.manifest)
        pointer_file.write_bytes(name.encode())
    # Copies of a source share one cache entry, whose manifest has the paths of the first.
    return Dataset(dataset.folder, dataset.manifest.model_copy(update={"source": _make_paths_absolute(source)}))


def prepare_into(source: Source, directory: StoragePath, on_progress: ProgressCallback | None = None) -> Dataset:
    """Write the shards of `source` to `directory`, which must be new, empty or a shard directory, and open them.

    Existing shards stay usable until the new ones are complete.
    """
    if open_prepared(source):
        raise FileError(source.paths[0], "already contains shards. Copy it, or prepare from the original data.")
    try:
        existing_files = directory.list_children()
    except (OSError, ValueError) as error:
        raise FileError(directory, f"cannot be used as a directory ({error})") from error
    _check_replaceable(directory, [file.name for file in existing_files])
    plan = _scan_and_plan(source, list_source_files(source), on_progress)
    dataset = Dataset(directory, plan.manifest)
    if not _is_intact(dataset):
        dataset = _write_dataset(plan, directory, on_progress)
    current_files = {MANIFEST_FILE, *(shard.file for shard in dataset.manifest.list_shards())}
    for file in existing_files:
        if file.name not in current_files and file.name.endswith(".parquet") and _SHARD_FILE.fullmatch(file.name):
            file.remove()
    return dataset


def copy_into(dataset: Dataset, cache_directory: StoragePath, on_progress: ProgressCallback) -> Dataset:
    """Copy `dataset` into `cache_directory` unless it is already there, and return the copy."""
    directory = cache_directory / get_cache_name(dataset.manifest)
    if _open_cached(directory) is None:
        dataset.verify()
        files = [shard.file for shard in dataset.manifest.list_shards()]
        for num_copied, file in enumerate([*files, MANIFEST_FILE]):
            on_progress(num_copied, len(files))
            (dataset.folder / file).copy_to(directory / file)
        mark_verified(directory, dataset.manifest)
    return Dataset(directory, dataset.manifest)


def get_cache_name(manifest: Manifest) -> str:
    """Return a hash of everything in `manifest` but the source's paths."""
    return xxhash.xxh3_64_hexdigest(manifest.model_dump_json(exclude={"source": {"paths", "images"}}).encode())


def _check_replaceable(directory: StoragePath, names: list[str]) -> None:
    """Raise a `FileError` unless detlab wrote each of the files `names` in `directory`. Hidden files are ignored."""
    if foreign_names := [name for name in names if not (_SHARD_FILE.fullmatch(name) or name.startswith("."))]:
        raise FileError(directory, f"contains {foreign_names[0]}, which is not a shard. Use a new or empty directory.")
    if MANIFEST_FILE in names:
        try:
            Dataset.open(directory)
        except DataError as error:
            is_unparsable = isinstance(error.__cause__, JSONDecodeError | UnicodeDecodeError)
            if is_unparsable and any(name.endswith(".parquet") for name in names):
                return  # the damaged manifest of those shards
            cause = "is not a shard manifest and would be overwritten. Use an empty directory."
            raise FileError(directory / MANIFEST_FILE, cause) from error


def _open_cached(directory: StoragePath) -> Dataset | None:
    """Return the cache entry in `directory`, or None if it is absent, incomplete or damaged."""
    with suppress(DataError):
        dataset = Dataset.open(directory)
        if get_cache_name(dataset.manifest) != directory.name:
            return None
        if not is_verified(directory, dataset.manifest):
            dataset.verify()
            mark_verified(directory, dataset.manifest)
        return dataset
    return None


def _is_intact(dataset: Dataset) -> bool:
    """Return whether the directory of `dataset` has its manifest and undamaged shards."""
    with suppress(DataError):
        if Dataset.open(dataset.folder) == dataset:
            dataset.verify()
            return True
    return False


def _make_paths_absolute(source: Source) -> Source:
    """Return `source` as a manifest records it. Its paths are local, so they have no credentials."""

    def make_absolute(path: str) -> str:
        return escape_unprintable(os.path.normpath(Path(path).expanduser().absolute()))

    return source.model_copy(
        update={"paths": tuple(map(make_absolute, source.paths)), "images": tuple(map(make_absolute, source.images))}
    )


def _compute_stat_hash(source: Source, listings: list[FileListing]) -> str:
    """Hash the options and each file's path, size, mtime and ctime. The ctime reveals edits that restore the mtime."""
    options = source.model_dump_json(exclude={"paths", "images"})
    stat_hash = xxhash.xxh3_128(f"{FORMAT_VERSION} {_READER_VERSION} {options}".encode())
    for listing in listings:
        stat_hash.update(repr((listing.root, listing.external_links, listing.declarations)).encode())
        for name, path in (*listing.annotations.items(), *listing.images.items()):
            stat = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 files doubles the time)
            stat_hash.update(repr((name, path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return stat_hash.hexdigest()


def _scan_and_plan(source: Source, listings: list[FileListing], on_progress: ProgressCallback | None) -> ShardPlan:
    # Deferred imports: a cache hit needs neither the parsers nor SciPy.
    from detlab_pipelines.checks.dataset_scan import scan_dataset
    from detlab_pipelines.preparation.shard_plan import plan_shards

    findings = Findings()
    scan = scan_dataset(source, listings, findings, scale_progress(on_progress, 0, _SCAN_PROGRESS_FRACTION))
    findings.raise_for_errors()
    return plan_shards(replace(scan, source=_make_paths_absolute(source)), source.max_side)


def _write_dataset(plan: ShardPlan, directory: StoragePath, on_progress: ProgressCallback | None) -> Dataset:
    from detlab_pipelines.preparation.writer import write_shards

    write_shards(plan, directory, scale_progress(on_progress, _SCAN_PROGRESS_FRACTION, 1))
    return Dataset(directory, plan.manifest)
