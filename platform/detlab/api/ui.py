"""`detlab.ui`: the MLflow web UI for the local store or a cluster's."""

import os
import socket
import subprocess
import sys
import threading
import time
import webbrowser
from pathlib import Path

from detlab.cluster.remote_tracking import use_cluster_tracking
from detlab.console import print_status
from detlab.errors import UsageError
from detlab.logs import get_log_path, log_lines
from detlab.tracking.health import is_server_uri
from detlab.tracking.queries import connect_store
from detlab.tracking.reconciliation import reconcile_runs
from detlab.tracking.store import get_connection_uri, get_tracking_uri
from detlab_pipelines.credentials import strip_credentials

SHUTDOWN_TIMEOUT_SECONDS = 10.0


def ui(*, port: int = 5000, browser: bool = True, cluster: str | Path | None = None) -> None:
    """Serve the MLflow UI on localhost until Ctrl-C. If `MLFLOW_TRACKING_URI` is a server, open it and return.

    Args:
        port: Local port to listen on.
        browser: Whether to open the UI in a web browser.
        cluster: Cluster file for `ray up`. If given, `port` is forwarded to that cluster's MLflow server.
    """
    if not cluster and is_server_uri(get_tracking_uri()):
        reconcile_runs()
        _show_url(strip_credentials(get_tracking_uri()).rstrip("/") + _get_runs_url_path(), browser)
    elif _is_port_open(port):
        raise UsageError(f"Port {port} is in use. Choose another with --port.")
    elif cluster:
        _forward_cluster_ui(cluster, port, browser)
    else:
        _serve_local_ui(port, browser)


def _forward_cluster_ui(cluster: str | Path, port: int, browser: bool) -> None:
    with use_cluster_tracking(cluster, port):
        _show_url(get_tracking_uri() + _get_runs_url_path(), browser)
        while _is_port_open(port):
            time.sleep(2)
    raise ConnectionError(f"Lost the connection to the head node of {cluster}.")


def _serve_local_ui(port: int, browser: bool) -> None:
    reconcile_runs()
    runs_path = _get_runs_url_path()
    options = ["--no-serve-artifacts", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # Unlike a command line, the environment is not visible to other users, and the URI may contain a password.
    variables = {"MLFLOW_BACKEND_STORE_URI": get_connection_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as server:
        log_thread = threading.Thread(target=log_lines, args=("mlflow.server", server.stdout), daemon=True)
        log_thread.start()
        try:
            while server.poll() is None and not _is_port_open(port):
                time.sleep(0.2)
            if server.poll() is None:
                _show_url(f"http://127.0.0.1:{port}{runs_path}", browser)
            if server.wait():
                raise RuntimeError(f"The MLflow server exited with status {server.returncode}. See {get_log_path()}.")
        finally:
            server.terminate()
            log_thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def _get_runs_url_path() -> str:
    with connect_store() as store:
        return f"/#/experiments/{store.experiment_id}/runs"


def _show_url(url: str, browser: bool) -> None:
    print_status(f"MLflow is at {url}")
    if browser:
        webbrowser.open(url)


def _is_port_open(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
