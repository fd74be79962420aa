"""Bringing MLflow up to date with the run directories of a storage."""

from contextlib import suppress
from pathlib import Path

from detlab.console import print_status
from detlab.environment import get_home_directory
from detlab.errors import UsageError, summarize_error
from detlab.run_store.damage import skip_damaged_run
from detlab.run_store.directory import RunDirectory, RunInfo
from detlab.run_store.lease import is_lease_held
from detlab.run_store.storage import get_storage_root, read_run_infos
from detlab.tracking.local_store import is_writable
from detlab.tracking.queries import RunIndex, read_run_index
from detlab.tracking.store import is_local_store
from detlab.tracking.tracker import Tracker
from detlab.tracking.writer import RunWriter
from detlab_pipelines.findings import format_names


def reconcile_runs(storage: str | Path | None = None) -> None:
    """Mark runs whose process was killed as interrupted, and send MLflow the events that it has missed.

    Runs that were deleted from MLflow are not sent again, and damaged runs are skipped with a warning.
    """
    run_infos = sorted(read_run_infos(get_storage_root(storage)), key=lambda pair: pair[1].created)  # parents first
    index = None
    with suppress(UsageError):  # killed runs are marked even while MLflow is down
        index = read_run_index()
    writers = []
    for run, info in run_infos:
        with skip_damaged_run():
            if writer := _prepare_writer(run, info, index):
                writers.append(writer)
    if not (writers and index):
        return
    if is_local_store() and not is_writable(home := get_home_directory()):
        names = format_names(writer.run.name for writer in writers)
        print_status(f"{home} is read-only, so MLflow cannot receive the latest events of {names}.", "yellow")
        return
    with Tracker() as tracker:
        for writer in writers:
            tracker.add(writer)


def _prepare_writer(run: RunDirectory, info: RunInfo, index: RunIndex | None) -> RunWriter | None:
    """End `run` if its process was killed. Return its writer if MLflow should receive events, otherwise None."""
    writer = RunWriter(run)
    if index and _is_deleted(writer, info, index):
        return None
    if index and writer.sync_state and writer.sync_state.run_id not in index.active_ids:
        writer.sync_state = None  # a new store has this URI, as on a new head node
    if writer.is_fully_synced() or is_lease_held(run.get_sibling(info.parent) if info.parent else run):
        return None
    if not writer.read_history().ended:
        try:
            run.record_end(
                "interrupted", "The process was killed. Rerun the command to resume from the last checkpoint."
            )
        except OSError as error:
            print_status(
                f"The run '{run.name}' was killed, which cannot be recorded ({summarize_error(error)}).", "yellow"
            )
    return writer


def _is_deleted(writer: RunWriter, info: RunInfo, index: RunIndex) -> bool:
    """Return whether the store had the run, which was then deleted, or also purged by `mlflow gc`."""
    state = writer.sync_state
    if state and state.run_id in index.active_ids:
        return False
    if info.key in index.deleted_keys:
        return True
    if state is None:
        return False
    if state.store_created_ms is None:  # release 0.1.0: assume the same store if it is older than the last sent event
        sent_events = writer.read_history().events[: state.events_sent]
        return index.store_created_ms / 1000 < max((event.time for event in sent_events), default=info.created)
    return state.store_created_ms == index.store_created_ms
