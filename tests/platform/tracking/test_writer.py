import socket
import time

import pytest
import yaml

import detlab
from detlab.logs import get_log_path
from detlab.run_store.directory import SYNC_STATE_FILE
from detlab.run_store.events import ProgressEvent, StartEvent, ValidationEvent
from detlab.run_store.lease import hold_lease
from detlab.tracking.queries import fetch_artifact, find_run
from detlab.tracking.store import open_store
from detlab.tracking.tracker import Tracker
from detlab.tracking.writer import RunWriter
from tests.platform.runs import make_train_job, train_locally


def get_metric_points(name, metric):
    points = open_store().client.get_metric_history(find_run(name).run_id, metric)
    return sorted((point.step, point.value) for point in points)


def test_tracker_finished_run_logs_params_metrics_and_artifacts(trained, shards, tmp_path):
    run, history = find_run("trained"), trained.read_history()
    assert (run.status, run.facts["fingerprint"]) == ("finished", shards.manifest.fingerprint)
    assert run.facts["code"].startswith("0.")
    assert [run.params[key] for key in ("detector.name", "detector.range_scale", "epochs")] == ["fcos", "0.5", "12"]
    assert {name: run.metrics[name] for name in history.best.metrics} == history.best.metrics
    assert {"train/lr", "train/images_per_second", "train/data_wait", "loss/class", "val_class/disc"} <= set(
        run.metrics
    )
    progress = [event for event in history.events if isinstance(event, ProgressEvent)]
    assert get_metric_points("trained", "loss/box") == [(event.step, event.terms["box"]) for event in progress]
    for name in ("best.safetensors", "predictions.json", "detections.jpg", "first-batch.jpg"):
        assert fetch_artifact(run, name, tmp_path).read_bytes() == (trained / name).read_bytes()
    assert yaml.safe_load(fetch_artifact(run, "config.yaml", tmp_path).read_text()) == history.started.config
    assert open_store().client.get_run(run.run_id).info.status == "FINISHED"


def test_sync_run_without_sync_state_creates_no_duplicates(trained):
    run_id, expected_points = find_run("trained").run_id, get_metric_points("trained", "train/loss")
    (trained / SYNC_STATE_FILE).remove()
    RunWriter(trained).sync_run()
    assert find_run("trained").run_id == run_id
    assert get_metric_points("trained", "train/loss") == expected_points


def test_sync_run_keeps_special_class_names_distinct_and_long_values_untruncated(shards, tmp_path):
    names = ["a(b)", "a[b]", "a_b_", "人 (小)", "=1+1", "<img src=x onerror=alert(1)>", "../..", "x" * 400]
    run, anchors = make_train_job(shards, "special-names").run, list(range(5000))
    event_log = run.open_writer()
    event_log.append(StartEvent(step=0, steps=1, config={"detector.anchors": anchors}, facts={}, notes=[]))
    per_class = {name: index / 10 for index, name in enumerate(names)}
    event_log.append(ValidationEvent(step=1, epoch=1, images=1, metrics={}, per_class=per_class, notes=[], best=True))
    RunWriter(run).sync_run()
    tracked = find_run("special-names")
    assert sorted(value for name, value in tracked.metrics.items() if name.startswith("val_class/")) == list(
        per_class.values()
    )
    assert yaml.safe_load(fetch_artifact(tracked, "config.yaml", tmp_path).read_text()) == {"detector.anchors": anchors}


def test_runs_marks_killed_run_interrupted_but_not_leased_run(shards):
    make_train_job(shards, "killed")
    with Tracker() as tracker, hold_lease(live := make_train_job(shards, "live").run):
        tracker.watch(live)
        while tracker.get_run_id(live) is None:
            time.sleep(0.1)
        statuses = {run.name: run.status for run in detlab.runs()}
    assert (statuses["killed"], statuses["live"]) == ("interrupted", "running")


def test_synced_event_log_is_reread_only_after_append(shards):
    run = make_train_job(shards, "synced").run
    run.record_end("interrupted")
    assert not RunWriter(run).is_fully_synced()
    RunWriter(run).sync_run()
    assert RunWriter(run).is_fully_synced()
    run.record_end("failed")
    assert {tracked.name: tracked.status for tracked in detlab.runs()}["synced"] == "failed"


def test_runs_after_server_outage_syncs_missed_events(shards, monkeypatch, capsys):
    with socket.socket() as bound_socket, monkeypatch.context() as patch:
        bound_socket.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{bound_socket.getsockname()[1]}")
        run = train_locally(shards, "offline", track=True, epochs=1)
    assert run.read_history().is_complete
    assert "Nothing is lost" in (stderr := capsys.readouterr().err)
    assert "hunter2" not in stderr + get_log_path().read_text()
    assert {run.name: run.status for run in detlab.runs()}["offline"] == "finished"
    assert [step for step, _ in get_metric_points("offline", "train/loss")] == list(range(1, 9))


def test_tracker_with_hung_server_exits_without_waiting(shards, monkeypatch, capsys):
    monkeypatch.setattr("detlab.tracking.health.PING_TIMEOUT_SECONDS", 0.2)
    run = make_train_job(shards, "hung-server").run
    run.record_end("failed")
    with monkeypatch.context() as patch:
        with socket.create_server(("127.0.0.1", 0)) as hung_server:
            patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{hung_server.getsockname()[1]}")
            with Tracker() as tracker:
                tracker.watch(run)
            assert tracker.thread.is_alive()  # still in its first call
        tracker.thread.join()
    assert "(the server timed out). Nothing is lost" in capsys.readouterr().err
    assert {tracked.name: tracked.status for tracked in detlab.runs()}["hung-server"] == "failed"


def test_tracker_with_deleted_run_syncs_other_runs(shards):
    deleted, kept = (make_train_job(shards, name).run for name in ("deleted", "kept"))
    RunWriter(deleted).sync_run()
    open_store().client.delete_run(find_run("deleted").run_id)
    with Tracker() as tracker:
        for run in (deleted, kept):
            run.record_end("failed")
            tracker.watch(run)
    deleted.location.remove()
    assert tracker.error is not None
    assert find_run("kept").status == "failed"


def test_find_run_rejects_unknown_name_and_accepts_id(trained):
    for name in ("traind", "trained' or '1'='1"):
        with pytest.raises(ValueError, match="There is no run"):
            find_run(name)
    assert find_run(find_run("trained").run_id).name == "trained"
