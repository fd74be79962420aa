"""The background thread that syncs runs to MLflow. It is the only writer, and never blocks training."""

import logging
import threading
from typing import Self

from detlab.console import print_status
from detlab.errors import summarize_error
from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import StartEvent
from detlab.tracking.health import is_server_uri, is_unresponsive
from detlab.tracking.queries import restore_run
from detlab.tracking.store import get_tracking_uri
from detlab.tracking.writer import RunWriter

SYNC_INTERVAL_SECONDS = 2.0
MAX_CONSECUTIVE_FAILURES = 3


class Tracker:
    def __init__(self) -> None:
        self.writers: dict[str, RunWriter] = {}
        self.stop_event = threading.Event()
        self.sync_error: Exception | None = None  # of the latest sync
        self.timed_out = False
        self.thread = threading.Thread(target=self._run_sync_loop, name="tracker", daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop_event.set()
        self._join_thread()
        if self.error:
            hint = "Nothing is lost: `detlab runs` retries the sync."
            print_status(f"MLflow sync is incomplete ({summarize_error(self.error)}). {hint}", "yellow")

    @property
    def error(self) -> Exception | None:
        """The reason why MLflow may be out of date, or None."""
        return TimeoutError("the server timed out") if self.timed_out else self.sync_error

    def watch(self, run: RunDirectory) -> None:
        """Sync `run` periodically. Watch a parent run before its children."""
        if run.name not in self.writers:
            self.add(RunWriter(run))

    def add(self, writer: RunWriter) -> None:
        self.writers[writer.run.name] = writer

    def get_run_id(self, run: RunDirectory) -> str | None:
        sync_state = self.writers[run.name].sync_state
        return sync_state.run_id if sync_state else None

    def _join_thread(self) -> None:
        """Wait for uploads of any size, but not for a hung server, on which each call blocks for most of a minute."""
        uri = get_tracking_uri()
        self.thread.join(SYNC_INTERVAL_SECONDS)
        while self.thread.is_alive():
            if is_server_uri(uri) and is_unresponsive(uri):
                self.timed_out = self.thread.is_alive()
                return
            self.thread.join(SYNC_INTERVAL_SECONDS)

    def _run_sync_loop(self) -> None:
        is_last_sync = False
        while not is_last_sync:
            is_last_sync = self.stop_event.wait(SYNC_INTERVAL_SECONDS)
            self.sync_error = self._sync_runs()

    def _sync_runs(self) -> Exception | None:
        """Sync each run and return the last error. One rejected run is skipped; consecutive errors mean an outage."""
        last_error, num_consecutive_failures = None, 0
        for writer in list(self.writers.values()):
            if self.timed_out:
                break
            try:
                _restore_if_resumed(writer)
                writer.sync_run()
                num_consecutive_failures = 0
            except Exception as error:  # the next sync retries after any error
                if not self.sync_error:
                    logging.getLogger("mlflow").exception("MLflow sync failed")
                last_error, num_consecutive_failures = error, num_consecutive_failures + 1
                if num_consecutive_failures == MAX_CONSECUTIVE_FAILURES:
                    break
        return last_error


def _restore_if_resumed(writer: RunWriter) -> None:
    """Make a run visible again if it was deleted from MLflow and is now being trained further."""
    if state := writer.sync_state:
        unsent_events = writer.read_history().events[state.events_sent :]
        if any(isinstance(event, StartEvent) for event in unsent_events) and not restore_run(state.run_id):
            writer.sync_state = None
