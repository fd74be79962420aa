"""Syncing one run's event log and artifacts to MLflow. Every step is idempotent."""

import json
import re
import tempfile
from typing import Any

import yaml

from detlab.run_store.directory import FIRST_BATCH_FILE, NON_ARTIFACT_NAMES, RunDirectory
from detlab.run_store.events import EndEvent, Event, ProgressEvent, RunHistory, RunStatus, StartEvent, ValidationEvent
from detlab.tracking.dataset_input import build_dataset_input
from detlab.tracking.store import TrackingStore, open_store
from detlab.tracking.sync_state import SyncState, get_store_key, hash_text
from detlab_pipelines.credentials import strip_config_credentials, strip_credentials
from detlab_pipelines.storage import StoragePath

MLFLOW_STATUS: dict[RunStatus, str] = {"finished": "FINISHED", "stopped early": "KILLED", "interrupted": "KILLED"}
METRIC_BATCH_SIZE = 1000
MAX_PARAM_LENGTH = 500  # characters; config.yaml has the untruncated values
MAX_TAG_LENGTH = 5000


class RunWriter:
    def __init__(self, run: RunDirectory) -> None:
        self.run, self.reader = run, run.open_reader()
        self.events: list[Event] = []
        self.sync_state = SyncState.from_run(run)

    def read_history(self) -> RunHistory:
        self.events += self.reader.read()
        return RunHistory(self.events)

    def is_fully_synced(self) -> bool:
        """Return whether MLflow has the final event, without reading the log (one remote request per segment)."""
        num_segments = self.sync_state.pages_to_end if self.sync_state else None
        return num_segments is not None and not self.reader.has_segment(num_segments)

    def sync_run(self) -> None:
        history = self.read_history()
        if self.sync_state and self.sync_state.events_sent >= len(self.events):
            return
        store = open_store()  # before any import of MLflow, which it configures
        from mlflow.entities import Metric

        sync_state = self.sync_state = self.sync_state or self._get_or_create_run(store)
        if not sync_state.events_sent:
            store.client.log_inputs(sync_state.run_id, [build_dataset_input(self.run.read_info())])
        # MLflow deduplicates points by step and timestamp, so resending after a crash adds no duplicates.
        points = [
            Metric(name, value, int(event.time * 1000), event.step)
            for event in _select_metric_events(self.events, sync_state.events_sent)
            for name, value in _get_event_metrics(event).items()
        ]
        for start in range(0, len(points), METRIC_BATCH_SIZE):
            store.client.log_batch(sync_state.run_id, points[start : start + METRIC_BATCH_SIZE])
        # The image precedes the first progress event. It is logged now, since it shows a wrong setting early.
        first_progress_index = next((i for i, event in enumerate(self.events) if isinstance(event, ProgressEvent)), -1)
        if first_progress_index >= sync_state.events_sent and (file := self.run / FIRST_BATCH_FILE).exists():
            _log_artifact(store, sync_state.run_id, file)
        for index in range(sync_state.events_sent, len(self.events)):
            if isinstance(event := self.events[index], StartEvent):
                self._log_start(
                    store, sync_state.run_id, event, is_first=RunHistory(self.events[:index]).started is None
                )
            elif isinstance(event, EndEvent):
                self._log_end(store, sync_state.run_id, event, RunHistory(self.events[: index + 1]))
        num_segments = self.reader.num_segments if history.ended else None
        self.sync_state = sync_state.model_copy(update={"events_sent": len(self.events), "pages_to_end": num_segments})
        self.sync_state.write(self.run)

    def _get_or_create_run(self, store: TrackingStore) -> SyncState:
        """Create the MLflow run, or reuse it if a process was killed before it wrote the sync state."""
        info = self.run.read_info()
        key = info.key
        if existing_runs := store.client.search_runs([store.experiment_id], f"tags.`detlab.key` = '{key}'"):
            return SyncState(store=get_store_key(), run_id=existing_runs[0].info.run_id)
        metadata = info.model_dump(
            include={"kind", "code", "data", "fingerprint", "entry", "command"}, exclude_none=True
        )
        tags = _make_detlab_tags(metadata | {"key": key, "status": "running", "folder": self.run.location})
        if info.parent and (parent := SyncState.from_run(self.run.get_sibling(info.parent))):
            tags["mlflow.parentRunId"] = parent.run_id
        created = store.client.create_run(store.experiment_id, int(info.created * 1000), tags, info.name)
        return SyncState(store=get_store_key(), run_id=created.info.run_id)

    def _log_start(self, store: TrackingStore, run_id: str, event: StartEvent, is_first: bool) -> None:
        """Log the tags and the config. MLflow parameters are immutable, so they are logged only if `is_first`."""
        from mlflow.entities import Param, RunTag

        params = [Param(key, _format_param(value)) for key, value in _get_params(event).items()] if is_first else []
        tags = _make_detlab_tags({**event.facts, "status": "running", "message": ""})
        # The note is Markdown, which renders indented lines verbatim.
        tags["mlflow.note.content"] = "\n\n".join(f"    {note}" for note in event.notes)
        store.client.log_batch(
            run_id, params=params, tags=[RunTag(key, value[:MAX_TAG_LENGTH]) for key, value in tags.items()]
        )
        config = yaml.safe_dump(strip_config_credentials(event.config), sort_keys=False, default_flow_style=None)
        store.client.log_text(run_id, config, "config.yaml")
        store.client.update_run(run_id, "RUNNING")

    def _log_end(self, store: TrackingStore, run_id: str, event: EndEvent, history: RunHistory) -> None:
        from mlflow.entities import Metric, RunTag

        values: dict[str, Any] = {"train_seconds": event.train_seconds, "images_per_second": event.images_per_second}
        if best := history.best:
            values |= best.metrics | best.cost | {"best_epoch": best.epoch}
        timestamp = int(event.time * 1000)
        step = max(
            (logged_event.step for logged_event in history.events if isinstance(logged_event, ProgressEvent)), default=0
        )
        metrics = [Metric(name, value, timestamp, step) for name, value in values.items() if value is not None]
        tags = _make_detlab_tags({"status": event.status, "message": event.message[:2000]})
        store.client.log_batch(run_id, metrics, tags=[RunTag(*pair) for pair in tags.items()])
        if summary := history.summary:
            store.client.log_dict(run_id, summary.model_dump(), "summary.json")
        if history.is_complete:
            self._log_artifacts(store, run_id)
        store.client.set_terminated(run_id, MLFLOW_STATUS.get(event.status, "FAILED"), timestamp)

    def _log_artifacts(self, store: TrackingStore, run_id: str) -> None:
        for file in self.run.location.list_children():
            if not (file.name in NON_ARTIFACT_NAMES or file.name.endswith(".partial")):
                _log_artifact(store, run_id, file)


