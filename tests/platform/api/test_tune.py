"""`tune` and `study` on real Ray and MLflow."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import ray
import torch
import yaml

import detlab
from detlab.errors import TrainingError, UsageError
from detlab.inference.loading import load_model
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import compute_scores
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, TEST_GROUND_TRUTH_FILE, TEST_PREDICTIONS_FILE
from detlab.run_store.events import StartEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.store import open_store
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import DETLAB_EXECUTABLE, TINY_ARGUMENTS, TINY_CONFIG, prepare_shards, run_cli
from tests.platform.services import find_free_port, wait_until

FAULTY_DETECTOR = "tests.platform.tuning.faulty:Faulty"
LEARNING_CONFIG = TINY_CONFIG | {"epochs": 4, "validate_every": 2}


@pytest.fixture(scope="module")
def data(shards):
    return str(shards.folder)


def get_run(name):
    return get_run_directory(get_storage_root(None), name)


def read_mlflow_runs(parent):
    """Return the MLflow runs under `parent` by name suffix, read from the store without reconciling their statuses."""
    store = open_store()
    runs = store.client.search_runs([store.experiment_id], f"attributes.run_name LIKE '{parent}%'")
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name.removeprefix(parent).removeprefix("--"): run for run in runs}


def read_statuses(parent):
    return {name: (run.info.status, run.data.tags["detlab.status"]) for name, run in read_mlflow_runs(parent).items()}


def are_resources_released():
    group_states = {group["state"] for group in ray.util.placement_group_table().values()}
    return group_states <= {"REMOVED"} and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def test_tune_using_all_cpus_records_trials_confirmation_and_artifacts(local_ray, data):
    """The baseline barely learns, so lr=0.004 is best. The trials reserve every CPU, and data loading needs none."""
    space = {"lr": {"grid": [0.004, 1e30, 1e-9]}}
    result = detlab.tune(
        "centernet", data, space=space, confirm=2, parallel=2, name="full", **LEARNING_CONFIG | {"lr": 5e-4}
    )
    wait_until(are_resources_released, 30)

    assert [trial.params["lr"] for trial in result.trials] == [5e-4, 0.004, 1e30, 1e-9]
    assert result.best == result.trials[1]
    assert read_statuses("full") == {
        **dict.fromkeys(["", "t0", "t1", "best--seed1", "best--seed2"], ("FINISHED", "finished")),
        **dict.fromkeys(["defaults--seed1", "defaults--seed2"], ("FINISHED", "finished")),
        "t2": ("FAILED", "diverged"),
        "t3": ("KILLED", "stopped early"),
    }
    confirmation, confirmation_runs = result.confirmation, result.confirmation_runs
    assert confirmation.best + confirmation.defaults == [run.metrics["ap"] for run in confirmation_runs]
    assert confirmation.low < confirmation.delta < confirmation.high
    assert confirmation.delta == pytest.approx((sum(confirmation.best) - sum(confirmation.defaults)) / 2)

    parent, *_ = runs = [read_mlflow_runs("full")[name] for name in ("", "t1", "best--seed2")]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs[1:]} == {parent.info.run_id} == {result.run_id}
    assert [(run.data.params["lr"], run.data.params["seed"]) for run in runs[1:]] == [("0.004", "0"), ("0.004", "2")]
    assert (parent.data.metrics["ap"], parent.data.metrics["gain"]) == (result.best.metrics["ap"], confirmation.delta)
    assert parent.data.params["search.trials"] == "4"
    artifacts = {file.path for file in open_store().client.list_artifacts(result.run_id)}
    assert {"best.yaml", "progress.png", "importance.png"} <= artifacts

    events = get_run("full").read_history().events
    repeated = detlab.tune("centernet", data, space=space, confirm=2, name="full", **LEARNING_CONFIG | {"lr": 5e-4})
    assert (repeated, get_run("full").read_history().events) == (result, events)
    with pytest.raises(UsageError, match=r"exists with search\.space\.lr"):
        detlab.tune("centernet", data, space={"lr": {"grid": [1, 2, 3]}}, name="full", **LEARNING_CONFIG | {"lr": 5e-4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "--trials 0"),
        ({"trials": 2, "confirm": -1}, "--confirm -1"),
        ({"trials": 2, "name": "mine--t0"}, "reserved for the trials"),
        ({"trials": 2, "workers": 10_000, "batch_size": 10_000}, "10000 workers x"),
        ({"space": {"backbone": {"grid": ["no_such_net"]}}}, "no_such_net"),
        ({"space": {"batch_size": {"grid": [1]}}, "workers": 2}, "batch_size=1"),
        ({"trials": 2, "run": "some"}, "--run does not train"),
    ],
)
def test_tune_rejects_invalid_options_before_creating_run(local_ray, data, options, message):
    with pytest.raises(ValueError, match=message):
        detlab.tune("fcos", data, **TINY_CONFIG | {"name": "tune-rejected"} | options)
    assert not get_run("tune-rejected").exists()


@pytest.mark.slow
def test_trial_in_reused_actor_matches_standalone_training(local_ray, data, tmp_path):
    """With parallel=1 the trials run sequentially in one process, with as many threads as `train` has."""
    settings = {key: value for key, value in TINY_CONFIG.items() if key != "lr"}
    result = detlab.tune("retinanet", data, trials=3, confirm=0, parallel=1, early_stop=False, **settings)
    assert yaml.safe_load(Path(result.best_config).read_text()) == get_run(result.best.name).read_info().config
    (file := tmp_path / "last.yaml").write_text(yaml.safe_dump(get_run(result.trials[2].name).read_info().config))
    standalone_runs = (
        detlab.train("retinanet", data, workers=1, **settings),
        detlab.train(None, data, workers=1, config=file),
    )

    first_checkpoint, last_checkpoint = (
        Checkpoint.read(get_run(trial.name) / BEST_CHECKPOINT_FILE) for trial in result.trials[::2]
    )
    for checkpoint, run in zip((first_checkpoint, last_checkpoint), standalone_runs, strict=True):
        torch.testing.assert_close(
            checkpoint.weights, Checkpoint.read(get_run(run.name) / BEST_CHECKPOINT_FILE).weights, rtol=0, atol=0
        )
    assert result.trials[2].params.items() <= last_checkpoint.spec.config.to_flat_dict().items()
    assert not all(
        first_checkpoint.weights[name].equal(last_checkpoint.weights[name]) for name in first_checkpoint.weights
    )


@pytest.mark.slow
def test_pruned_multi_worker_trial_releases_resources(local_ray, data):
    space = {"lr": {"grid": [1e-9]}}
    settings = LEARNING_CONFIG | {"epochs": 8}
    result = detlab.tune(
        "centernet", data, space=space, confirm=0, workers=2, parallel=1, name="tune-two-workers", **settings
    )
    wait_until(are_resources_released, 30)
    assert [get_run(trial.name).read_history().started.facts["workers"] for trial in result.trials] == [2, 2]
    finished = "FINISHED", "finished"
    assert read_statuses("tune-two-workers") == {"": finished, "t0": finished, "t1": ("KILLED", "stopped early")}


@pytest.mark.slow
def test_tune_records_each_failure_and_continues(local_ray, data, monkeypatch):
    monkeypatch.setattr("detlab.tuning.tuner.MAX_ATTEMPTS", 2)
    space = {"detector.fault": {"grid": ["death", "memory", "nan", "error"]}}
    result = detlab.tune(FAULTY_DETECTOR, data, space=space, confirm=0, name="faults", **TINY_CONFIG | {"epochs": 1})
    wait_until(are_resources_released, 30)
    assert [trial.status for trial in result.trials] == ["finished", "failed", "out of memory", "diverged", "failed"]
    assert "died 2 times" in result.trials[1].message
    assert "device-side assert" in result.trials[4].message
    assert sorted(status for status, _ in read_statuses("faults").values()) == ["FAILED"] * 4 + ["FINISHED"] * 2


@pytest.mark.slow
def test_tune_on_full_disk_stops_without_failing_trials(local_ray, data, detlab_home):
    options = {"space": {"detector.fault": {"grid": ["disk"]}}, "confirm": 0, "parallel": 1, "name": "tune-disk-full"}
    (detlab_home / "full").touch()
    with pytest.raises(TrainingError, match="The disk is full"):
        detlab.tune(FAULTY_DETECTOR, data, **options, **TINY_CONFIG | {"epochs": 1})
    (detlab_home / "full").unlink()
    result = detlab.tune(FAULTY_DETECTOR, data, **options, **TINY_CONFIG | {"epochs": 1})
    assert [trial.status for trial in result.trials] == ["finished", "finished"]


@pytest.mark.slow
def test_tune_aborts_after_identical_failures(local_ray, data):
    with pytest.raises(TrainingError, match=r"None of 3 trials finished.*ran out of memory"):
        detlab.tune(
            FAULTY_DETECTOR,
            data,
            trials=50,
            parallel=1,
            name="tune-aborted",
            settings=TINY_CONFIG | {"detector.fault": "memory"},
        )
    out_of_memory = dict.fromkeys(["t0", "t1", "t2"], ("FAILED", "out of memory"))
    assert read_statuses("tune-aborted") == {"": ("FAILED", "failed"), **out_of_memory}


@pytest.mark.slow
@pytest.mark.ray
def test_tune_resumes_after_sigint_and_sigkill(data):
    arguments = ["tune", "fcos", "--data", data, "--name", "tune-resumed", "--trials", "4", "--confirm", "0", "--json"]
    arguments += ["--parallel", "1", "--no-early-stop", *TINY_ARGUMENTS, "epochs=4"]
    trials = [get_run(f"tune-resumed--t{index}") for index in range(4)]

    def signal_during_trial(trial, signal_number):
        with subprocess.Popen([DETLAB_EXECUTABLE, *arguments], start_new_session=True) as process:
            try:
                wait_until(lambda: trial.read_history().best and trial.read_history().best.epoch >= 2)
            finally:
                os.killpg(process.pid, signal_number)
        return process.returncode

    assert signal_during_trial(trials[1], signal.SIGINT) == 130
    interrupted = "KILLED", "interrupted"
    assert read_statuses("tune-resumed") == {"": interrupted, "t0": ("FINISHED", "finished"), "t1": interrupted}
    assert signal_during_trial(trials[2], signal.SIGKILL) == -signal.SIGKILL

    result = json.loads(run_cli(*arguments, check=True).stdout)
    assert {"best", "trials", "confirmation"} <= result.keys()
    assert all({"name", "run_id", "status", "params", "metrics"} <= trial.keys() for trial in result["trials"])
    resume_flags = [
        [event.step > 0 for event in run.read_history().events if isinstance(event, StartEvent)] for run in trials
    ]
    assert resume_flags == [[False], [False, True], [False, True], [False]]
    assert read_statuses("tune-resumed") == dict.fromkeys(["", "t0", "t1", "t2", "t3"], ("FINISHED", "finished"))


@pytest.mark.slow
def test_study_searches_retrains_on_new_seeds_and_compares_on_test_split(local_ray, tmp_path, monkeypatch):
    source = write_shapes(tmp_path / "shapes", train=64, val=20)
    content = json.loads((source / "annotations/instances_val.json").read_text())
    (source / "test").mkdir()
    for split, images in {"val": content["images"][:11], "test": content["images"][11:]}.items():
        for image in images:
            (source / "val" / image["file_name"]).rename(source / split / image["file_name"])
        boxes = [box for box in content["annotations"] if box["image_id"] in {image["id"] for image in images}]
        split_content = content | {"images": images, "annotations": boxes}
        (source / f"annotations/instances_{split}.json").write_text(json.dumps(split_content))
    shards = prepare_shards(source, tmp_path / "shards")
    (file := tmp_path / "wide.yaml").write_text("detector: {name: centernet, overlap: 0.2}\nepochs: 3")

    settings = {key: value for key, value in TINY_CONFIG.items() if key != "epochs"}
    result = detlab.study("fcos", file, data=str(shards.folder), seeds=2, trials=2, name="both", **settings)
    runs = {trial.name.removeprefix("both--"): trial for trial in result.trials}
    assert runs.keys() == {f"{entry}--{run}" for entry in ("fcos", "wide") for run in ("t0", "t1", "seed1", "seed2")}
    assert {get_run(trial.name).read_info().config["epochs"] for trial in result.trials} == {3}
    best_trial = max(runs["wide--t0"], runs["wide--t1"], key=lambda trial: trial.metrics["ap"])
    assert runs["wide--seed2"].params == best_trial.params | {"seed": 2}
    assert "RUNNING" not in {status for status, _ in read_statuses("both").values()}

    comparison = result.comparison
    assert (comparison.split, comparison.images, len(comparison.runs), len(comparison.pairs)) == ("test", 9, 4, 1)
    last_run = get_run("both--wide--seed2")
    data_record = load_model(last_run.name, torch.device("cpu")).record.data
    assert (data_record.paths, data_record) == ([str(source)], get_run("both").read_info().dataset)
    ground_truth_table, predictions_table = (
        pq.read_table(str(last_run / name)) for name in (TEST_GROUND_TRUTH_FILE, TEST_PREDICTIONS_FILE)
    )
    stored = compute_scores(
        GroundTruth.from_table(ground_truth_table),
        Predictions.from_table(predictions_table),
        shards.manifest.categories,
        "coco",
    )
    evaluated = detlab.evaluate(last_run.name, data=str(shards.folder), split="test")
    assert stored.metrics["ap"] == pytest.approx(evaluated.metrics["ap"], abs=1e-3)
    assert stored.metrics["ap"] > 0

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    offline = detlab.study("fcos", file, data=str(shards.folder), seeds=2, trials=2, name="both", **settings)
    assert (offline.run_id, offline.comparison.pairs) == (None, comparison.pairs)
