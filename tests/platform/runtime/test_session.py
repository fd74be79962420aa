import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT


@pytest.mark.ray
@pytest.mark.slow
def test_concurrent_first_sessions_start_and_create_a_private_token(tmp_path):
    command = [
        sys.executable,
        "-c",
        "from detlab.runtime.session import open_ray_session\nwith open_ray_session(): pass",
    ]
    processes = [subprocess.Popen(command, env=os.environ | {"HOME": str(tmp_path)}) for _ in range(2)]
    assert [process.wait(200) for process in processes] == [0, 0]
    assert (tmp_path / ".ray/auth_token").stat().st_mode & 0o777 == 0o600


def test_local_session_leaves_default_agent_port_free(local_ray):
    (node,) = ray.nodes()
    assert node["DashboardAgentListenPort"] not in (-1, DEFAULT_DASHBOARD_AGENT_LISTEN_PORT)


def test_local_session_starts_no_api_server_or_monitors(local_ray):
    programs = {Path(argument).name for child in psutil.Process().children() for argument in child.cmdline()[:3]}
    assert programs & {"gcs_server", "raylet", "dashboard.py", "monitor.py", "log_monitor.py"} == {
        "gcs_server",
        "raylet",
    }
