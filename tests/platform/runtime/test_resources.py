import numpy as np
import pytest

from detlab.errors import UsageError
from detlab.runtime.resources import Allocation, Node, add_autoscaler_nodes, allocate_resources, describe_nodes

GIB = 2**30
AUTOSCALING_CONFIG = {
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "small": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 8},
        "large": {"resources": {"CPU": 48, "GPU": 4}, "max_workers": 2},
    },
}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([Node(2, 0)], {"workers": None}, Allocation(1, 1, 2, 0)),
        ([Node(2, 0)], {"workers": 1, "runs": 8}, Allocation(2, 1, 1, 0)),
        ([Node(2, 0)], {"workers": 2, "runs": 8}, Allocation(1, 2, 1, 0)),
        ([Node(2, 0)], {"workers": 3, "runs": 8}, Allocation(1, 3, 0.5, 0)),
        ([Node(16, 0, 8 * GIB)], {"workers": 1, "runs": 50}, Allocation(4, 1, 4, 0)),
        ([Node(1, 0), Node(32, 0)], {"workers": 1, "runs": 4}, Allocation(4, 1, 8, 0)),
        ([Node(64, 8)], {"workers": None}, Allocation(1, 8, 4, 1)),
        ([Node(64, 8)], {"workers": 3, "runs": 20}, Allocation(2, 3, 4, 1)),
        ([Node(4, 2)], {"workers": 1, "runs": 20, "per_gpu": 3}, Allocation(6, 1, 0.666, 0.333)),
        ([Node(16, 4)], {"workers": 1, "runs": 4, "per_gpu": 4}, Allocation(4, 1, 4, 1)),
    ],
)
def test_allocate_resources_returns_expected_allocation(nodes, options, expected):
    assert allocate_resources(nodes, **options) == expected


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([Node(8, 2)], {"workers": 3}, "3 workers x 1 GPU = 3 GPUs. The cluster has 2 GPU and 8 CPU"),
        ([Node(2, 0)], {"workers": 16}, "16 workers x at least 0.5 CPU = 8 CPUs. The cluster has 0 GPU and 2 CPU"),
        ([Node(0, 0)], {"workers": 1}, "0 GPU and 0 CPU"),
        ([Node(2, 0)], {"workers": 1, "per_gpu": 2}, "requires a GPU"),
        ([Node(8, 2)], {"workers": 2, "per_gpu": 2}, "cannot share a GPU"),
        ([Node(2, 0)], {"workers": 0}, "--workers 0 must be at least 1"),
    ],
)
def test_allocate_resources_rejects_infeasible_request_with_totals(nodes, options, message):
    with pytest.raises(UsageError, match=message):
        allocate_resources(nodes, **options)


def test_allocate_resources_on_random_clusters_fits_each_node():
    rng = np.random.default_rng(0)
    for _ in range(500):
        with_gpus = rng.random() < 0.5
        nodes = [Node(int(rng.integers(1, 40)), int(rng.integers(1, 9)) * with_gpus) for _ in range(3)]
        workers = int(rng.integers(1, 4))
        per_gpu = int(rng.integers(1, 8)) if with_gpus and workers == 1 else 1
        allocation = allocate_resources(nodes, workers, int(rng.integers(1, 100)), per_gpu)
        gpu_slots = [node.gpus * int(1 / allocation.gpus) if with_gpus else np.inf for node in nodes]
        slots = np.minimum(gpu_slots, [int(node.cpus / allocation.cpus + 1e-9) for node in nodes])
        assert allocation.runs >= 1
        assert slots.sum() >= allocation.runs * allocation.workers


def test_allocate_resources_with_autoscaler_uses_maximum_size():
    nodes = add_autoscaler_nodes([Node(0, 0)], AUTOSCALING_CONFIG)
    assert describe_nodes(nodes) == "The cluster has 0 GPU and 0 CPU, and can scale to 9 GPU and 100 CPU"
    assert allocate_resources(nodes, 1, runs=20) == Allocation(9, 1, 4, 1)
    with pytest.raises(UsageError, match="can scale to 9 GPU"):
        allocate_resources(nodes, 10)


def test_add_autoscaler_nodes_counts_live_nodes_once():
    nodes = add_autoscaler_nodes([Node(0, 0), Node(48, 4), Node(4, 1)], AUTOSCALING_CONFIG)
    assert [node for node in nodes if not node.is_alive] == [Node(48, 4, is_alive=False)]
    assert add_autoscaler_nodes([Node(2, 0)], {}) == [Node(2, 0)]


def test_allocate_resources_defaults_to_live_gpus_or_one_node():
    assert allocate_resources(add_autoscaler_nodes([Node(0, 0)], AUTOSCALING_CONFIG), None).workers == 1
    assert allocate_resources(add_autoscaler_nodes([Node(0, 0), Node(48, 4)], AUTOSCALING_CONFIG), None).workers == 4
