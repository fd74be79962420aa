"""Accessing a cluster's MLflow server from outside the cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detlab.cluster.tunnel import MLFLOW_PORT, open_tunnel
from detlab.environment import override_environment
from detlab.tracking.queries import TrackedRun, list_tracked_runs


@contextmanager
def use_cluster_tracking(cluster: str | Path | None, local_port: int | None = None) -> Iterator[None]:
    """Point MLflow at the server on the head of `cluster` inside the block. Do nothing if `cluster` is None."""
    if cluster is None:
        yield
        return
    with open_tunnel(cluster, MLFLOW_PORT, local_port) as server, override_environment({"MLFLOW_TRACKING_URI": server}):
        yield


def list_cluster_runs(cluster: str | Path, storage: str | Path | None) -> list[TrackedRun]:
    with use_cluster_tracking(cluster):
        runs = list_tracked_runs()
        if storage is None and all(run.status != "running" for run in runs):
            return runs
        from detlab.cluster.connection import connect_cluster  # Ray is slow to import
        from detlab.cluster.job_launcher import JobLauncher

        # Only the cluster can distinguish a live run from one whose job was killed.
        with connect_cluster(cluster, None) as connection:
            JobLauncher(connection).run_control_job("reconcile_runs", storage=storage and str(storage))
        return list_tracked_runs()
