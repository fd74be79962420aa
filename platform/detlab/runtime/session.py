"""The Ray session: the cluster at RAY_ADDRESS, or a private local instance bound to loopback."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from detlab.environment import override_environment
from detlab.errors import UsageError
from detlab.logs import redirect_to_log_file
from detlab.runtime import ray_compat
from detlab_pipelines.threads import count_usable_cpus

RuntimeEnv = dict[str, list[str]] | None

COMMON_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
LOCAL_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds every service to loopback on Linux too
    "RAY_enable_worker_prestart": "0",  # Ray would start a process for each core
    "RAY_prestart_worker_first_driver": "0",
    # With all CPUs reserved, Ray kills an idle data reader after a second, and the next trial waits for a new one.
    "RAY_idle_worker_killing_time_threshold_ms": "3600000",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors, which are reallocated at every CPU step
}


@contextmanager
def open_ray_session(modules: Sequence[str] = ()) -> Iterator[None]:
    """Connect to Ray inside the block, unless this process is connected already.

    `modules` are Python files that workers must be able to import.
    """
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.enter_context(override_environment(COMMON_RAY_ENVIRONMENT))
        import ray
        import ray.data  # now, because it sets up its loggers as it is imported

        if not ray.is_initialized():
            redirect_to_log_file("ray", "ray.data", "ray.train", "ray.tune")
            stack.enter_context(ray_compat.redirect_driver_messages())
            runtime_env = {"py_modules": list(modules)} if modules else None
            with _preserve_sigterm_handler():
                if address == "local":
                    _start_local_ray(stack, runtime_env)
                else:
                    _connect_to_cluster(address, runtime_env)
            stack.callback(ray.shutdown)
            redirect_to_log_file("ray")  # again, since connecting clears its handlers
            if address == "local":
                ray_compat.start_data_actors()
        yield


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler. The one from `ray.init` exits before a run can save a checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _start_local_ray(stack: ExitStack, runtime_env: RuntimeEnv) -> None:
    import ray

    stack.enter_context(override_environment(LOCAL_RAY_ENVIRONMENT))
    stack.enter_context(ray_compat.disable_cluster_mode())
    (ray_directory := Path.home() / ".ray").mkdir(0o700, exist_ok=True)
    with FileLock(ray_directory / ".detlab.lock"):  # concurrent first commands would each create a token
        ray_compat.ensure_auth_token()
    with ray_compat.omit_cluster_services(), _translate_startup_timeout():
        ray.init(
            "local",
            # Ray sees a container's limit, but not that of taskset or Slurm.
            num_cpus=None if count_usable_cpus() == os.cpu_count() else count_usable_cpus(),
            include_dashboard=False,
            runtime_env=runtime_env,
            log_to_driver=False,
            configure_logging=False,
        )


@contextmanager
def _translate_startup_timeout() -> Iterator[None]:
    """Convert the bare `Exception` that Ray raises when its daemons exceed their fixed startup timeout."""
    try:
        yield
    except Exception as error:
        if not ray_compat.is_node_startup_timeout(error):
            raise
        raise TimeoutError("Ray timed out during startup; the machine may be overloaded. Retry the command.") from error


def _connect_to_cluster(address: str, runtime_env: RuntimeEnv) -> None:
    import ray

    try:
        ray.init(address, runtime_env=runtime_env, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UsageError(f"Cannot connect to the Ray cluster at RAY_ADDRESS={address}: {error}") from error
