"""The record, kept in the run directory, of which events have been sent to each MLflow store."""

import hashlib

from pydantic import BaseModel

from detlab.environment import get_home_directory
from detlab.errors import DamagedRunError
from detlab.run_store.damage import convert_parse_errors, warn_once
from detlab.run_store.directory import SYNC_STATE_FILE, RunDirectory
from detlab.tracking.local_store import DATABASE_FILE, format_database_uri, prepare_local_store
from detlab.tracking.store import get_tracking_uri, is_local_store, open_store
from detlab_pipelines.credentials import Uri


class SyncState(BaseModel):
    store: str  # a hash of the tracking URI
    run_id: str
    events_sent: int = 0
    pages_to_end: int | None = None  # number of event log segments, if the last event sent was an EndEvent
    store_created_ms: int | None = None  # distinguishes the stores that have had this URI; None in release 0.1.0
    other_stores: list[SyncState] = []  # in the file only; the most recently synced first

    @classmethod
    def from_run(cls, run: RunDirectory) -> SyncState | None:
        """Return the sync state of `run`, or None if it has not been sent to the current store."""
        states, store_key = cls._read_states(run), get_store_key()
        former_homes = prepare_local_store(get_home_directory()).former_homes if states and is_local_store() else []
        for state in sorted(states, key=lambda state: state.store != store_key):
            # A former home may still be in use as the original of this copy, and have newer runs in a shared storage.
            if state.store == store_key or any(
                state.store == hash_text(format_database_uri(home.directory / DATABASE_FILE))
                and run.read_info().created <= home.last_write_time
                for home in former_homes
            ):
                return state.model_copy(update={"store": store_key})
        return None

    @classmethod
    def _read_states(cls, run: RunDirectory) -> list[SyncState]:
        if not (file := run / SYNC_STATE_FILE).exists():
            return []
        try:
            with convert_parse_errors(run.name, file):
                latest = cls.model_validate_json(file.read_bytes())
        except DamagedRunError as error:
            warn_once(f"{error} The next sync to MLflow rewrites that file.")
            return []
        return [latest.model_copy(update={"other_stores": []}), *latest.other_stores]

    def write(self, run: RunDirectory) -> None:
        other_stores = [state for state in self._read_states(run) if state.store != self.store]
        state = self.model_copy(update={"store_created_ms": open_store().created_ms, "other_stores": other_stores})
        (run / SYNC_STATE_FILE).write_bytes(state.model_dump_json().encode())


def get_store_key() -> str:
    uri = get_tracking_uri()
    return hash_text(uri if is_local_store() or "://" not in uri else str(Uri.parse(uri).without_credentials()))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
