"""Fault tolerance: after killed processes, a full disk or a server outage, a run matches an uninterrupted one."""

import errno
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

import detlab
from detlab.errors import TrainingError
from detlab.logs import get_log_path
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.run_store.events import ProgressEvent, StartEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.queries import list_tracked_runs
from detlab.tracking.store import open_store
from detlab.tracking.tracker import Tracker
from detlab.training.monitor import run_in_background
from detlab_pipelines.storage import StoragePath
from tests.platform.runs import (
    DETLAB_EXECUTABLE,
    TINY_ARGUMENTS,
    TINY_CONFIG,
    iter_training_events,
    load_final_weights,
    make_train_job,
    run_cli,
    train_locally,
)
from tests.platform.services import (
    find_free_port,
    list_process_tree,
    make_ray_environment,
    mount_private_disk,
    start_mlflow_server,
    start_process,
    start_ray_cluster,
    wait_until,
)

# Every step is reported and saved, and only the last is validated.
STEPWISE_CONFIG = {"epochs": 6, "validate_every": 6, "checkpoint_seconds": 1e-6}
EXPECTED_STEPS = list(range(1, 49))
PIPE_OPTIONS = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def get_run(name, storage=None):
    return get_run_directory(get_storage_root(storage), name)


def get_last_step(run):
    return max((event.step for event in run.read_history().events if isinstance(event, ProgressEvent)), default=0)


def list_start_events(run):
    return [event for event in run.read_history().events if isinstance(event, StartEvent)]


def format_arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def find_worker_process(title_pattern):
    def matches_title(process):
        with suppress(psutil.NoSuchProcess):
            return re.match(title_pattern, " ".join(process.cmdline()))

    return wait_until(lambda: next(filter(matches_title, list_process_tree(psutil.Process())), None), 10)


@contextmanager
def match_thread_count(run):
    """Use the thread count of `run`, because floating-point sums depend on it."""
    previous_count, hardware_tokens = torch.get_num_threads(), run.read_history().started.facts["hardware"].split()
    torch.set_num_threads(int(hardware_tokens[-2]))
    yield
    torch.set_num_threads(previous_count)


def assert_matches_uninterrupted(run, shards, settings, file=LAST_CHECKPOINT_FILE):
    with match_thread_count(run):
        reference_run = train_locally(shards, f"reference-{run.name}", **settings)
    torch.testing.assert_close(Checkpoint.read(run / file).weights, load_final_weights(reference_run), rtol=0, atol=0)


def assert_logged_once(name):
    (tracked_run,) = (run for run in list_tracked_runs() if run.name == name)
    points = open_store().client.get_metric_history(tracked_run.run_id, "train/loss")
    assert (tracked_run.status, sorted(point.step for point in points)) == ("finished", EXPECTED_STEPS)


@pytest.mark.slow
def test_train_worker_killed_during_checkpoint_write_resumes(local_ray, shards, capfd):
    run = get_run("partial-write")
    training = run_in_background(
        lambda: detlab.train(
            "fcos", str(shards.folder), name="partial-write", workers=1, **TINY_CONFIG | STEPWISE_CONFIG
        )
    )
    wait_until(lambda: (run / LAST_CHECKPOINT_FILE).exists())
    worker = find_worker_process("ray::RayTrainWorker")

    def list_partial_files():
        return [file.name for file in run.location.list_children() if file.name.startswith(f"{LAST_CHECKPOINT_FILE}.")]

    def suspend_during_write():
        if list_partial_files():
            worker.suspend()
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, poll_interval=0.001)
            return list_partial_files() or worker.resume()
        return None

    partial_files = wait_until(suspend_during_write, poll_interval=0)
    worker.kill()
    saved_step = Checkpoint.read(run / LAST_CHECKPOINT_FILE).progress["loop"]["step"]
    assert list_partial_files() == partial_files

    assert training.result().resumed_from_step == saved_step > 0
    assert list_partial_files() == []
    assert_matches_uninterrupted(run, shards, STEPWISE_CONFIG)
    assert_logged_once("partial-write")
    output = "".join(capfd.readouterr())
    assert "A worker was lost. Resuming from the last checkpoint." in output
    assert "raylet" not in output
    assert "A worker died" in get_log_path().read_text()


