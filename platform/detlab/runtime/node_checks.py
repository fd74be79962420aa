"""Probing storage and MLflow from every node, with a timeout and without reserving a CPU or GPU."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from detlab.errors import UsageError, summarize_error
from detlab.run_store.storage import create_marker_file
from detlab.runtime.resources import list_cluster_nodes
from detlab.tracking.health import is_server_uri, ping_server
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.storage import StoragePath

PROBE_TIMEOUT_SECONDS = 60.0  # a node may first have to start a process, and fetch the job's code
LOCAL_FILESYSTEM_TYPES = ("apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
SHARED_STORAGE_HINT = "Pass a --storage that all nodes share: a shared directory, or a URI such as s3://bucket/prefix."


@dataclass(frozen=True)
class ProbeResult[Value]:
    node_id: str
    address: str
    value: Value | None = None
    error: str | None = None  # the probe's exception, or why it did not return


def run_on_every_node[Value](
    probe: Callable[[], Value], timeout: float = PROBE_TIMEOUT_SECONDS
) -> list[ProbeResult[Value]]:
    """Run `probe` concurrently, once on each live node, and wait at most `timeout` seconds."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    task: Any = ray.remote(num_cpus=0, max_retries=0)(_run_probe)
    refs = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(probe)
        for node in nodes
    ]
    _, pending = ray.wait(refs, num_returns=len(refs), timeout=timeout)

    def get_result(ref: ray.ObjectRef) -> tuple[Value | None, str | None]:
        if ref in pending:
            ray.cancel(ref, force=True)
            return None, f"timed out after {timeout:g} s"
        try:
            return ray.get(ref)
        except ray.exceptions.RayError as error:
            return None, summarize_error(getattr(error, "cause", error))

    return [
        ProbeResult(node["NodeID"], node["NodeManagerAddress"], *get_result(ref))
        for node, ref in zip(nodes, refs, strict=True)
    ]


def probe_storage(root: StoragePath, timeout: float = PROBE_TIMEOUT_SECONDS) -> list[ProbeResult[None]]:
    """Test that each node sees a file that this process wrote under `root`, and can write to its directory."""
    with create_marker_file(root) as marker:
        return run_on_every_node(partial(_check_read_write, marker), timeout)


def probe_tracking(server: str, timeout: float = PROBE_TIMEOUT_SECONDS) -> list[ProbeResult[None]]:
    """Test that each node reaches the MLflow `server`, an http(s) URL."""
    return run_on_every_node(partial(ping_server, strip_credentials(server)), timeout)


def check_storage(root: StoragePath) -> None:
    """Raise `UsageError` if a node cannot read and write `root`."""
    _raise_on_failure(probe_storage(root), f"use the storage {root}", SHARED_STORAGE_HINT)
    _reject_local_disk(root, SHARED_STORAGE_HINT)


def check_file(file: StoragePath) -> None:
    """Raise `UsageError` if a node cannot see `file`."""
    hint = "Copy its directory to a shared disk, or pass a --storage URI to upload it to."
    _raise_on_failure(run_on_every_node(partial(_check_exists, file)), f"read {file}", hint)
    _reject_local_disk(file, hint)


def check_tracking(uri: str) -> None:
    """Raise `UsageError` if a node cannot reach `uri`. Skip a file or database, to which only the driver writes."""
    if is_server_uri(uri):
        hint = "Start the server, or set MLFLOW_TRACKING_URI to an address that all nodes can reach."
        _raise_on_failure(probe_tracking(uri), f"reach MLflow at {strip_credentials(uri)}", hint)


def _reject_local_disk(path: StoragePath, hint: str) -> None:
    """Reject a node-local `path` if the autoscaler has not yet started a node that could be probed."""
    nodes = list_cluster_nodes()
    if sum(node.is_alive for node in nodes) == 1 < len(nodes) and is_on_local_disk(path):
        raise UsageError(
            f"{path} is on this machine's local disk, which nodes that the autoscaler starts cannot access. "
            f"{hint} If they do mount this disk, keep one of them running (min_workers: 1)."
        )


def is_on_local_disk(path: StoragePath) -> bool:
    if not path.is_local:
        return False
    mounts = [disk for disk in psutil.disk_partitions(all=True) if Path(path.path).is_relative_to(disk.mountpoint)]
    return max(reversed(mounts), key=lambda disk: len(disk.mountpoint)).fstype in LOCAL_FILESYSTEM_TYPES


def _raise_on_failure(results: Sequence[ProbeResult[None]], task: str, hint: str) -> None:
    if failed := [result for result in results if result.error]:
        raise UsageError(
            f"{len(failed)} of the cluster's {len(results)} nodes cannot {task} "
            f"({failed[0].address}: {failed[0].error}). {hint}"
        )


def _run_probe[Value](probe: Callable[[], Value]) -> tuple[Value | None, str | None]:
    try:
        return probe(), None
    except Exception as error:
        return None, summarize_error(error)


def _check_exists(file: StoragePath) -> None:
    if not file.exists():
        raise FileNotFoundError("the path exists on the driver but not on this node")


def _check_read_write(marker: StoragePath) -> None:
    _check_exists(marker)
    StoragePath(marker.root, (*marker.parts[:-1], uuid.uuid4().hex)).write_bytes(b"detlab")
