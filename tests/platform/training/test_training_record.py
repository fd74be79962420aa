import json
import shutil
import sys
from contextvars import copy_context
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from detlab.data import open_dataset
from detlab.inference.dataset import predict_shards
from detlab.inference.loading import load_model
from detlab.metrics.thresholds import find_best_thresholds
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.command_line import CLI_ARGUMENTS, get_command_line
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, GROUND_TRUTH_FILE, LAST_CHECKPOINT_FILE, TRAINED_ON_COLUMN
from detlab.run_store.info import build_data_record, build_run_info
from detlab.run_store.storage import get_storage_root
from detlab.tracking.queries import find_run
from detlab.tracking.store import open_store
from detlab.tracking.writer import RunWriter
from detlab.tuning.trial_group import open_trial_group
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.source import Source
from detlab_pipelines.synthetic import write_shapes
from tests.compatibility import release
from tests.platform.runs import iter_training_events, make_train_job, prepare_shards, train_locally


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A dataset without a val split, in which one image is missing."""
    directory = write_shapes(tmp_path_factory.mktemp("recorded"), train=41, val=1, seed=7)
    shutil.rmtree(directory / "val")
    (directory / "annotations/instances_val.json").unlink()
    min((directory / "train").iterdir()).unlink()
    return Source(paths=directory, split_seed=1, merge="disc,diamond=round", drop="triangle")


def get_command_line_of(arguments):
    context = copy_context()
    context.run(CLI_ARGUMENTS.set, arguments)
    return context.run(get_command_line)


def test_run_checkpoints_and_mlflow_record_the_data(source):
    dataset = open_dataset(source, get_storage_root(None))
    run = train_locally(dataset, "recorded", track=True, epochs=1)
    info = run.read_info()

    assert info.dataset.source == source
    assert info.dataset.class_mapping == {"diamond": "round", "disc": "round", "triangle": None}
    assert info.dataset.train_image_count == 32
    assert any(note.startswith("Missing images") for note in info.dataset.notes)
    assert set(info.dataset.notes) <= set(run.read_history().started.notes)
    for file in (BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE):
        record = Checkpoint.read(run / file).record
        assert (record.data, record.command) == (info.dataset, info.command)
        assert record.find_training_images(dataset.read_image_hashes("train")).all()
        assert not record.find_training_images(dataset.read_image_hashes("val")).any()

    tracked = find_run("recorded")
    [dataset_input] = open_store().client.get_run(tracked.run_id).inputs.dataset_inputs
    assert json.loads(dataset_input.dataset.source) == {"uri": source.paths[0]}
    assert json.loads(dataset_input.dataset.profile) == info.dataset.model_dump(mode="json")
    assert (dataset_input.dataset.digest, tracked.facts["command"]) == (dataset.manifest.fingerprint, info.command)


def test_stored_ground_truth_marks_val_images_that_init_was_trained_on(trained, shapes, tmp_path):
    directory = write_shapes(tmp_path / "data", train=8, val=4, seed=8)
    shutil.copy(min((shapes / "train").iterdir()), seen_file := min((directory / "val").iterdir()))
    run = train_locally(prepare_shards(directory, tmp_path / "shards"), "marked", init=trained.name, epochs=1)
    rows = pq.read_table((run / GROUND_TRUTH_FILE).path).to_pylist()
    assert [Path(row["file"]).name for row in rows if row[TRAINED_ON_COLUMN]] == [seen_file.name]


def test_train_digest_depends_on_the_images_only(source, tmp_path):
    copy = source.model_copy(update={"paths": (str(shutil.copytree(source.paths[0], tmp_path / "copy")),)})
    variants = [source, copy, source.model_copy(update={"max_side": 64}), source.model_copy(update={"split_seed": 2})]
    records = [build_data_record(open_dataset(variant, get_storage_root(None))) for variant in variants]
    assert [record.source for record in records] == variants
    assert [record.train_digest == records[0].train_digest for record in records] == [True, True, True, False]


def test_trial_group_records_the_data_for_parent_and_trials(source, capsys):
    dataset = open_dataset(source, root := get_storage_root(None))
    config = make_train_job(dataset, "recorded").config
    info = build_run_info("recorded-search", config, dataset, kind="search")
    with open_trial_group(root, info, True, "ap", info.config) as group:
        trial = group.add_trial(group.get_trial_directory("t0"), info.config, {})
        group.parent.record_end("failed")

    assert (trial.run.read_info().dataset, trial.run.read_info().command) == (info.dataset, info.command)
    assert group.parent.read_history().started.notes == dataset.manifest.notes
    assert "Note: Missing images" in capsys.readouterr().err
    for name in (group.parent.name, trial.run.name):
        assert len(open_store().client.get_run(find_run(name).run_id).inputs.dataset_inputs) == 1
    assert "null" not in find_run(group.parent.name).params.values()


def test_best_checkpoint_stores_best_f1_thresholds_of_its_validation(trained, shards):
    model = load_model(trained.name, torch.device("cpu"))
    ground_truth = GroundTruth.from_table(shards.read_ground_truth_table("val"))
    expected = find_best_thresholds(ground_truth, predict_shards(model, shards, "val"), model.spec.categories)
    assert len(expected) == 3
    assert model.record.thresholds == pytest.approx({name: point.threshold for name, point in expected.items()})
    assert 0.05 < model.record.overall_threshold < 1


def test_mlflow_params_have_the_values_in_use(shards):
    job = make_train_job(shards, "resolved", lr=None, base_lr=0.002, batch_size=4, epochs=5)
    events = iter_training_events(job)
    next(events)
    events.close()
    RunWriter(job.run).sync_run()
    params = find_run("resolved").params
    width = job.spec.build_detector().head.classes.in_channels
    assert [params[key] for key in ("lr", "warmup_steps", "detector.width")] == ["0.001", "8", str(width)]
    null_keys = {key for key, value in params.items() if value == "null"}
    assert null_keys == {"init", "patience", "augment.transform"}  # these mean "none"


def test_validation_records_no_speed(trained):
    history = trained.read_history()
    assert (history.best.cost.keys(), history.started.facts["concurrent_runs"]) == ({"gflops"}, 1)


def test_released_run_keeps_its_mlflow_key_and_gains_a_record_on_resume(tmp_path):
    shutil.copytree(release.RELEASE_DIRECTORY / "runs/interrupted", tmp_path / "runs/interrupted")
    run = release.open_run(tmp_path, "interrupted")
    info = run.read_info()
    assert (info.dataset, info.key) == (None, "a584ffd591ffa823")
    events = release.iter_training_events(run, info.config)  # its stop request ends it after one report
    assert list(events)[-1].status == "interrupted"
    record = Checkpoint.read(run / LAST_CHECKPOINT_FILE).record
    assert (record.data.source, record.data.train_image_count, len(record.image_hashes)) == (None, 32, 32)


def test_command_line_has_no_credentials():
    arguments = [
        "train",
        "--data",
        "my data",
        "--storage=s3://KEY:SE/CRET@bucket/x",
        "init=https://TOKEN@host/a?api_key=1",
    ]
    assert get_command_line_of(arguments) == "detlab train --data 'my data' --storage=s3://bucket/x init=https://host/a"
    assert get_command_line_of(["caf\udce9"]) == "detlab 'caf\\udce9'"


def test_command_line_of_script_omits_its_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sweep.py", "--password", "hunter2"])
    assert get_command_line_of(None) == "python sweep.py"
