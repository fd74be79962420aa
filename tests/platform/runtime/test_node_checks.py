import socket
import time
from types import SimpleNamespace

import psutil
import pytest

from detlab.errors import UsageError
from detlab.runtime import node_checks
from detlab.runtime.node_checks import check_file, check_storage, check_tracking, probe_storage, run_on_every_node
from detlab.runtime.resources import Node
from detlab_pipelines.storage import StoragePath


def test_run_on_every_node_returns_value_error_or_timeout(local_ray):
    assert [(result.value, result.error) for result in run_on_every_node(lambda: 7)] == [(7, None)]
    assert [result.error for result in run_on_every_node(lambda: 1 / 0)] == ["division by zero"]
    assert [result.error for result in run_on_every_node(lambda: time.sleep(600), 0.5)] == ["timed out after 0.5 s"]


def test_probe_storage_leaves_no_files(local_ray, tmp_path):
    assert [result.error for result in probe_storage(StoragePath.from_uri(tmp_path))] == [None]
    assert not list(tmp_path.iterdir())


def test_checks_reject_missing_file_and_unreachable_server(local_ray, tmp_path):
    root = StoragePath.from_uri(tmp_path)
    check_file(root)
    check_tracking("sqlite:///anywhere.db")
    with pytest.raises(UsageError, match=r"1 of the cluster's 1 nodes cannot read .*absent"):
        check_file(root / "absent")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(UsageError, match=rf"cannot reach MLflow at http://{address} \(.*refused"):
            check_tracking(f"http://me:hunter2@{address}")


def test_check_storage_without_live_workers_rejects_local_disk(local_ray, tmp_path, monkeypatch):
    monkeypatch.setattr(node_checks, "list_cluster_nodes", lambda: [Node(0, 0), Node(4, 1, is_alive=False)])
    disks = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path / "nas"), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: disks)
    check_storage(StoragePath.from_uri(tmp_path / "nas/lab"))
    with pytest.raises(UsageError, match=r"nasty is on this machine's local disk.*min_workers: 1"):
        check_storage(StoragePath.from_uri(tmp_path / "nasty"))
