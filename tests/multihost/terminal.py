"""Cloning detlab onto a host, and running commands and scenario steps."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.multihost.cloud import AWS_ENVIRONMENT
from tests.multihost.hosts import HOME

PROJECT_ROOT = Path(__file__).parents[2]
SOURCE_ROOTS = ("platform", "detectors", "pipelines")
HOST_ENVIRONMENT = AWS_ENVIRONMENT | {
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": ":".join(f"{HOME}/detlab/{source}" for source in SOURCE_ROOTS),
    "HF_HUB_OFFLINE": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # all hosts share this machine's cores and memory
    "RAY_worker_niceness": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**30),
}


def clone_project(host):
    clone = host.home / "detlab"
    for source in SOURCE_ROOTS:
        shutil.copytree(PROJECT_ROOT / source, clone / source, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "constraints.txt", "README.md", "cluster.yaml", "examples/center_cell.py"):
        shutil.copy(PROJECT_ROOT / file, clone)
    return clone


def run_on_host(host, *command, status=0):
    """Run `command` in the clone on `host`, assert its exit `status`, and append its output to terminal.log."""
    argv = host.wrap_command("env", "--chdir=detlab", *command)
    # Redirect to files: a server that the command leaves running would hold a pipe open.
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        completed = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=stdout_file, stderr=stderr_file, timeout=900)
        stdout_file.seek(0), stderr_file.seek(0)
        completed.stdout, completed.stderr = stdout_file.read(), stderr_file.read()
    with (host.disk.parent / "terminal.log").open("a") as log:
        print("$", *command, f"\n{completed.stderr}{completed.stdout}", file=log)
    assert completed.returncode == status, (
        f"{command} exited with {completed.returncode}:\n{(completed.stdout + completed.stderr)[-4000:]}"
    )
    return completed


def run_steps(*steps):
    for step in steps:
        start_time = time.monotonic()
        step()
        print(f"ok {time.monotonic() - start_time:4.0f} s  {step.__name__.replace('_', ' ')}", flush=True)
