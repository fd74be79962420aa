"""Each test fails if Ray changes the private API or the message that `ray_compat` relies on. None starts Ray."""

import inspect
import logging
import os
import re
import socket
import subprocess
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from traceback import format_exception

import pytest
import ray.train
import requests
from ray._private import node, parameter, ray_constants, services, worker
from ray.dashboard.modules.dashboard_sdk import SubmissionClient
from ray.dashboard.modules.job import job_manager, job_supervisor
from ray.exceptions import OutOfMemoryError, WorkerCrashedError
from ray.train.v2._internal import exceptions

from detlab.config.files import read_yaml
from detlab.runtime import ray_compat


def run_python(script, **variables):
    environment = os.environ | variables
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)


def test_disable_cluster_mode_selects_loopback_and_restores_the_flag(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "external")
    with ray_compat.disable_cluster_mode():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER is True


def test_omit_cluster_services_changes_the_parameters_of_ray_init():
    with ray_compat.omit_cluster_services():
        changed = parameter.RayParams()
    assert (changed.dashboard_agent_listen_port, changed.no_monitor, changed.include_log_monitor) == (0, True, False)
    assert parameter.RayParams().dashboard_agent_listen_port == ray_constants.DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
    source = inspect.getsource(ray.init)
    assert "parameter.RayParams(" in source
    assert "dashboard_agent_listen_port" not in source


def test_only_the_api_server_and_autoscaler_query_cloud_metadata():
    root = Path(ray.__file__).parent
    pattern = re.compile(rb"get_cloud_from_metadata_requests\(|get_cluster_config_to_report\(")
    assert {str(file.relative_to(root)) for file in root.rglob("*.py") if pattern.search(file.read_bytes())} == {
        "_common/usage/usage_lib.py",
        "autoscaler/_private/_azure/node_provider.py",
        "dashboard/modules/usage_stats/usage_stats_head.py",
    }


def test_redirect_driver_messages_logs_instead_of_printing(monkeypatch, capsys):
    logger, handler = logging.getLogger("ray"), BufferingHandler(10)
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "propagate", False)
    with ray_compat.redirect_driver_messages():
        worker.print_to_stdstream({"lines": ["A worker died."], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    assert [record.getMessage() for record in handler.buffer] == ["A worker died."]
    assert capsys.readouterr() == ("", "")
    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names


def test_ensure_auth_token_creates_the_token_file(tmp_path):
    script = (
        "import sys; from detlab.runtime import ray_compat;"
        "assert 'ray' not in sys.modules;"
        "ray_compat.ensure_auth_token()"
    )
    run_python(script, HOME=str(tmp_path), RAY_AUTH_MODE="token")
    assert (tmp_path / ".ray/auth_token").read_text().strip()


def test_is_node_startup_timeout_matches_the_message_in_ray():
    message = "The current node timed out during startup."
    assert message in inspect.getsource(node)
    assert ray_compat.is_node_startup_timeout(Exception(message))
    assert not ray_compat.is_node_startup_timeout(Exception("The port is in use."))


@pytest.mark.parametrize(("dashboard_url", "has_cleaner"), [("", False), ("127.0.0.1:8265", True)])
def test_create_trainer_keeps_the_cleaner_only_with_a_dashboard(dashboard_url, has_cleaner, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "get_dashboard_url", lambda: dashboard_url)
    trainer = ray_compat.create_trainer(print, run_config=ray.train.RunConfig(storage_path=str(tmp_path)))
    names = {type(callback).__name__ for callback in trainer._create_default_callbacks()}
    assert ("PlacementGroupCleanerCallback" in names, "BackendSetupCallback" in names) == (has_cleaner, True)
    assert "DatasetsCallback" not in names
    assert "self._create_default_callbacks()" in inspect.getsource(type(trainer).fit)


def test_train_error_predicates_match_only_their_types():
    cause = WorkerCrashedError()
    errors = [
        exceptions.WorkerHealthCheckFailedError("failed", cause),
        exceptions.WorkerHealthCheckTimeoutError("timed out"),
        exceptions.WorkerGroupStartupTimeoutError(2),
        exceptions.WorkerGroupStartupFailedError("failed"),
    ]
    assert list(map(ray_compat.is_health_check_error, errors)) == [True, True, False, False]
    assert list(map(ray_compat.is_worker_startup_timeout, errors)) == [False, False, True, False]
    assert list(map(ray_compat.is_worker_startup_failure, errors)) == [False, False, False, True]
    assert list(map(ray_compat.unwrap_health_check_error, errors)) == [cause, *errors[1:]]


def test_is_out_of_memory_matches_the_traceback_of_rays_error():
    assert ray_compat.is_out_of_memory("".join(format_exception(OutOfMemoryError("Killed."))))
    assert not ray_compat.is_out_of_memory("".join(format_exception(WorkerCrashedError())))


def test_cluster_config_is_filled_and_validated():
    assert "provider" in ray_compat.read_cluster_schema()["required"]
    config = read_yaml(Path("cluster.yaml"))
    config.pop("file_mounts", None)
    config = ray_compat.fill_cluster_defaults(config)
    assert config["file_mounts"] == {}
    ray_compat.validate_cluster_config(config)
    with pytest.raises(ValueError, match="head_node_type"):
        ray_compat.validate_cluster_config(config | {"head_node_type": "absent"})


def test_create_node_provider_returns_a_new_provider_for_each_call():
    config = {"type": "external", "module": "ray.autoscaler.node_provider.NodeProvider"}
    first, second = (ray_compat.create_node_provider(config, "test") for _ in range(2))
    assert (first.cluster_name, first.provider_config) == ("test", config)
    assert first is not second


def test_create_job_client_times_out_on_a_silent_server(monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(requests.ReadTimeout):
        ray_compat.create_job_client(f"http://127.0.0.1:{server.getsockname()[1]}", (5, 0.1))


@pytest.mark.parametrize("status_code", [404, 500])
def test_is_job_not_found_matches_only_status_404(status_code):
    response = requests.Response()
    response.status_code = status_code
    with pytest.raises(RuntimeError) as raised:
        SubmissionClient._raise_error(None, response)
    assert ray_compat.is_job_not_found(raised.value) == (status_code == 404)


def test_is_job_manager_line_matches_the_messages_in_ray():
    for module, line in [(job_supervisor, "Running entrypoint for job "), (job_manager, "Runtime env is setting up.")]:
        assert line in inspect.getsource(module)
        assert ray_compat.is_job_manager_line(line)
    record = logging.LogRecord("ray", logging.INFO, job_manager.__file__, 1, "Starting.", None, None)
    assert ray_compat.is_job_manager_line(logging.Formatter(ray_constants.LOGGER_FORMAT).format(record))
    assert not ray_compat.is_job_manager_line("epoch 1/2")


def test_strip_job_logs_keeps_only_the_cause():
    suffix = "last available logs (truncated to 20,000 chars):"
    assert suffix in inspect.getsource(job_supervisor)
    assert ray_compat.strip_job_logs(f"Failed with exit code -9, {suffix}\nepoch 1/2") == "Failed with exit code -9"


def test_worker_group_does_not_import_torch():
    assert run_python("import sys, detlab.runtime.worker_group; print('torch' in sys.modules)").stdout == "False\n"
