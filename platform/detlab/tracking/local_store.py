"""The SQLite store in $DETLAB_HOME, and its relocation after the home is moved or copied.

MLflow stores absolute artifact locations and has no API to change them, so this module edits its tables.
"""

import atexit
import os
import shutil
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from detlab.errors import UsageError

DATABASE_FILE, ARTIFACTS_DIRECTORY = "mlflow.db", "artifacts"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on LLM traces
FORMER_HOME_TAG_PREFIX = "detlab.former_home."  # followed by `FormerHome.last_write_time`
LOCK_TIMEOUT_SECONDS = 30.0
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_PATH_TAGS = ("detlab.folder", "detlab.data")


@dataclass(frozen=True)
class FormerHome:
    directory: Path
    last_write_time: float  # the store holds no run that was created there later


@dataclass(frozen=True)
class LocalStore:
    database: Path  # a temporary copy if a relocated home is read-only
    former_homes: list[FormerHome]


def format_database_uri(database: Path) -> str:
    return f"sqlite:///{database}"


def is_writable(home: Path) -> bool:
    """Return whether this process can write to the store in `home`, or create it."""
    existing_directory = next(directory for directory in (home, *home.parents) if directory.exists())
    paths = [path for path in (existing_directory, home / DATABASE_FILE, home / "locks") if path.exists()]
    return all(os.access(path, os.W_OK) for path in paths)


def check_database(home: Path) -> None:
    """Raise `UsageError` if the store in `home` is unusable. MLflow would retry for minutes before it fails."""
    if not (database := home / DATABASE_FILE).exists():
        if not is_writable(home):
            raise UsageError(f"{home} is read-only and has no MLflow store. Set DETLAB_HOME to a writable directory.")
        return
    try:
        _query(database, "SELECT name FROM sqlite_master")
    except sqlite3.Error as error:
        raise UsageError(
            f"The MLflow store {database} cannot be read ({error}). If it is damaged, delete it: "
            "`detlab runs` rebuilds it from the run directories, without the registered models."
        ) from None


@cache
def prepare_local_store(home: Path) -> LocalStore:
    """Return the store in `home`, after redirecting the locations that refer to a former home."""
    database = home / DATABASE_FILE
    try:
        stale_locations = _find_stale_locations(database, home)
    except sqlite3.Error:  # the store is absent, being created, or damaged; MLflow creates or reports it
        return LocalStore(database, [])
    if stale_locations:
        last_write_time, is_read_only = database.stat().st_mtime, not is_writable(home)
        if is_read_only:
            atexit.register(shutil.rmtree, temporary_directory := tempfile.mkdtemp(), ignore_errors=True)
            database = Path(shutil.copyfile(database, Path(temporary_directory, DATABASE_FILE)))
        with closing(sqlite3.connect(database, timeout=LOCK_TIMEOUT_SECONDS)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            for location in stale_locations:
                _relocate(connection, location, home, last_write_time)
        if is_read_only:
            database.chmod(stat.S_IRUSR)  # a write to the copy would be lost
    return LocalStore(database, _read_former_homes(database))


def list_active_run_ids(home: Path, name: str) -> list[str]:
    """Return the ids of the undeleted runs called `name` in any experiment, without the seconds to import MLflow."""
    if not (database := home / DATABASE_FILE).exists():
        return []
    rows = _query(database, "SELECT run_uuid FROM runs WHERE name = ? AND lifecycle_stage = 'active'", name)
    return [run_id for (run_id,) in rows]


def _query(database: Path, statement: str, *parameters: str) -> list[tuple[str, ...]]:
    # This mode creates no file, rolls back a killed writer's transaction, and also opens a read-only file.
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as connection:
        return connection.execute(statement, parameters).fetchall()


def _find_stale_locations(database: Path, home: Path) -> list[str]:
    """Return the artifact locations, as file URIs, that detlab assigned while the store was in another home."""
    statement = (
        "SELECT DISTINCT artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?"
    )
    locations = [location or "" for (location,) in _query(database, statement, *EXPERIMENT_TAGS)]
    return [
        location
        for location in locations
        if location.startswith("file:///") and _is_former_artifact_directory(Path.from_uri(location), home)
    ]


def _is_former_artifact_directory(directory: Path, home: Path) -> bool:
    if directory.name != ARTIFACTS_DIRECTORY or directory.parent == home:
        return False
    with suppress(OSError):  # it was moved, or it belongs to another user
        names = {path.name for path in directory.iterdir()}
        was_copied = any((home / ARTIFACTS_DIRECTORY / name).exists() for name in names)
        return was_copied or (directory.parent / DATABASE_FILE).exists()  # otherwise the user chose this location
    return True


def _relocate(connection: sqlite3.Connection, location: str, home: Path, last_write_time: float) -> None:
    def replace_prefix(table: str, column: str, old: str, new: str, condition: str = "TRUE") -> None:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/' AND {condition}",
            {"old": old, "new": new},
        )

    if not connection.execute("SELECT 1 FROM experiments WHERE artifact_location = ?", [location]).fetchone():
        return  # a concurrent process has relocated it
    former_home = str(Path.from_uri(location).parent)
    for table, column in _ARTIFACT_COLUMNS:
        replace_prefix(table, column, location, (home / ARTIFACTS_DIRECTORY).as_uri())
    replace_prefix("tags", "value", former_home, str(home), f"key IN {_PATH_TAGS}")
    # Experiment 0 is MLflow's default one, which cannot be deleted.
    connection.execute(
        "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, 0)",
        [f"{FORMER_HOME_TAG_PREFIX}{last_write_time}", former_home],
    )


def _read_former_homes(database: Path) -> list[FormerHome]:
    rows = _query(database, "SELECT key, value FROM experiment_tags WHERE key GLOB ?", f"{FORMER_HOME_TAG_PREFIX}*")
    return [FormerHome(Path(value), float(key.removeprefix(FORMER_HOME_TAG_PREFIX))) for key, value in rows]
