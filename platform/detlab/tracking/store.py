"""The MLflow store: SQLite under $DETLAB_HOME, unless MLFLOW_TRACKING_URI names another."""

import os
import re
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.logs import redirect_to_log_file
from detlab.tracking.health import is_server_uri
from detlab.tracking.local_store import (
    ARTIFACTS_DIRECTORY,
    DATABASE_FILE,
    EXPERIMENT_TAGS,
    check_database,
    format_database_uri,
    is_writable,
    prepare_local_store,
)
from detlab_pipelines.credentials import Uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

NO_TELEMETRY_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the event log keeps what an unavailable server has missed
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}


@dataclass(frozen=True)
class TrackingStore:
    client: MlflowClient
    experiment_id: str

    @cached_property
    def created_ms(self) -> int:
        """The creation time of the store's first experiment, which distinguishes it from another store at its URI."""
        from mlflow.entities import ViewType

        experiments = self.client.search_experiments(ViewType.ALL, 1, order_by=["creation_time ASC"])
        return next((experiment.creation_time or 0 for experiment in experiments), 0)


def is_local_store() -> bool:
    """Return whether the store is the one in $DETLAB_HOME, which MLFLOW_TRACKING_URI may also name."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    database = get_home_directory() / DATABASE_FILE
    return not uri or (uri.startswith("sqlite:///") and Path(uri.removeprefix("sqlite:///")).resolve() == database)


def get_tracking_uri() -> str:
    """Return the store's URI, with its credentials."""
    if is_local_store():
        return format_database_uri(get_home_directory() / DATABASE_FILE)
    uri = os.environ["MLFLOW_TRACKING_URI"]
    # Unescaped, a password with / or # would be taken for the host, and be printed as such.
    return str(Uri.parse(uri)) if "://" in uri else uri


def get_connection_uri() -> str:
    """Return the URI for MLflow to open. For the local store, first relocate it if $DETLAB_HOME has moved."""
    if is_local_store():
        return format_database_uri(prepare_local_store(get_home_directory()).database)
    uri = get_tracking_uri()
    if "://" not in uri and re.match(r"[^/][^@]*:[^@]*@", uri):
        raise UsageError("MLFLOW_TRACKING_URI has a login, but does not start with a scheme such as https://.")
    return uri


def open_store() -> TrackingStore:
    return _open_cached_store(get_connection_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME", "detlab"))


@lru_cache(maxsize=1)
def _open_cached_store(uri: str, experiment_name: str) -> TrackingStore:
    if is_local_store():
        check_database(get_home_directory())
    os.environ.update(
        _DEFAULT_ENVIRONMENT | dict(os.environ) | NO_TELEMETRY_ENVIRONMENT
    )  # MLflow reads these as it is imported
    from mlflow import MlflowClient
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()  # keyed by run id alone, so it would send a copied home's artifacts to the original
    redirect_to_log_file("mlflow", "alembic", "urllib3")
    home = get_home_directory()
    # Two processes that create one SQLite store concurrently leave it unusable.
    needs_lock = not is_server_uri(uri) and is_writable(home)
    with FileLock(home / "locks" / ".mlflow.lock") if needs_lock else nullcontext():
        client = MlflowClient(uri, uri)
        if experiment := client.get_experiment_by_name(experiment_name):
            return TrackingStore(client, experiment.experiment_id)
        artifact_location = (home / ARTIFACTS_DIRECTORY).as_uri() if is_local_store() else None
        return TrackingStore(client, client.create_experiment(experiment_name, artifact_location, EXPERIMENT_TAGS))
