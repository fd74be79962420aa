"""Acquiring a run directory, new or resumed, and holding its lease.

Processes that share a $DETLAB_HOME detect a lease immediately by a file lock, which the OS releases when its holder
dies. All others rely on a heartbeat file in the run directory.
"""

import hashlib
import itertools
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from detlab.config.legacy_settings import upgrade_config
from detlab.console import print_status
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.run_store.damage import skip_damaged_run
from detlab.run_store.directory import HEARTBEAT_FILE, RunDirectory, RunInfo
from detlab.run_store.storage import get_run_directory
from detlab_pipelines.credentials import strip_config_credentials
from detlab_pipelines.storage import StoragePath

HEARTBEAT_INTERVAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 30.0
LOCK_TIMEOUT_SECONDS = 0.3  # longer than `is_lease_held` holds the lock
# These keys affect how a run executes, not what it computes, so they may change on resume (after an OOM, for example).
RESUME_MUTABLE_KEYS = ("accumulate", "execution", "checkpoint_seconds")
CHILD_NAME_SEPARATOR = "--"  # joins the name of a search or study to the names of its runs; reserved


class Heartbeat(BaseModel, frozen=True):
    holder: str
    time: float = Field(default_factory=time.time)


def check_run_name(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
        raise UsageError(
            f"'{name}' cannot name a run. Use up to 100 letters, digits and . _ - + =, starting with a letter or digit."
        )
    if name is not None and CHILD_NAME_SEPARATOR in name:
        raise UsageError(
            f"'{name}' cannot name a run: '{CHILD_NAME_SEPARATOR}' is reserved for the trials of searches and studies."
        )


@contextmanager
def acquire_run(root: StoragePath, requested: RunInfo, is_named: bool) -> Iterator[RunDirectory]:
    """Create or resume a run directory for `requested`, and hold its lease for the duration of the block.

    If `is_named`, the run is `requested.name`, and an existing one must have the same config and data. Otherwise the
    name is a prefix: an incomplete run with the same config and data is resumed, or the next free number is used.
    """
    for run in iter_candidate_runs(root, requested.name, is_named):
        if not _can_use_run(run, requested, is_named):  # checked first, to avoid waiting for an unrelated run's lease
            continue
        with hold_lease(run) as is_acquired:
            if is_named and not is_acquired:
                raise UsageError(f"The run '{run.name}' is in use by another process.")
            if is_acquired and _can_use_run(run, requested, is_named):
                if not run.exists():
                    run.create(requested.model_copy(update={"name": run.name}))
                run.clear_stop_request()
                yield run
                return


def iter_candidate_runs(root: StoragePath, name: str, is_named: bool) -> Iterator[RunDirectory]:
    """Yield the directories that `acquire_run` tries: `name` if `is_named`, otherwise `name`-1, `name`-2 and so on."""
    for candidate in [name] if is_named else (f"{name}-{number}" for number in itertools.count(1)):
        yield get_run_directory(root, candidate)


def _can_use_run(run: RunDirectory, requested: RunInfo, is_named: bool) -> bool:
    """Return whether `requested` can create or resume `run`. A named run raises `UsageError` instead of False."""
    if not run.exists():
        return True
    if is_named:
        if differences := list_differences(run.read_info(), requested):
            raise UsageError(f"The run '{run.name}' exists with {'; '.join(differences)}. Pass a different --name.")
        return True
    with skip_damaged_run():
        return not (list_differences(run.read_info(), requested) or run.read_history().is_complete)
    return False


def list_differences(stored: RunInfo, requested: RunInfo) -> list[str]:
    """Return a description of each difference that prevents `requested` from resuming the run of `stored`."""

    def get_immutable_settings(info: RunInfo) -> dict[str, Any]:
        config = strip_config_credentials(upgrade_config(info.config))
        return {key: value for key, value in config.items() if key not in RESUME_MUTABLE_KEYS} | {"command": info.kind}

    old, new = get_immutable_settings(stored), get_immutable_settings(requested)
    differences = [f"{key}={old[key]} (now {new[key]})" for key in old if key in new and old[key] != new[key]]
    if stored.fingerprint != requested.fingerprint:
        differences.append("a different dataset")
    return differences


def is_lease_held(run: RunDirectory) -> bool:
    try:
        with _create_file_lock(run).acquire(blocking=False):
            previous_holder = _read_previous_holder(run)
    except Timeout:
        return True
    except OSError:  # a read-only $DETLAB_HOME has no usable locks
        previous_holder = None
    return _read_live_heartbeat(run, previous_holder) is not None


@contextmanager
def hold_lease(run: RunDirectory) -> Iterator[bool]:
    """Hold the lease of `run` for the duration of the block and yield True, or yield False if it is already held."""
    try:
        acquired_lock = _create_file_lock(run).acquire(LOCK_TIMEOUT_SECONDS)
    except Timeout:
        yield False
        return
    with acquired_lock:
        holder = uuid.uuid4().hex
        if not (_wait_for_lease_expiry(run) and _try_acquire_lease(run, holder)):
            yield False
            return
        stop_event = threading.Event()
        thread = threading.Thread(
            target=_run_heartbeat_loop, args=(run, holder, stop_event), name="heartbeat", daemon=True
        )
        thread.start()
        try:
            yield True
        finally:
            stop_event.set()
            thread.join()


def _wait_for_lease_expiry(run: RunDirectory) -> bool:
    """Return True once the lease is free or expired, or False if its holder renews it.

    A recent heartbeat may be the last one of a killed process. Only the next heartbeat, or its absence, decides.
    """
    previous_holder = _read_previous_holder(run)
    if (initial := _read_live_heartbeat(run, previous_holder)) is None:
        return True
    print_status(f"Waiting up to {LEASE_TIMEOUT_SECONDS:g} s to check whether another process still uses {run.name}.")
    deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS  # the holder's clock may be ahead of the local one
    while (latest := _read_live_heartbeat(run, previous_holder)) == initial and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
    return latest in (None, initial)


def _try_acquire_lease(run: RunDirectory, holder: str) -> bool:
    """Write a heartbeat for `holder`, and return whether it persists.

    The storage has no atomic create-if-absent, so the last of several concurrent writers wins.
    """
    start_time = time.monotonic()
    _get_local_path(run, "holder").write_text(holder)
    _write_heartbeat(run, holder)
    if run.location.root != str(get_home_directory()):
        time.sleep(0.1 + 2 * (time.monotonic() - start_time))
    return _is_held_by(run, holder)


def _run_heartbeat_loop(run: RunDirectory, holder: str, stop_event: threading.Event) -> None:
    """Renew the lease until `stop_event` is set, then release it."""
    while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
        with suppress(OSError):  # retried at the next interval
            if not (heartbeat := _read_heartbeat(run)) or heartbeat.holder == holder:
                _write_heartbeat(run, holder)
    with suppress(OSError):
        if _is_held_by(run, holder):
            (run / HEARTBEAT_FILE).remove()


def _write_heartbeat(run: RunDirectory, holder: str) -> None:
    # Padded to a fixed size, because a remote reader requests the size first and may then read a newer heartbeat.
    (run / HEARTBEAT_FILE).write_bytes(Heartbeat(holder=holder).model_dump_json().ljust(100).encode())


def _read_heartbeat(run: RunDirectory) -> Heartbeat | None:
    try:
        return Heartbeat.model_validate_json((run / HEARTBEAT_FILE).read_bytes())
    except FileNotFoundError, ValidationError:  # a live holder replaces a damaged heartbeat at the next interval
        return None


def _is_held_by(run: RunDirectory, holder: str) -> bool:
    return (heartbeat := _read_heartbeat(run)) is not None and heartbeat.holder == holder


def _read_live_heartbeat(run: RunDirectory, dead_holder: str | None) -> Heartbeat | None:
    """Return the heartbeat of `run`, or None if it is missing, expired or from `dead_holder`."""
    heartbeat = _read_heartbeat(run)
    if heartbeat and heartbeat.holder != dead_holder and time.time() - heartbeat.time < LEASE_TIMEOUT_SECONDS:
        return heartbeat
    return None


def _read_previous_holder(run: RunDirectory) -> str | None:
    """Return the last holder of the file lock. Once the caller has the lock, it is dead regardless of its heartbeat."""
    file = _get_local_path(run, "holder")
    return file.read_text(errors="replace") if file.exists() else None


def _create_file_lock(run: RunDirectory) -> FileLock:
    return FileLock(_get_local_path(run, "lock"))


def _get_local_path(run: RunDirectory, suffix: str) -> Path:
    return get_home_directory() / "locks" / f"{hashlib.sha256(str(run.location).encode()).hexdigest()[:32]}.{suffix}"
