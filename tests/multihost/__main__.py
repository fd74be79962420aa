"""The steps of docs/cluster.md, on hosts simulated with Linux namespaces.

    sudo PATH="$PATH" python -m tests.multihost [aws] [own]

It needs Linux, `ip`, OpenSSH's client and server, rsync, curl and SeaweedFS's `weed`, and a clone and a Python that are
not under /mnt, /srv or /tmp. No traffic leaves the machine, and no process outlives the script.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

REQUIRED_PROGRAMS = ("ip", "nsenter", "unshare", "ssh", "sshd", "rsync", "curl", "weed")
SCENARIOS = ("aws", "own")


def run_scenarios(scenarios):
    from tests.multihost.hosts import create_network
    from tests.multihost.on_aws import AwsScenario
    from tests.multihost.on_premises import run_documented_commands
    from tests.multihost.terminal import run_steps

    def run_on_premises_scenario():
        run_documented_commands(directory)

    directory = Path(tempfile.mkdtemp(prefix="detlab-hosts-"))
    print(f"The hosts' disks and the terminal log are in {directory}", flush=True)
    create_network()
    if "aws" in scenarios:
        AwsScenario(directory).run()
    if "own" in scenarios:
        run_steps(run_on_premises_scenario)


if os.environ.get("DETLAB_ISOLATED"):
    run_scenarios(sys.argv[1:] or SCENARIOS)
elif set(sys.argv[1:]) - set(SCENARIOS) or not all(map(shutil.which, REQUIRED_PROGRAMS)):
    sys.exit(__doc__)
else:
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    os.execvpe(
        unshare[0], [*unshare, sys.executable, "-m", __package__, *sys.argv[1:]], os.environ | {"DETLAB_ISOLATED": "1"}
    )
