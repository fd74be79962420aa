"""The commands of docs/cluster.md's "Your own machines", run as written."""

import re
import shutil
import sys
import textwrap

from detlab.run_store.storage import get_run_directory
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.synthetic import write_shapes
from tests.multihost.hosts import SHARED, Host, run_command
from tests.multihost.terminal import HOST_ENVIRONMENT, PROJECT_ROOT, clone_project, run_on_host
from tests.platform.runs import TINY_ARGUMENTS


def run_documented_commands(directory):
    page = (PROJECT_ROOT / "docs/cluster.md").read_text().replace("/shared", SHARED)
    section = page.partition("## Your own machines")[2].partition("\n## ")[0]
    common_script, head_script, worker_script, laptop_script = map(
        textwrap.dedent, re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    )
    shared = directory / "shared"
    head, worker = (
        Host(f"node{index}", directory / f"node{index}", [f"10.0.0.{index}/24"], HOST_ENVIRONMENT, shared)
        for index in (1, 2)
    )
    laptop = Host("lan-laptop", directory / "lan-laptop", ["10.0.0.9/24"], HOST_ENVIRONMENT)
    for host in (head, worker, laptop):
        (clone_project(host) / ".venv").symlink_to(sys.prefix)
    run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", laptop.home / ".ssh/id_ed25519")
    (laptop.home / ".ssh/config").write_text("Host HEAD\nHostName 10.0.0.1\nStrictHostKeyChecking accept-new\n")
    head.serve_ssh((laptop.home / ".ssh/id_ed25519.pub").read_text())
    write_shapes(laptop.home / "detlab/my-dataset", train=64, val=16)

    run_on_host(head, "bash", "-ec", common_script + head_script)
    for host in (worker, laptop):
        shutil.copytree(head.home / ".ray", host.home / ".ray")
    run_on_host(worker, "bash", "-ec", common_script + worker_script)
    run_on_host(head, "timeout", 300, "sh", "-c", "until curl --silent --fail 10.0.0.1:5000/health; do sleep 1; done")
    short_script = laptop_script.replace("batch_size=128", " ".join(["--workers 2", *TINY_ARGUMENTS]))
    # All hosts share this machine's cores, so the check needs a longer timeout.
    short_script = short_script.replace("cluster check", "cluster check --timeout 600")
    output = run_on_host(laptop, "bash", "-ec", short_script).stdout
    assert "on 2 of the nodes" in output
    assert re.search(r"fcos-1 +finished", output)
    assert (
        get_run_directory(StoragePath.from_uri(shared / "detlab"), "fcos-1").read_history().started.facts["workers"]
        == 2
    )
    for host in (head, worker, laptop):
        host.power_off()
