import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_open_store_from_concurrent_processes_creates_one_experiment(tmp_path):
    script = "from detlab.tracking.store import open_store; print(open_store().experiment_id)"
    environment = os.environ | {"DETLAB_HOME": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    assert [(process.communicate()[0].strip(), process.returncode) for process in processes] == [("1", 0)] * 3
