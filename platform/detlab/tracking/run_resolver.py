"""Resolving a RUN argument: a name, an MLflow id, a path, a registered model's URI or a command's result."""

import re
import sqlite3
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from detlab.arguments import RunReference, format_run_reference
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, RunDirectory
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.local_store import list_active_run_ids
from detlab.tracking.queries import DETLAB_RUN_FILTER, TrackedRun, find_run, list_tracked_runs
from detlab.tracking.registry import MODEL_URI_PREFIX
from detlab.tracking.store import is_local_store
from detlab.tracking.sync_state import SyncState
from detlab_pipelines.storage import StoragePath

MAX_LISTED_RUNS = 10


class AmbiguousRunError(UsageError):
    """A name denotes several runs."""


@dataclass(frozen=True)
class ResolvedRun:
    """At least one of `directory`, `tracked`, `file` and `model_uri` is set."""

    name: str
    run_id: str | None = None
    directory: RunDirectory | None = None
    tracked: TrackedRun | None = None  # set only if resolving the reference needed MLflow
    file: StoragePath | None = None  # if the reference is a path other than a run directory; it may not exist
    model_uri: str | None = None
    is_in_storage: bool = False  # found by name in the user's storage, and therefore trusted


def resolve_run(run: RunReference, storage: str | Path | None = None, use_storage: bool = True) -> ResolvedRun:
    """Return the one run that `run` denotes. Raise `UsageError` if there is none, or if there are several.

    A name is looked up in the storage and in MLflow, or only in MLflow without `use_storage`. If `storage` is given
    and has a run of that name, that run is meant.
    """
    reference = format_run_reference(run)
    if not isinstance(run, str | Path):
        return _resolve_result(run, reference, storage, use_storage)
    if reference.startswith(MODEL_URI_PREFIX):
        return ResolvedRun(reference, model_uri=reference)
    is_name = re.fullmatch(r"\w[\w.+=-]*", reference) is not None
    stored = _find_in_storage(reference, storage) if use_storage and is_name else None
    if is_checkpoint_path(reference):
        if stored and Path(reference).is_file():
            raise AmbiguousRunError(
                f"'{reference}' is both a run and a file. Pass {_get_location(stored)} or ./{reference} instead."
            )
        return stored or _resolve_path(reference)
    if stored and (storage or _is_only_run_in_local_store(stored)):
        return stored
    if not stored and (not is_name or re.fullmatch("[0-9a-f]{32}", reference)):
        return _resolve_tracked(find_run(reference), storage, use_storage)
    return _resolve_name(reference, stored)


def is_checkpoint_path(run: str) -> bool:
    return not run.startswith(MODEL_URI_PREFIX) and ("/" in run or run.endswith(".safetensors") or Path(run).is_file())


def make_reference_absolute(run: str, storage: str | Path | None) -> str:
    """Return `run` as an absolute path if it is a path. Raise `AmbiguousRunError` if it also names a stored run."""
    if not is_checkpoint_path(run):
        return run
    is_run_name = "/" not in run and resolve_run(run, storage).is_in_storage
    return run if is_run_name else str(StoragePath.from_uri(run))


def _resolve_result(result: object, name: str, storage: str | Path | None, use_storage: bool) -> ResolvedRun:
    """Resolve a result by its directory or its MLflow id, since its name may be ambiguous."""
    folder, run_id = getattr(result, "folder", None), getattr(result, "run_id", None)
    if use_storage:
        stored = _find_in_storage(name, storage)
        if stored and (_get_location(stored) == folder or (run_id and stored.run_id == run_id)):
            return stored
        if folder and (directory := RunDirectory(StoragePath.from_uri(folder))).exists():
            return _describe_directory(name, directory)
    return resolve_run(run_id or name, storage, use_storage)


def _resolve_path(path: str) -> ResolvedRun:
    location = StoragePath.from_uri(path)
    name = str(location) if "://" in path else path
    if (directory := RunDirectory(location)).exists():
        return _describe_directory(name, directory)
    if (location / BEST_CHECKPOINT_FILE).exists():
        return ResolvedRun(name, file=location / BEST_CHECKPOINT_FILE)
    parent, num_matches = re.subn(rf"/{re.escape(BEST_CHECKPOINT_FILE)}(?=$|\?)", "", str(location))
    if num_matches and (directory := RunDirectory(StoragePath(parent))).exists():
        return replace(_describe_directory(name, directory), file=location)
    return ResolvedRun(name, file=location)


def _resolve_tracked(tracked: TrackedRun, storage: str | Path | None, use_storage: bool) -> ResolvedRun:
    stored = _find_in_storage(tracked.name, storage) if use_storage else None
    if stored and _is_same_run(stored, tracked):
        return replace(stored, run_id=tracked.run_id, tracked=tracked)
    return ResolvedRun(tracked.name, tracked.run_id, tracked=tracked)


def _resolve_name(name: str, stored: ResolvedRun | None) -> ResolvedRun:
    try:
        tracked_runs = list_tracked_runs(f"{DETLAB_RUN_FILTER} and attributes.run_name = '{name}'")
    except UsageError:  # MLflow is unreachable
        if stored:
            return stored
        raise
    candidates = [stored] if stored else []
    for tracked in tracked_runs or ([] if stored else [find_run(name)]):  # `find_run` raises, with a suggestion
        if stored and _is_same_run(stored, tracked):
            candidates[0] = replace(stored, run_id=tracked.run_id, tracked=tracked)
        elif not (stored and tracked.facts["folder"] == _get_location(stored)):  # else deleted, and then replaced
            candidates.append(ResolvedRun(name, tracked.run_id, tracked=tracked))
    if len(candidates) > 1:
        lines = "".join(f"\n  {run.run_id or 'no id'}  {_get_location(run)}" for run in candidates[:MAX_LISTED_RUNS])
        raise AmbiguousRunError(
            f"The name '{name}' is ambiguous: {len(candidates):,} runs have it. Pass the MLflow id or the directory "
            f"of one, or its --storage:{lines}"
        )
    return candidates[0]


def _find_in_storage(name: str, storage: str | Path | None) -> ResolvedRun | None:
    with suppress(OSError):  # MLflow's copy needs no access to the storage
        if (directory := get_run_directory(get_storage_root(storage), name)).exists():
            return replace(_describe_directory(name, directory), is_in_storage=True)
    return None


def _describe_directory(name: str, directory: RunDirectory) -> ResolvedRun:
    sync_state = SyncState.from_run(directory)
    return ResolvedRun(name, sync_state.run_id if sync_state else None, directory)


def _get_location(run: ResolvedRun) -> str:
    if run.directory:
        return str(run.directory.location)
    assert run.tracked is not None
    return run.tracked.facts["folder"]


def _is_same_run(stored: ResolvedRun, tracked: TrackedRun) -> bool:
    assert stored.directory is not None
    return tracked.facts["key"] == stored.directory.read_info().key


def _is_only_run_in_local_store(stored: ResolvedRun) -> bool:
    """Return whether MLflow's store is the local one, and has no other run with the name of `stored`."""
    with suppress(sqlite3.Error):  # MLflow then reports the cause
        return is_local_store() and set(list_active_run_ids(get_home_directory(), stored.name)) <= {stored.run_id}
    return False
