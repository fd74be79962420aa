"""Real servers, clusters and disks for tests, all on localhost."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from detlab.runtime.session import COMMON_RAY_ENVIRONMENT, LOCAL_RAY_ENVIRONMENT
from detlab.tracking.store import NO_TELEMETRY_ENVIRONMENT

OFFLINE_DASHBOARD_ENVIRONMENT = {
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_PROMETHEUS_HOST": "disabled",
}

CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(num_cpus=0, include_dashboard=False)
nodes = [cluster.add_node(num_cpus=max(1, count), num_gpus=count) for count in map(int, sys.argv[1:])]
print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(nodes.pop(), allow_graceful=False)
"""


def wait_until(condition, timeout=200, poll_interval=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(poll_interval)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_process_tree(process):
    return [process, *process.children(recursive=True)]


@contextmanager
def start_process(command, **options):
    """Yield a process, and kill it and its descendants on exit."""
    with psutil.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            for descendant in list_process_tree(process) if process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


@contextmanager
def start_mlflow_server(directory, port):
    options = ["--backend-store-uri", f"sqlite:///{directory}/server.db", "--port", port, "--workers", 1]
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with start_process([sys.executable, "-m", "mlflow", "server", *options], cwd=directory, env=environment) as server:
        wait_until(lambda: is_port_open(port))
        yield server


@contextmanager
def start_s3_bucket(key, secret):
    """Yield the URI of an empty bucket, without credentials."""
    from pyarrow.fs import S3FileSystem

    port = find_free_port()
    with start_process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], stderr=subprocess.DEVNULL):
        wait_until(lambda: is_port_open(port))
        endpoint_options = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
        S3FileSystem(access_key=key, secret_key=secret, allow_bucket_creation=True, **endpoint_options).create_dir(
            "bucket"
        )
        yield "s3://bucket/lab?" + "&".join(f"{name}={value}" for name, value in endpoint_options.items())


def make_ray_environment(home):
    """Return the environment of a loopback-only cluster that detects a lost node within seconds."""
    (home / ".ray").mkdir(0o700, parents=True)
    (home / ".ray/auth_token").touch(0o600)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray/auth_token").write_text(os.urandom(32).hex())
    isolation = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    short_timeouts = {"RAY_health_check_period_ms": "1000", "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10"}
    return (
        os.environ
        | COMMON_RAY_ENVIRONMENT
        | LOCAL_RAY_ENVIRONMENT
        | OFFLINE_DASHBOARD_ENVIRONMENT
        | isolation
        | short_timeouts
    )


@contextmanager
def start_ray_cluster(environment, nodes, command_prefix=(), gpu_counts=None):
    """Start a head with no CPUs and `nodes` nodes with one each. Yield the address and a function that kills a node.

    With `gpu_counts`, each node declares that many GPUs, which need not exist, and as many CPUs.
    `command_prefix` comes from `mount_private_disk`.
    """
    command = [*command_prefix, sys.executable, "-c", CLUSTER_SCRIPT, *(gpu_counts or [0] * nodes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory,  # or it becomes the default cluster
        start_process(command, env=environment | {"RAY_TMPDIR": temp_directory}, **pipes) as process,
    ):
        address = process.stdout.readline().strip()
        assert address
        yield address, lambda: print(file=process.stdin, flush=True)


@contextmanager
def mount_private_disk(directory, megabytes):
    """Mount an empty tmpfs over `directory` in a private mount namespace.

    Yield the command prefix that enters the namespace, and the path of the tmpfs from this process.
    """
    script = f'mount -t tmpfs -o size={megabytes}m disk "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_process(
        ["env", "unshare", "--map-root-user", "--mount", "sh", "-c", script, directory], **pipes
    ) as mount_process:
        if not mount_process.stdout.readline():
            pytest.skip("needs Linux's user and mount namespaces")
        command_prefix = ["nsenter", "--target", str(mount_process.pid), "--user", "--mount", "--preserve-credentials"]
        yield command_prefix, Path(f"/proc/{mount_process.pid}/root{directory}")