def _log_artifact(store: TrackingStore, run_id: str, file: StoragePath) -> None:
    if file.is_local:
        store.client.log_artifact(run_id, file.path)
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        local_copy = StoragePath.from_uri(temp_directory) / file.name
        file.copy_to(local_copy)
        store.client.log_artifact(run_id, local_copy.path)


def _get_params(event: StartEvent) -> dict[str, Any]:
    """Return the values in use. A run that does not train has none for the settings that training would resolve."""
    config = strip_config_credentials(event.config) | event.resolved
    return config if event.facts else {key: value for key, value in config.items() if value is not None}


def _select_metric_events(events: list[Event], start: int) -> list[ProgressEvent | ValidationEvent]:
    """Return the events with metrics from index `start`, without the validations that a resume repeated exactly."""
    selected: list[ProgressEvent | ValidationEvent] = []
    metrics_by_step: dict[int, dict[str, float]] = {}
    for index, event in enumerate(events):
        if isinstance(event, ValidationEvent):
            if index >= start and metrics_by_step.get(event.step) != event.metrics:
                selected.append(event)
            metrics_by_step[event.step] = event.metrics
        elif index >= start and isinstance(event, ProgressEvent):
            selected.append(event)
    return selected


def _get_event_metrics(event: ProgressEvent | ValidationEvent) -> dict[str, float]:
    if isinstance(event, ValidationEvent):
        per_class = {f"val_class/{sanitize_metric_name(name)}": value for name, value in event.per_class.items()}
        return {f"val/{name}": value for name, value in event.metrics.items()} | per_class | {"epoch": event.epoch}
    values = event.model_dump(include={"loss", "lr", "gradient_norm", "images_per_second", "data_wait"})
    terms = {f"loss/{sanitize_metric_name(name)}": value for name, value in event.terms.items()}
    return {f"train/{name}": value for name, value in values.items()} | terms


def sanitize_metric_name(name: str) -> str:
    """Return a valid MLflow metric name. A changed `name` gets a hash suffix to prevent collisions."""
    sanitized = re.sub(r"[^\w -]", "_", name)[:100]
    return sanitized if sanitized == name else f"{sanitized}-{hash_text(name)[:6]}"


def _make_detlab_tags(tags: dict[str, Any]) -> dict[str, str]:
    return {f"detlab.{key}": strip_credentials(str(value))[:MAX_TAG_LENGTH] for key, value in tags.items()}


def _format_param(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:MAX_PARAM_LENGTH]
