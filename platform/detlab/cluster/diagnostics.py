"""`detlab.cluster.check`, and the findings that it derives from a live cluster's probe results."""

from collections.abc import Iterator, Mapping
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

from detlab.cluster.config import DEFAULT_CLUSTER_FILE, read_cluster_config
from detlab.cluster.config_checks import validate_config
from detlab.cluster.findings import AllReduceReport, ClusterCheck, ClusterFinding, NodeReport
from detlab.errors import UsageError
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.findings import format_names


def check(
    file: str | Path | None = None,
    *,
    cluster: str | Path | None = None,
    address: str | None = None,
    workers: int | None = None,
    storage: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 180,
) -> ClusterCheck:
    """Validate a config `file` for `ray up`, by default ./cluster.yaml, without network access.

    With `cluster` or `address`, probe that live cluster for at most `timeout` seconds: each node's versions, storage
    and MLflow access, and an all-reduce over every GPU, or over `workers` workers, which an autoscaler may start.
    """
    if not (cluster or address):
        if workers or storage or env:
            raise UsageError("--workers, --storage and --env require a live cluster. Pass --cluster or --address.")
        return ClusterCheck(validate_config(read_cluster_config(file or DEFAULT_CLUSTER_FILE)))
    if file:
        raise UsageError("Pass either a config file or a live cluster (--cluster, --address), not both.")
    if not timeout > 0:
        raise UsageError(f"--timeout {timeout:g} must be greater than 0.")

    from detlab.cluster.connection import connect_cluster
    from detlab.cluster.job_launcher import JobLauncher, validate_env_variables
    from detlab.cluster.probes import get_installed_versions  # Ray is slow to import

    variables, packages = validate_env_variables(env), list(get_requirements())
    with connect_cluster(cluster, address) as connection:
        launcher = JobLauncher(connection, variables)
        replies, failure = launcher.try_control_job(
            "run_probes", timeout, storage=storage, workers=workers, packages=packages
        )
    nodes = [NodeReport(**node) for node in replies.get("nodes", ())]
    all_reduce = AllReduceReport(**replies["all_reduce"]) if "all_reduce" in replies else None
    result = ClusterCheck([], replies.get("storage"), replies.get("mlflow"), nodes, all_reduce)
    result.findings += diagnose_nodes(result, get_installed_versions(packages))
    if replies.get("is_storage_local_to_head"):
        message = f"{result.storage} is on the head's local disk. Nodes that the autoscaler starts may not mount it."
        result.findings.append(ClusterFinding("warning", message))
    if failure:
        is_all_reduce_pending = nodes and not all_reduce and failure.kind == "timeout"
        hint = " The all-reduce waits while jobs hold the GPUs or nodes are starting, and hangs if a port is closed."
        message = strip_credentials(failure.message)
        result.findings.append(ClusterFinding("error", message + hint if is_all_reduce_pending else message))
    elif not all_reduce:
        result.findings.append(
            ClusterFinding("warning", "No worker is running, so the all-reduce was skipped. --workers 2 starts two.")
        )
    return result


def get_requirements() -> dict[str, Requirement]:
    return {
        requirement.name: requirement
        for requirement in map(Requirement, requires("detlab") or ())
        if requirement.marker is None
    }


def diagnose_nodes(check: ClusterCheck, local_versions: dict[str, str | None]) -> Iterator[ClusterFinding]:
    """Yield findings on each node's storage and MLflow access, and on its versions against `local_versions`."""
    for name, local_version in local_versions.items():
        yield from _check_package_version(name, local_version, [node for node in check.nodes if node.versions])
    for node in check.nodes:
        if node.storage != "ok":
            yield ClusterFinding("error", f"{node.address} cannot use the storage {check.storage}: {node.storage}")
        if node.mlflow not in ("ok", "not used"):
            yield ClusterFinding("error", f"{node.address} cannot reach MLflow at {check.mlflow}: {node.mlflow}")
    if (check.mlflow or "").startswith("sqlite:"):
        hint = "Start an MLflow server, and set MLFLOW_TRACKING_URI before `ray start` or with --env."
        yield ClusterFinding(
            "warning", f"Runs are tracked in a file on the head, which no other machine can open. {hint}"
        )


def _check_package_version(name: str, local_version: str | None, nodes: list[NodeReport]) -> Iterator[ClusterFinding]:
    requirement = get_requirements().get(name)
    for node_version in dict.fromkeys(node.versions[name] for node in nodes):
        addresses = format_names([node.address for node in nodes if node.versions[name] == node_version])
        if node_version is None:
            yield ClusterFinding("error", f"{name} is not installed on {addresses}.")
        elif requirement and not requirement.specifier.contains(node_version, prereleases=True):
            yield ClusterFinding(
                "error", f"{name} is {node_version} on {addresses}, but detlab requires {requirement.specifier}."
            )
        elif node_version != local_version:
            yield ClusterFinding(
                "error" if name == "ray" else "warning",
                f"{name} is {node_version} on {addresses}, but {local_version} locally.",
            )
