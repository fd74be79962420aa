import json
import shutil

import detlab
from detlab.run_store.directory import SYNC_STATE_FILE
from detlab.tracking.store import open_store


def test_runs_syncs_run_missing_from_store_but_not_deleted_run(trained, tmp_path):
    """The sync state refers to an earlier store at the same URI."""
    run_directory = shutil.copytree(trained.location.path, tmp_path / "runs/orphan")
    stale_state = {"run_id": "0" * 32, "store_created_ms": 1}
    for name, changes in (("run.json", {"name": "orphan"}), (SYNC_STATE_FILE, stale_state)):
        (run_directory / name).write_text(json.dumps(json.loads((run_directory / name).read_text()) | changes))

    (orphan,) = [run for run in detlab.runs(storage=tmp_path) if run.name == "orphan"]
    assert (orphan.status, orphan.metrics["ap"]) == ("finished", trained.read_history().best.metrics["ap"])
    open_store().client.delete_run(orphan.run_id)
    assert "orphan" not in [run.name for run in detlab.runs(storage=tmp_path)]
