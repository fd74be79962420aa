"""The storage root: its location, its write check and its run directories."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.run_store.damage import skip_damaged_run
from detlab.run_store.directory import RunDirectory, RunInfo
from detlab_pipelines.storage import StoragePath


def get_storage_root(storage: str | Path | None) -> StoragePath:
    return StoragePath.from_uri(storage or os.environ.get("DETLAB_STORAGE") or get_home_directory())


@contextmanager
def create_marker_file(root: StoragePath) -> Iterator[StoragePath]:
    """Yield a temporary file in a new directory under `root`. Raise `UsageError` if `root` is not writable."""
    directory = root / f".probe-{uuid.uuid4().hex}"
    try:
        (directory / "marker").write_bytes(b"detlab")
    except OSError as error:
        raise UsageError(f"The storage {root} is not writable ({error}). Fix that, or pass --storage.") from error
    try:
        yield directory / "marker"
    finally:
        directory.remove()


def check_writable(root: StoragePath) -> None:
    with create_marker_file(root):
        pass


def get_run_directory(root: StoragePath, name: str) -> RunDirectory:
    return RunDirectory(root / "runs" / name)


def list_run_directories(root: StoragePath) -> list[RunDirectory]:
    return [run for run in map(RunDirectory, (root / "runs").list_children()) if run.exists()]


def read_run_infos(root: StoragePath) -> list[tuple[RunDirectory, RunInfo]]:
    """Return each run under `root` with its `RunInfo`. A run whose run.json is damaged is skipped with a warning."""
    run_infos = []
    for run in list_run_directories(root):
        with skip_damaged_run():
            run_infos.append((run, run.read_info()))
    return run_infos
