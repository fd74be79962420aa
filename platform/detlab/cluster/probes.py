"""The part of `cluster check` that runs on the cluster."""

import platform
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import ray

from detlab.cluster.findings import NodeReport
from detlab.runtime.node_checks import ProbeResult, is_on_local_disk, probe_storage, probe_tracking, run_on_every_node
from detlab.runtime.resources import allocate_resources, list_cluster_nodes
from detlab.runtime.session import open_ray_session
from detlab.tracking.health import is_server_uri
from detlab.tracking.store import get_tracking_uri
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.storage import StoragePath


def probe_cluster(root: StoragePath, workers: int | None, packages: list[str], reply: Callable[..., None]) -> None:
    """Send each result through `reply` immediately, so that a check that times out keeps the earlier ones."""
    with open_ray_session():
        nodes = list_cluster_nodes()
        alive_nodes = [node for node in nodes if node.is_alive]
        is_local_to_head = len(alive_nodes) < len(nodes) and is_on_local_disk(root)
        reply(
            storage=str(root), mlflow=strip_credentials(get_tracking_uri()), is_storage_local_to_head=is_local_to_head
        )
        reports = _collect_node_reports(root, packages)
        reply(nodes=reports)
        num_workers = workers or sum(node.gpus for node in alive_nodes) or sum(node.cpus > 0 for node in alive_nodes)
        if num_workers:
            from detlab.cluster.all_reduce import time_all_reduce

            reply(
                all_reduce=asdict(time_all_reduce(allocate_resources(nodes if workers else alive_nodes, num_workers)))
            )
        if sum(node.is_alive for node in list_cluster_nodes()) > len(reports):  # the autoscaler added nodes
            reply(nodes=_collect_node_reports(root, packages))


def get_installed_versions(packages: list[str]) -> dict[str, str | None]:
    def get_version(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {package: get_version(package) for package in packages}


def _collect_node_reports(root: StoragePath, packages: list[str]) -> list[dict[str, object]]:
    def get_status_by_node(results: list[ProbeResult[None]]) -> dict[str, str]:
        return {result.node_id: result.error or "ok" for result in results}

    versions = run_on_every_node(partial(get_installed_versions, packages))
    storage = get_status_by_node(probe_storage(root))
    mlflow = get_status_by_node(probe_tracking(get_tracking_uri())) if is_server_uri(get_tracking_uri()) else {}
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
    reports = [
        NodeReport(
            address=result.address,
            cpus=resources[result.node_id].get("CPU", 0),
            gpus=int(resources[result.node_id].get("GPU", 0)),
            versions=result.value or {},
            storage=result.error or storage.get(result.node_id, "the node left the cluster"),
            mlflow=mlflow.get(result.node_id, "not used"),
        )
        for result in versions
    ]
    return [asdict(report) for report in sorted(reports, key=lambda report: (report.gpus, report.cpus, report.address))]