@pytest.mark.slow
def test_tune_killed_reused_actor_resumes_trial(local_ray, shards, capfd):
    trial, options = get_run("killed-trial--t1"), {"space": {"lr": {"grid": [0.002]}}, "confirm": 0, "parallel": 1}
    tuning = run_in_background(
        lambda: detlab.tune("fcos", str(shards.folder), name="killed-trial", **options, **TINY_CONFIG | STEPWISE_CONFIG)
    )
    wait_until(lambda: get_last_step(trial) >= 3)
    find_worker_process(r"ray::\w+\.train").kill()

    assert [result.status for result in tuning.result().trials] == ["finished", "finished"]
    assert [start.step > 0 for start in list_start_events(trial)] == [False, True]
    assert_matches_uninterrupted(trial, shards, STEPWISE_CONFIG | {"lr": 0.002}, BEST_CHECKPOINT_FILE)
    assert_logged_once("killed-trial--t1")
    assert "killed-trial--t1 lost its worker. Resuming from its last checkpoint." in capfd.readouterr().err


def test_train_repeated_worker_loss_fails_after_max_restarts(local_ray, shards, monkeypatch):
    monkeypatch.setattr("detlab.training.launcher.MAX_RESTARTS", 2)
    settings = TINY_CONFIG | {"detector.fault": "death"}
    with pytest.raises(TrainingError, match="A worker was lost 2 times before the run reached a new checkpoint"):
        detlab.train("tests.platform.tuning.faulty:Faulty", str(shards.folder), name="always-killed", settings=settings)
    assert get_run("always-killed").read_history().ended.status == "failed"


@pytest.mark.slow
def test_train_resumed_with_more_workers_matches_one_worker(local_ray, shards, backbone_file):
    settings = {"pretrained": backbone_file, "optimizer": "sgd", "epochs": 1, "batch_size": 16}
    job = make_train_job(shards, "scaled-up", **settings)
    for event in iter_training_events(job):
        if isinstance(event, ProgressEvent) and event.step == 2:
            job.run.request_stop("interrupted")
    assert (
        detlab.train(
            "fcos", str(shards.folder), name="scaled-up", workers=2, **TINY_CONFIG | settings
        ).resumed_from_step
        == 2
    )
    assert [start.facts["workers"] for start in list_start_events(job.run)] == [1, 2]
    reference_run = train_locally(shards, "scaled-up-reference", **settings)
    torch.testing.assert_close(load_final_weights(job.run), load_final_weights(reference_run), rtol=1e-4, atol=1e-6)


@pytest.mark.ray
@pytest.mark.slow
def test_train_lost_node_resumes_with_fewer_workers(shards, backbone_file, tmp_path):
    settings = STEPWISE_CONFIG | {"pretrained": backbone_file, "optimizer": "sgd", "lr": 1e-4}
    arguments = [
        "--data",
        shards.folder,
        "--name",
        "scaled-down",
        "--workers",
        2,
        *format_arguments(TINY_CONFIG | settings),
    ]
    run, environment = get_run("scaled-down"), make_ray_environment(tmp_path)
    with (
        start_ray_cluster(environment, nodes=2) as (address, kill_node),
        start_process(
            [DETLAB_EXECUTABLE, "train", "fcos", *arguments], env=environment | {"RAY_ADDRESS": address}, **PIPE_OPTIONS
        ) as driver,
    ):
        wait_until(lambda: (run / LAST_CHECKPOINT_FILE).exists() or driver.poll())
        kill_node()
        output = "".join(driver.communicate())
    assert driver.returncode == 0, output
    assert "A worker was lost." in output
    assert "Resuming with 1 of 2 workers." in output
    assert "raylet" not in output
    starts = [(start.step > 0, start.facts["workers"], start.config["accumulate"]) for start in list_start_events(run)]
    assert starts == [(False, 2, 1), (True, 1, 2)]
    reference_run = train_locally(shards, "scaled-down-reference", **settings)
    torch.testing.assert_close(load_final_weights(run), load_final_weights(reference_run), rtol=1e-4, atol=1e-5)
    assert_logged_once("scaled-down")


@pytest.mark.ray
@pytest.mark.slow
def test_tune_lost_node_finishes_all_trials(shards, tmp_path):
    options = [
        "--name",
        "lost-node",
        "--trials",
        2,
        "--parallel",
        2,
        "--confirm",
        0,
        *format_arguments(TINY_CONFIG | STEPWISE_CONFIG),
    ]
    trials, environment = [get_run(f"lost-node--t{index}") for index in range(2)], make_ray_environment(tmp_path)
    with start_ray_cluster(environment, nodes=2) as (address, kill_node):
        environment["RAY_ADDRESS"] = address
        with start_process(
            [DETLAB_EXECUTABLE, "tune", "fcos", "--data", shards.folder, *options], env=environment, **PIPE_OPTIONS
        ) as driver:
            wait_until(
                lambda: all((trial / LAST_CHECKPOINT_FILE).exists() for trial in trials) or driver.poll() is not None
            )
            kill_node()
            output = "".join(driver.communicate())
    assert driver.returncode == 0, output
    assert sorted(list_start_events(trial)[-1].step > 0 for trial in trials) == [False, True]
    for trial in trials:
        assert_logged_once(trial.name)


