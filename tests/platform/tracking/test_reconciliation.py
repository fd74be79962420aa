import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import detlab
from detlab.errors import DamagedRunError, UsageError
from detlab.run_store.directory import SYNC_STATE_FILE
from detlab.run_store.lease import acquire_run
from detlab.tracking.queries import find_run
from detlab.tracking.store import open_store
from detlab.tracking.tracker import Tracker
from tests.platform.tracking.cases import (
    convert_to_legacy_sync_state,
    create_run,
    list_statuses,
    purge_run,
    run_mlflow_gc,
)

pytestmark = pytest.mark.usefixtures("home")


@pytest.mark.slow
def test_runs_after_mlflow_gc_does_not_upload_deleted_run_or_experiment():
    for name in ("deleted", "kept"):
        create_run(name)
    store = open_store()
    store.client.delete_run(find_run("deleted").run_id)
    run_mlflow_gc()
    assert list_statuses() == {"kept": "finished"}
    store.client.delete_experiment(store.experiment_id)
    run_mlflow_gc()
    assert list_statuses() == {}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_runs_does_not_upload_purged_run_until_its_sync_state_is_removed(is_legacy, capsys):
    run = create_run("purged", status="interrupted")
    if is_legacy:
        create_run("later")  # the store is created by the first sync, after the events of the first run
        run.record_end("failed")
        assert list_statuses()["purged"] == "failed"
        convert_to_legacy_sync_state(run)
    purge_run("purged")
    run.record_end("failed")
    assert "purged" not in list_statuses()
    assert capsys.readouterr().err == ""
    (run / SYNC_STATE_FILE).remove()
    assert list_statuses()["purged"] == "failed"


def test_runs_does_not_upload_deleted_run_whose_sync_state_is_damaged():
    run = create_run("deleted")
    open_store().client.delete_run(find_run("deleted").run_id)
    (run / SYNC_STATE_FILE).write_bytes(b"")
    assert list_statuses() == {}


def test_runs_after_syncing_to_another_store_keeps_deletion(empty_store, tmp_path, monkeypatch):
    create_run("purged")
    purge_run("purged")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)  # for the artifacts
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
        assert list_statuses() == {"purged": "finished"}
    assert list_statuses() == {}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_runs_with_new_store_at_same_uri_uploads_runs_again(home, is_legacy):
    run = create_run("earlier")
    if is_legacy:
        convert_to_legacy_sync_state(run)
    purge_run("earlier")
    with closing(sqlite3.connect(home / "mlflow.db")) as connection, connection:
        connection.execute("UPDATE experiments SET creation_time = unixepoch() * 1000 + 1000")
    del vars(open_store())["created_ms"]  # as in a new process
    assert list_statuses() == {"earlier": "finished"}


@pytest.mark.parametrize("is_purged", [False, True])
def test_tracker_with_deleted_run_that_resumes_shows_it_again(is_purged):
    run = create_run("resumed", status="interrupted")
    if is_purged:
        purge_run("resumed")
    else:
        open_store().client.delete_run(find_run("resumed").run_id)
    with Tracker() as tracker:
        tracker.watch(run)
        run.open_writer().append(run.read_history().started)
        run.record_end("finished")
    assert (tracker.error, list_statuses()) == (None, {"resumed": "finished"})


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("run.json", b'{"name": "dam'),
        ("run.json", b"[]"),
        ("run.json", None),
        ("events/000001.json", b"\0" * 64),
        ("events/000001.json", b'[{"kind": "unknown"}]'),
        ("events/000001.json", None),
    ],
)
def test_commands_with_damaged_run_name_it_and_continue(file_name, content, capsys):
    damaged, intact = create_run("fcos-1", status="interrupted"), create_run("intact", status="interrupted")
    info = damaged.read_info()
    for run in (damaged, intact):
        run.record_end("failed")
    file = Path((damaged / file_name).path)
    file.unlink() if content is None else file.write_bytes(content)

    assert list_statuses() == {"fcos-1": "interrupted", "intact": "failed"}
    with acquire_run(damaged.root, info.model_copy(update={"name": "fcos"}), is_named=False) as run:
        assert run.name == "fcos-2"
    assert capsys.readouterr().err.count(f"The run 'fcos-1' is damaged: {file}") == 1
    with pytest.raises(DamagedRunError, match=file_name), acquire_run(damaged.root, info, is_named=True) as run:
        run.read_history()


@pytest.mark.parametrize("file_name", [SYNC_STATE_FILE, "heartbeat.json", "stop.json", "events/._000000.json"])
def test_commands_with_damaged_disposable_file_use_the_run(file_name, home):
    run = create_run("usable", status="interrupted")
    run_id = find_run("usable").run_id
    with acquire_run(run.root, run.read_info(), is_named=True):
        (run / file_name).write_bytes(b"")
        run.record_end("failed")
    (run / file_name).write_bytes(b"")
    next(home.glob("locks/*.holder")).write_bytes(b"\xff\xfe")
    assert [(tracked.run_id, tracked.status) for tracked in detlab.runs()] == [(run_id, "failed")]
    assert run.read_stop_request() is None
    with acquire_run(run.root, run.read_info(), is_named=True) as resumed:
        assert resumed == run


def test_runs_with_damaged_database_names_it(home):
    (home / "mlflow.db").write_bytes(b"not a database" * 100)
    with pytest.raises(UsageError, match=r"mlflow\.db cannot be read .* delete it"):
        detlab.runs()
