"""Querying runs, metrics and artifacts in MLflow."""

import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from detlab.errors import UsageError, summarize_error
from detlab.tracking.health import check_responsive, is_server_uri
from detlab.tracking.store import TrackingStore, get_tracking_uri, open_store
from detlab_pipelines.credentials import strip_config_credentials

if TYPE_CHECKING:
    from mlflow.entities import Run

MAX_SEARCH_RESULTS = 50_000  # MLflow's limit for one query
CLIENT_PACKAGES = ("mlflow", "sqlalchemy", "requests", "urllib3")
DETLAB_RUN_FILTER = "tags.`detlab.key` != ''"


@dataclass(frozen=True)
class TrackedRun:
    name: str
    run_id: str
    status: str
    kind: str
    parent_id: str | None
    started: datetime
    params: dict[str, str]
    metrics: dict[str, float]  # a finished run's `ap`, `ap50`, ... are those of its best validation
    facts: dict[str, str]  # hardware, fingerprint, folder, ...

    @classmethod
    def from_mlflow(cls, run: Run) -> TrackedRun:
        tags = run.data.tags
        metadata = {key.removeprefix("detlab."): value for key, value in tags.items() if key.startswith("detlab.")}
        return cls(
            name=run.info.run_name or run.info.run_id,
            run_id=run.info.run_id,
            status=metadata["status"],
            kind=metadata["kind"],
            parent_id=tags.get("mlflow.parentRunId"),
            started=datetime.fromtimestamp(run.info.start_time / 1000).astimezone(),
            params=strip_config_credentials(run.data.params),
            metrics=run.data.metrics,
            facts=metadata,
        )


@dataclass(frozen=True)
class RunIndex:
    """detlab's runs in all experiments of the store."""

    active_ids: set[str]
    deleted_keys: set[str]  # of the runs that are deleted, until `mlflow gc` purges them
    store_created_ms: int


def list_tracked_runs(filter_string: str = DETLAB_RUN_FILTER) -> list[TrackedRun]:
    """Return the runs that match `filter_string`, oldest first."""
    with connect_store() as store:
        runs = store.client.search_runs([store.experiment_id], filter_string, max_results=MAX_SEARCH_RESULTS)
    return [TrackedRun.from_mlflow(run) for run in reversed(runs)]


def read_run_index() -> RunIndex:
    with connect_store() as store:
        from mlflow.entities import LifecycleStage, ViewType

        experiments = store.client.search_experiments(ViewType.ALL, MAX_SEARCH_RESULTS)
        experiment_ids = [experiment.experiment_id for experiment in experiments]
        runs = store.client.search_runs(experiment_ids, DETLAB_RUN_FILTER, ViewType.ALL, MAX_SEARCH_RESULTS)
        active_ids = {run.info.run_id for run in runs if run.info.lifecycle_stage == LifecycleStage.ACTIVE}
        deleted_keys = {run.data.tags["detlab.key"] for run in runs if run.info.run_id not in active_ids}
        return RunIndex(active_ids, deleted_keys, store.created_ms)


def restore_run(run_id: str) -> bool:
    """Undo the deletion of a run, if any. Return False if the store does not have the run at all."""
    client = open_store().client
    from mlflow.entities import LifecycleStage
    from mlflow.exceptions import MlflowException

    try:
        if client.get_run(run_id).info.lifecycle_stage == LifecycleStage.DELETED:
            client.restore_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return True


def find_run(name_or_id: str) -> TrackedRun:
    """Return the run with this name or MLflow id; the newest if several have the name."""
    if re.fullmatch(r"[\w.+=-]+", name_or_id):  # so it is safe in a query
        attribute = "run_id" if re.fullmatch("[0-9a-f]{32}", name_or_id) else "run_name"
        if runs := list_tracked_runs(f"{DETLAB_RUN_FILTER} and attributes.{attribute} = '{name_or_id}'"):
            return runs[-1]
    close_matches = difflib.get_close_matches(name_or_id, [run.name for run in list_tracked_runs()], n=1)
    hint = f"Did you mean '{close_matches[0]}'?" if close_matches else "`detlab runs` lists them."
    raise UsageError(f"There is no run '{name_or_id}'. {hint}")


def list_child_runs(parent: TrackedRun) -> list[TrackedRun]:
    return list_tracked_runs(f"{DETLAB_RUN_FILTER} and tags.`mlflow.parentRunId` = '{parent.run_id}'")


def get_metric_history(run: TrackedRun, name: str) -> dict[int, float]:
    """Return the values of metric `name` by step. A step repeated after a crash gets its latest value."""
    with connect_store() as store:
        points = store.client.get_metric_history(run.run_id, name)
    return {point.step: point.value for point in sorted(points, key=lambda point: (point.step, point.timestamp))}


def list_artifact_names(run: TrackedRun) -> set[str]:
    with connect_store() as store:
        return {artifact.path for artifact in store.client.list_artifacts(run.run_id)}


def fetch_artifact(run: TrackedRun, name: str, output_directory: Path) -> Path:
    if name not in list_artifact_names(run):
        raise UsageError(f"Run '{run.name}' ({run.status}) has no {name}.")
    return download_artifact(run, name, output_directory)


def download_artifact(run: TrackedRun, name: str, output_directory: Path) -> Path:
    with connect_store() as store:
        return Path(store.client.download_artifacts(run.run_id, name, str(output_directory)))


def log_text_artifact(run_id: str, name: str, text: str) -> None:
    with connect_store() as store:
        store.client.log_text(run_id, text, name)


@contextmanager
def connect_store() -> Iterator[TrackingStore]:
    """Yield the store, and convert the errors of MLflow and its clients in the block to UsageError."""
    if is_server_uri(uri := get_tracking_uri()):
        check_responsive(uri)
    with _convert_errors(lambda error: not isinstance(error, UsageError)):  # such as a missing database driver
        store = open_store()
    with _convert_errors(lambda error: type(error).__module__.startswith(CLIENT_PACKAGES)):
        yield store


@contextmanager
def _convert_errors(is_store_error: Callable[[Exception], bool]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_store_error(error):
            raise
        raise UsageError(f"Cannot use MLflow: {summarize_error(error)}") from None  # the cause may hold credentials
