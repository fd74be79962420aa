import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import detlab
from detlab.run_store.directory import SYNC_STATE_FILE
from detlab.tracking.queries import find_run
from detlab.tracking.store import get_tracking_uri, open_store
from tests.platform.comparison.simulated import create_tracked_run, simulate_detections, simulate_ground_truth

GROUND_TRUTH = simulate_ground_truth(np.random.default_rng(0), 10)
PREDICTIONS = simulate_detections(np.random.default_rng(1), GROUND_TRUTH, 1)


def create_run(name, **options):
    return create_tracked_run(name, GROUND_TRUTH, PREDICTIONS, **options)


def list_statuses():
    return {run.name: run.status for run in detlab.runs()}


def purge_run(name):
    """Delete a run permanently, with the call that `mlflow gc` makes, which saves starting a process."""
    client, run_id = open_store().client, find_run(name).run_id
    client.delete_run(run_id)
    client._tracking_client.store._hard_delete_run(run_id)


def run_mlflow_gc():
    environment = os.environ | {"MLFLOW_TRACKING_URI": get_tracking_uri()}
    command = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", get_tracking_uri()]
    subprocess.run(command, env=environment, check=True)


def convert_to_legacy_sync_state(run):
    """Keep only the fields of release 0.1.0."""
    state = json.loads((file := Path((run / SYNC_STATE_FILE).path)).read_text())
    file.write_text(json.dumps({key: state[key] for key in ("store", "run_id", "events_sent", "pages_to_end")}))


def read_tree(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
