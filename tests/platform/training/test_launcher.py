import json
import os
import socket
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from detlab.errors import TrainingError, UsageError
from detlab.run_store.events import WarningEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.runtime import worker_setup
from detlab.runtime.resources import Allocation
from detlab.training import launcher
from tests.platform.runs import TINY_ARGUMENTS, make_train_job, run_cli
from tests.platform.services import make_ray_environment, start_ray_cluster


@pytest.fixture(scope="module")
def gpu_cluster_environment(tmp_path_factory):
    """Nodes of 3 and 2 declared GPUs. No machine has these ids, and their text order is not their numeric order."""
    environment = make_ray_environment(tmp_path_factory.mktemp("cluster")) | {"CUDA_VISIBLE_DEVICES": "98,99,100"}
    environment["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "120"
    with start_ray_cluster(environment, nodes=2, gpu_counts=(3, 2)) as (address, _):
        yield environment | {"RAY_ADDRESS": address}


@pytest.mark.ray
@pytest.mark.slow
def test_nccl_on_unequal_nodes_binds_to_reserved_gpu(gpu_cluster_environment, pytestconfig):
    arguments = [sys.executable, "-m", "tests.platform.training.declared_gpus"]
    driver = subprocess.run(
        arguments, env=gpu_cluster_environment, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=400
    )
    assert driver.returncode == 0, driver.stderr
    gpus_by_node = defaultdict(list)
    for worker in json.loads(driver.stdout.splitlines()[-1]):
        assert (worker["backend"], worker["nccl_interface"]) == ("nccl", "=lo")
        assert worker["bound_device"] == worker["current_device"] == worker["device"]
        assert worker["physical_gpu"] == worker["reserved_gpu"]
        gpus_by_node[worker["node"]].append(int(worker["physical_gpu"]))
    assert sorted(map(sorted, gpus_by_node.values())) == [[98, 99], [98, 99, 100]]


@pytest.mark.ray
@pytest.mark.slow
def test_train_unusable_gpu_is_rejected_before_training(gpu_cluster_environment, shards):
    arguments = ["--data", shards.folder, "--name", "unusable-gpu", "--workers", 1, *TINY_ARGUMENTS]
    driver = run_cli("train", "fcos", *arguments, env=gpu_cluster_environment)
    message = " ".join(driver.stderr.split())
    assert driver.returncode == 2, message
    assert "torch cannot use cuda:0" in message
    assert "set CUDA_VISIBLE_DEVICES= (empty)" in message
    assert "Traceback" not in message
    assert [
        event.kind for event in get_run_directory(get_storage_root(None), "unusable-gpu").read_history().events
    ] == ["ended"]


def build_failing_task(error_type, message):
    def run_task(job, dist_context, executor):
        def raise_error(_):
            raise error_type(message)

        dist.all_reduce = raise_error
        dist_context.all_reduce(torch.ones(1))

    return run_task


@pytest.mark.slow
def test_train_on_ray_repeated_nccl_error_is_quoted(local_ray, shards, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_RESTARTS", 1)
    task = build_failing_task(dist.DistBackendError, "NCCL error\nLast error:\nNo space left in /dev/shm")
    expected = r"The last error was: rank \d: NCCL error Last error: No space left in /dev/shm$"
    with pytest.raises(TrainingError, match=expected):
        launcher.train_on_ray(make_train_job(shards, "nccl-error"), Allocation(1, 2, 0.5, 0), task)


@pytest.mark.slow
def test_train_on_ray_cuda_error_in_collective_raises_without_restart(local_ray, shards):
    job, task = (
        make_train_job(shards, "cuda-error"),
        build_failing_task(torch.AcceleratorError, "illegal memory access"),
    )
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        launcher.train_on_ray(job, Allocation(1, 2, 0.5, 0), task)
    assert [event for event in job.run.read_history().events if isinstance(event, WarningEvent)] == []


@pytest.fixture
def set_node_address(monkeypatch):
    """A node with several interfaces. No socket is opened, and no name server is queried."""
    addresses = {"lo": ["127.0.0.1", "::1"], "br0": ["172.17.0.1"], "eth1": ["192.0.2.7"], "ib0": ["2001:db8::7%ib0"]}
    hosts = {"worker": ["127.0.1.1", "198.51.100.1", "192.0.2.7"], "unlisted": ["127.0.1.1"]}
    interfaces = {
        name: [SimpleNamespace(family=psutil.AF_LINK, address="02:00:00:00:00:01")]
        + [SimpleNamespace(family=socket.AF_INET6 if ":" in text else socket.AF_INET, address=text) for text in texts]
        for name, texts in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *_, **__: [(0, 0, 0, "", (text, 0)) for text in hosts.get(host, [host])]
    )
    monkeypatch.setattr(worker_setup, "find_free_port", lambda _: 29500)
    monkeypatch.setattr(worker_setup, "broadcast_from_rank_zero", lambda message: message)
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "SOCKET_IFNAME" not in key})
    return lambda address: monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: address)


@pytest.mark.parametrize(
    ("node_address", "expected_url", "expected_interface"),
    [
        ("192.0.2.7", "tcp://192.0.2.7:29500", "eth1"),
        ("worker", "tcp://192.0.2.7:29500", "eth1"),
        ("2001:db8:0::7", "tcp://[2001:db8::7]:29500", "ib0"),
        ("127.0.0.1", "file://", "lo"),
        ("unlisted", "file://", "lo"),
    ],
)
def test_rendezvous_uses_interface_of_ray_address(set_node_address, node_address, expected_url, expected_interface):
    set_node_address(node_address)
    assert worker_setup._create_rendezvous_url().startswith(expected_url)
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected_interface
    assert os.environ["NCCL_SOCKET_IFNAME"] == f"={expected_interface}"


def test_rendezvous_keeps_user_interface(set_node_address):
    set_node_address("192.0.2.7")
    os.environ["NCCL_SOCKET_IFNAME"] = "ib"
    worker_setup._create_rendezvous_url()
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]) == ("ib", "eth1")


def test_rendezvous_loopback_hostname_across_machines_is_rejected(set_node_address, monkeypatch):
    set_node_address("unlisted")
    monkeypatch.setattr(worker_setup, "broadcast_from_rank_zero", lambda _: ("another-machine", "file:///store"))
    with pytest.raises(UsageError, match=r"unlisted resolves to the loopback address 127\.0\.1\.1"):
        worker_setup._create_rendezvous_url()
