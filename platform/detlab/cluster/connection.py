"""Connecting to a cluster's Jobs API, and translating Ray's errors into actionable messages."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from detlab.cluster.config import DEFAULT_CLUSTER_FILE
from detlab.cluster.tunnel import DASHBOARD_PORT, open_tunnel
from detlab.environment import override_environment
from detlab.errors import UsageError
from detlab.logs import redirect_to_log_file
from detlab.runtime import ray_compat
from detlab_pipelines.credentials import strip_credentials

REQUEST_TIMEOUT_SECONDS = (10, 120)  # (connect, read)
ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
HTTP_SCHEMES = ("http://", "https://")


@dataclass(frozen=True)
class Connection:
    client: JobSubmissionClient
    option: str  # the command-line option that selects this cluster


@contextmanager
def connect_cluster(cluster: str | Path | None, address: str | None) -> Iterator[Connection]:
    """Connect to `cluster` or `address`. The default is the first URL in `ADDRESS_VARIABLES`, then ./cluster.yaml."""
    if cluster and address:
        raise UsageError("Pass either --cluster or --address, not both.")
    if not (cluster or address):
        address = next(
            (url for name in ADDRESS_VARIABLES if (url := os.environ.get(name, "")).startswith(HTTP_SCHEMES)), None
        )
        if not (address or Path(DEFAULT_CLUSTER_FILE).exists()):
            raise UsageError(
                f"Specify --cluster FILE or --address URL. The working directory has no {DEFAULT_CLUSTER_FILE}."
            )
    if address and not address.startswith(HTTP_SCHEMES):
        raise UsageError(f"--address: expected the Ray dashboard URL, such as http://HEAD:{DASHBOARD_PORT}.")
    file = cluster or DEFAULT_CLUSTER_FILE
    option = shlex.join(["--address", strip_credentials(address)] if address else ["--cluster", str(file)])
    redirect_to_log_file("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk")
    with ExitStack() as stack:
        url = address or stack.enter_context(open_tunnel(file, DASHBOARD_PORT))
        try:
            yield Connection(_create_client(url, option), option)
        except AuthenticationError:
            raise UsageError(
                f"The cluster ({option}) and this machine do not have the same token. Copy the head's "
                "~/.ray/auth_token to the same path on this machine, or set RAY_AUTH_TOKEN_PATH to a copy. "
                "For a cluster without authentication, set RAY_AUTH_MODE=disabled."
            ) from None  # here and below, the cause may quote the credentials in `url`
        except requests.RequestException as error:
            hint = f"Its jobs keep running. `detlab jobs list {option}` lists them."
            raise ConnectionError(f"The connection to the cluster failed ({type(error).__name__}). {hint}") from None


def _create_client(url: str, option: str) -> JobSubmissionClient:
    try:
        with override_environment({ADDRESS_VARIABLES[0]: url}):  # for Ray, this variable takes precedence over `url`
            return ray_compat.create_job_client(url, REQUEST_TIMEOUT_SECONDS)
    except AuthenticationError:  # a subclass of OSError
        raise
    except OSError, RuntimeError, KeyError, ValueError:
        forward_hint = (
            f"By default it listens only on the head's loopback: forward port {DASHBOARD_PORT} with ssh or kubectl."
        )
        hint = forward_hint if option.startswith("--address") else "`ray up` restarts Ray on the head."
        raise UsageError(f"Cannot connect to the Ray dashboard ({option}). {hint}") from None
