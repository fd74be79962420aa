import json
import os
import socket
import subprocess
from urllib.request import urlopen

import numpy as np
import pytest

import detlab
from detlab.errors import UsageError
from tests.platform.comparison.simulated import create_tracked_run, simulate_detections, simulate_ground_truth
from tests.platform.runs import DETLAB_EXECUTABLE, run_cli


def test_ui_port_in_use_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UsageError, match="is in use"):
        detlab.ui(port=listener.getsockname()[1], browser=False)


@pytest.mark.slow
def test_ui_command_serves_artifacts_and_runs_until_terminated(tmp_path):
    rng = np.random.default_rng(0)
    ground_truth = simulate_ground_truth(rng, 20)
    for name, skill in (("served-a", 2), ("served-b", 1)):
        create_tracked_run(name, ground_truth, simulate_detections(rng, ground_truth, skill), config={"lr": skill})
    local = detlab.compare("served-a", "served-b")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [DETLAB_EXECUTABLE, "ui", "--no-browser", "--port", str(port)]

    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert url in server.stderr.readline()
            with urlopen(f"{url}/get-artifact?path=summary.json&run_uuid={local.runs[0].run_id}") as response:
                assert json.load(response)["best"]["metrics"]["ap"] == local.runs[0].metrics["ap"]
            remote_environment = os.environ | {"DETLAB_HOME": str(tmp_path), "MLFLOW_TRACKING_URI": url}
            remote = json.loads(run_cli("compare", "served-a", "served-b", "--json", env=remote_environment).stdout)
            assert remote["pairs"] == [vars(pair) for pair in local.pairs]
        finally:
            server.terminate()
    assert server.returncode == 130
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0
