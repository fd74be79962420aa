"""`detlab.runs`: listing the tracked runs."""

from pathlib import Path

from detlab.cluster.remote_tracking import list_cluster_runs
from detlab.tracking.queries import TrackedRun, list_tracked_runs
from detlab.tracking.reconciliation import reconcile_runs


def runs(*, storage: str | Path | None = None, cluster: str | Path | None = None) -> list[TrackedRun]:
    """List the runs in MLflow, after reconciling their statuses with their run directories.

    Args:
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        cluster: Cluster file for `ray up`. If given, the runs are read from that cluster's MLflow.

    Returns:
        All runs, oldest first.
    """
    if cluster:
        return list_cluster_runs(cluster, storage)
    reconcile_runs(storage)
    return list_tracked_runs()
