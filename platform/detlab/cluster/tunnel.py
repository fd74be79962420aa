"""SSH tunnels to the head of a cluster started by `ray up`, where only the SSH port is public."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from detlab.cluster.config import read_cluster_config, suppress_launcher_output
from detlab.cluster.config_checks import BOTO3_INSTALL_HINT
from detlab.config.files import read_yaml
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.logs import get_log_path
from detlab.runtime import ray_compat
from detlab.runtime.network import find_free_port

DASHBOARD_PORT, MLFLOW_PORT = 8265, 5000


@contextmanager
def open_tunnel(file: str | Path, port: int, local_port: int | None = None) -> Iterator[str]:
    """Yield a local URL that is forwarded to `port` on the head."""
    get_home_directory().mkdir(parents=True, exist_ok=True)
    node_id, address, auth = _find_head(file)
    local_port = local_port or find_free_port()
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "ServerAliveInterval": 15,
        "ExitOnForwardFailure": "yes",
        # Cloud providers reuse addresses, so the host key is stored under the node id.
        "HostKeyAlias": node_id,
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": f'"{get_home_directory() / "known_hosts"}"',
    }
    if key := auth.get("ssh_private_key"):
        options |= {"IdentityFile": f'"{key}"', "IdentitiesOnly": "yes"}
    if proxy := auth.get("ssh_proxy_command"):
        options["ProxyCommand"] = proxy
    command = ["ssh", *(f"-o{name}={value}" for name, value in options.items())]
    command += ["-L", f"127.0.0.1:{local_port}:127.0.0.1:{port}", "-l", auth["ssh_user"], "--"]
    # `cat` exits at EOF, so the tunnel cannot outlive this process. In a new session, it does not receive Ctrl-C.
    command += [node_id if auth.get("ssh_proxy_use_node_id") else address, "echo open; cat"]
    pipe = subprocess.PIPE
    with (
        get_log_path().open("ab") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True) as ssh,
    ):
        try:
            if b"open\n" not in (ssh.stdout or ()):
                cause = get_log_path().read_text(errors="replace").strip().rpartition("\n")[2]
                raise UsageError(f"Cannot reach the head of {file} at {address} by SSH: {cause}")
            yield f"http://127.0.0.1:{local_port}"
        finally:
            ssh.terminate()


def _find_head(file: str | Path) -> tuple[str, str, dict[str, Any]]:
    """Return the head's node id, address and `auth` config."""
    from ray.autoscaler.sdk import bootstrap_config
    from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND

    config = read_cluster_config(file)
    settings = config["provider"]
    if settings["type"] == "aws" and not find_spec("boto3"):
        raise UsageError(f"{file} is for AWS, which requires {BOTO3_INSTALL_HINT}.")
    with suppress_launcher_output():
        try:
            provider = ray_compat.create_node_provider(settings, config["cluster_name"])
            for node_id in provider.non_terminated_nodes({TAG_RAY_NODE_KIND: NODE_KIND_HEAD}):
                is_internal = settings.get("use_internal_ips") and not settings.get("use_external_head_ip")
                address = provider.internal_ip(node_id) if is_internal else provider.external_ip(node_id)
                return node_id, address, bootstrap_config(read_yaml(Path(file)))["auth"]  # the key that `ray up` chose
        except Exception as error:  # each provider has different error types
            raise UsageError(f"Cannot query {settings['type']} for the head of {file}: {error}") from error
    raise UsageError(
        f"The cluster of {file} is not running. `ray up {file}` starts it. "
        "Its runs can be read without it: `detlab runs --storage URI` copies them to this machine's MLflow."
    )