@pytest.mark.ray
@pytest.mark.slow
def test_train_full_disk_keeps_checkpoint_and_resumes(shards, tmp_path):
    """The disk holds all of $DETLAB_HOME: the run, MLflow's database, the log and the locks."""
    (home := tmp_path / "home").mkdir()
    arguments = [
        DETLAB_EXECUTABLE,
        "train",
        "fcos",
        "--data",
        shards.folder,
        "--json",
        *format_arguments(TINY_CONFIG | STEPWISE_CONFIG),
    ]
    options = {"env": os.environ | {"DETLAB_HOME": str(home)}, **PIPE_OPTIONS}
    with mount_private_disk(home, megabytes=100) as (mount_prefix, disk):
        run = get_run_directory(StoragePath(str(disk)), "fcos-1")
        with (
            start_process([*mount_prefix, *arguments], **options) as driver,
            (disk / "filler").open("wb", buffering=0) as filler,
        ):
            wait_until(lambda: (run / LAST_CHECKPOINT_FILE).exists() or driver.poll())

            def fill_disk():
                try:
                    filler.write(bytes(shutil.disk_usage(disk).free))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            wait_until(lambda: fill_disk() or driver.poll() is not None, poll_interval=0.01)
            _, output = driver.communicate()
        assert driver.returncode == 1
        assert "Error: The disk is full" in output
        assert "Traceback" not in output
        saved_step = Checkpoint.read(run / LAST_CHECKPOINT_FILE).progress["loop"]["step"]

        (disk / "filler").unlink()
        result = json.loads(subprocess.run([*mount_prefix, *map(str, arguments)], **options).stdout)
        assert (result["name"], result["resumed_from_step"]) == ("fcos-1", saved_step)
        assert result["run_id"]
        assert_matches_uninterrupted(run, shards, STEPWISE_CONFIG)


@pytest.mark.slow
def test_mlflow_outage_does_not_block_training_and_syncs_afterward(shards, tmp_path, monkeypatch):
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
    job = make_train_job(shards, "outage", **STEPWISE_CONFIG)
    events = iter_training_events(job)
    with Tracker() as tracker:
        with start_mlflow_server(tmp_path, port) as server:
            tracker.watch(job.run)
            next(event for event in events if isinstance(event, ProgressEvent) and event.step == 20)
            wait_until(lambda: (sync_state := tracker.writers["outage"].sync_state) and sync_state.events_sent > 1)
            for process in list_process_tree(server):
                process.suspend()
            assert list(events)[-1].status == "finished"
        wait_until(lambda: tracker.error)
        with start_mlflow_server(tmp_path, port):
            wait_until(lambda: not tracker.error)
            assert_logged_once("outage")
    assert f"127.0.0.1:{port}" in get_log_path().read_text()
    assert "hunter2" not in get_log_path().read_text()


@pytest.mark.ray
@pytest.mark.slow
def test_train_concurrent_commands_share_new_home(shapes, tmp_path):
    """Both prepare the same data, create the same store and request the same run name."""
    environment = os.environ | {"DETLAB_HOME": str(tmp_path)}
    arguments = [DETLAB_EXECUTABLE, "train", "fcos", "--data", shapes, "--json", *TINY_ARGUMENTS]
    with (
        start_process(arguments, env=environment, **PIPE_OPTIONS) as first,
        start_process(arguments, env=environment, **PIPE_OPTIONS) as second,
    ):
        results = [json.loads(process.communicate()[0]) for process in (first, second)]
    assert sorted(result["name"] for result in results) == ["fcos-1", "fcos-2"]
    torch.testing.assert_close(
        *(load_final_weights(get_run(result["name"], tmp_path)) for result in results), rtol=0, atol=0
    )
    listed_runs = json.loads(run_cli("runs", "--json", env=environment).stdout)
    assert {(run["run_id"], run["status"]) for run in listed_runs} == {
        (result["run_id"], "finished") for result in results
    }
    assert len(list(tmp_path.glob("shards/*/manifest.json"))) == 1
