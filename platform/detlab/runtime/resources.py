"""Allocating cluster resources to workers and trials before launch. Ray waits forever on an infeasible request."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from detlab.errors import UsageError

MAX_CPUS_PER_GPU = 4
MAX_WORKERS_PER_CORE = 2
MEMORY_PER_WORKER = 2 * 2**30  # an estimate; it only limits concurrent runs on a machine without GPUs


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int
    memory: float = math.inf
    is_alive: bool = True  # False for a node that the autoscaler can start


@dataclass(frozen=True)
class Allocation:
    """`runs` concurrent runs of `workers` workers each. Every worker reserves `cpus` and `gpus`."""

    runs: int
    workers: int
    cpus: float
    gpus: float

    def __str__(self) -> str:
        gpus = f"{self.gpus:.2g} GPU and " if self.gpus else ""
        return f"{self.runs} at a time, each on {self.workers} x ({gpus}{self.cpus:g} CPU)"

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


def list_cluster_nodes() -> list[Node]:
    """Return the live nodes, followed by those that the autoscaler can start."""
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [
        Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), resources.get("memory", math.inf))
        for resources in alive
    ]
    return add_autoscaler_nodes(nodes, _read_autoscaling_config())


def add_autoscaler_nodes(nodes: list[Node], config: dict[str, Any]) -> list[Node]:
    """Return `nodes` plus the nodes that an autoscaler with cluster `config` can still start, largest first."""
    limit = config.get("max_workers", 0)
    capacity = Counter[tuple[float, int]]()  # node count by (CPUs, GPUs)
    for name, node_type in config.get("available_node_types", {}).items():
        size = node_type.get("resources", {}).get("CPU", 0), int(node_type.get("resources", {}).get("GPU", 0))
        is_head = name == config.get("head_node_type")
        capacity[size] += min(limit, node_type.get("max_workers", 0 if is_head else limit)) + is_head
    capacity -= Counter((node.cpus, node.gpus) for node in nodes)
    largest_first = sorted(capacity.elements(), key=lambda size: size[::-1], reverse=True)
    return nodes + [Node(*size, is_alive=False) for size in largest_first[: max(0, limit + 1 - len(nodes))]]


def _read_autoscaling_config() -> dict[str, Any]:
    """Read the config named on the autoscaler's command line, since Ray has no API for its limits.

    Jobs run on the head, as the autoscaler does.
    """
    gcs_option = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        options = process.info["cmdline"] or []
        if gcs_option not in options:
            continue
        for option in options:
            if option.startswith("--autoscaling-config="):
                return yaml.safe_load(Path(option.partition("=")[2]).expanduser().read_bytes())
    return {}


def describe_nodes(nodes: list[Node]) -> str:
    def format_totals(subset: list[Node]) -> str:
        return f"{sum(node.gpus for node in subset)} GPU and {sum(node.cpus for node in subset):g} CPU"

    alive_nodes = [node for node in nodes if node.is_alive]
    maximum = f", and can scale to {format_totals(nodes)}" if len(alive_nodes) < len(nodes) else ""
    return f"The cluster has {format_totals(alive_nodes)}{maximum}"


def allocate_resources(nodes: list[Node], workers: int | None, runs: int = 1, per_gpu: int = 1) -> Allocation:
    """Allocate up to `runs` concurrent runs. Each worker gets a GPU if there are any, otherwise a part of the CPUs.

    If `workers` is None, a run uses every GPU of the live nodes. Data loading reserves no CPU in Ray.
    """
    if workers is not None and workers < 1:
        raise UsageError(f"--workers {workers} must be at least 1.")
    if any(node.gpus for node in nodes):
        alive_gpus = sum(node.gpus for node in nodes if node.is_alive)
        default_workers = alive_gpus or min(node.gpus for node in nodes if node.gpus)
        return _allocate_gpus(nodes, workers or default_workers, runs, per_gpu)
    if per_gpu > 1:
        raise UsageError(f"--per-gpu {per_gpu} requires a GPU. {describe_nodes(nodes)}.")
    return _allocate_cpus(nodes, workers or 1, runs)


def _allocate_gpus(nodes: list[Node], workers: int, runs: int, per_gpu: int) -> Allocation:
    gpus = sum(node.gpus for node in nodes)
    if workers > gpus:
        raise UsageError(f"{workers} workers x 1 GPU = {workers} GPUs. {describe_nodes(nodes)}. Lower --workers.")
    if workers > 1 and per_gpu > 1:
        raise UsageError(
            f"--per-gpu {per_gpu} requires --workers 1, got {workers}: the workers of a trial cannot share a GPU."
        )
    per_gpu = min(per_gpu, math.ceil(runs / gpus))  # Ray would pack some GPUs and leave the others idle
    cpus = min(MAX_CPUS_PER_GPU, *(node.cpus / (node.gpus * per_gpu) for node in nodes if node.gpus))
    return Allocation(
        min(runs, gpus * per_gpu // workers), workers, _round_resource(cpus), _round_resource(1 / per_gpu)
    )


def _allocate_cpus(nodes: list[Node], workers: int, runs: int) -> Allocation:
    def count_slots(cpus: float) -> int:
        return sum(int(node.cpus / cpus) for node in nodes)

    min_cpus = 1 / MAX_WORKERS_PER_CORE
    if count_slots(min_cpus) < workers:
        requirement = f"{workers} workers x at least {min_cpus:g} CPU = {workers * min_cpus:g} CPUs"
        raise UsageError(f"{requirement}. {describe_nodes(nodes)}. Lower --workers.")
    max_workers = sum(int(min(node.cpus, node.memory / MEMORY_PER_WORKER)) for node in nodes)
    runs = max(1, min(runs, max_workers // workers))
    cpu_options = [*range(int(max(node.cpus for node in nodes)), 0, -1), min_cpus]
    return Allocation(runs, workers, next(cpus for cpus in cpu_options if count_slots(cpus) >= runs * workers), 0)


def _round_resource(amount: float) -> float:
    """Round `amount` down to what Ray accepts: an integer from 1 up, or a fraction below 1."""
    return math.floor(amount) if amount >= 1 else math.floor(amount * 1000) / 1000
