"""Every use of Ray's private APIs, and of Ray messages that have no type. Check this module when upgrading Ray.

Each function imports what it needs, because Ray reads environment variables on import. Nothing here imports torch.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.autoscaler.node_provider import NodeProvider
    from ray.job_submission import JobSubmissionClient
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# Ray Core


def disable_cluster_mode() -> AbstractContextManager[None]:
    """Bind services to loopback, even if Ray was imported before RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 was set."""
    from ray._private import ray_constants

    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def omit_cluster_services() -> Iterator[None]:
    """Make `ray.init` start no API server, autoscaler or log monitor, which a private instance does not use.

    The API server starts even with `include_dashboard=False`, and queries the clouds' metadata servers. The dashboard
    agent gets an ephemeral port, since a later `ray start` needs the default one to accept jobs.
    """
    from ray._private import node, parameter

    options: dict[str, Any] = {"no_monitor": True, "include_log_monitor": False, "dashboard_agent_listen_port": 0}
    with (
        _override_attribute(parameter, "RayParams", partial(parameter.RayParams, **options)),
        _override_attribute(node.Node, "start_api_server", lambda *_arguments, **_options: None),
    ):
        yield


def redirect_driver_messages() -> AbstractContextManager[None]:
    """Send to the logger "ray" the messages that Ray prints directly, such as that of a dead worker."""
    from ray._private import worker

    def log_lines(data: dict[str, Any], ignore_prefix: bool) -> None:
        logging.getLogger("ray").warning("\n".join(data["lines"]))

    return _override_attribute(worker, "print_to_stdstream", log_lines)


def ensure_auth_token() -> None:
    """Create ~/.ray/auth_token if token authentication is enabled and there is no token."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def is_node_startup_timeout(error: Exception) -> bool:
    """Whether `ray.init` timed out waiting for its daemons, for which it raises a bare `Exception`."""
    return "timed out during startup" in str(error)


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


# Ray Data


def start_data_actors() -> None:
    """Start Ray Data's two actors in the background. Ray Train and Ray Data would wait for each on first use."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator
    from ray.data._internal.stats import get_or_create_stats_actor

    default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()


# Ray Train and Ray Tune


def create_trainer(function: Callable[[], None], **options: Any) -> DataParallelTrainer:
    """Return a `DataParallelTrainer` without the callbacks that would each start an unused process.

    Workers build their own datasets, so they need no dataset manager. The placement group cleaner queries the
    dashboard, and without one it connects to the machine's other clusters.
    """
    from ray._private.worker import get_dashboard_url
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unused = DatasetsCallback if get_dashboard_url() else DatasetsCallback | PlacementGroupCleanerCallback
            return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]

    return Trainer(function, **options)


def is_health_check_error(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError

    return isinstance(error, WorkerHealthCheckFailedError | WorkerHealthCheckTimeoutError)


def unwrap_health_check_error(error: BaseException) -> BaseException:
    """Return the cause of a failed health check, and any other `error` unchanged."""
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return error.health_check_failure if isinstance(error, WorkerHealthCheckFailedError) else error


def is_worker_startup_timeout(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


def is_worker_startup_failure(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError

    return isinstance(error, WorkerGroupStartupFailedError)


def is_out_of_memory(traceback_text: str) -> bool:
    """Whether a trial ran out of memory. `Trial.get_error` keeps only the text of the traceback."""
    from ray.exceptions import OutOfMemoryError

    return OutOfMemoryError.__name__ in traceback_text


# The cluster launcher


def read_cluster_schema() -> dict[str, Any]:
    """Return the JSON schema of a config for `ray up`."""
    return json.loads((files("ray.autoscaler") / "ray-schema.json").read_bytes())


def fill_cluster_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the defaults of `ray up`. It may be modified in place."""
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(config)


def validate_cluster_config(config: dict[str, Any]) -> None:
    """Run the checks of `ray up` on a `config` that has its defaults. They raise errors of many types."""
    from ray.autoscaler._private.util import validate_config

    validate_config(config)


def create_node_provider(provider_config: dict[str, Any], cluster_name: str) -> NodeProvider:
    from ray.autoscaler._private.providers import _get_node_provider

    return _get_node_provider(provider_config, cluster_name, use_cache=False)


# The Jobs API


def create_job_client(url: str, timeout: tuple[float, float]) -> JobSubmissionClient:
    """Return a client whose requests have a (connect, read) `timeout` in seconds. Ray's client has none."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, timeout=timeout, **options)

    return Client(url)


def is_job_not_found(error: RuntimeError) -> bool:
    """The job client raises `RuntimeError` for every HTTP error status."""
    return "status code 404" in str(error)


def is_job_manager_line(line: str) -> bool:
    """Whether Ray, and not the entrypoint, wrote this `line` of a job's log."""
    preamble = ("Running entrypoint for job ", "Runtime env is setting up.")
    return line.startswith(preamble) or "\tINFO job_manager" in line


def strip_job_logs(message: str) -> str:
    """Return the cause in a failed job's status `message`, without the logs that Ray appends."""
    return message.splitlines()[0].partition(", last available")[0]
